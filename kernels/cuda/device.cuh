/* The host side that the files of the CUDA back end share: the device, its failures, launches and the workspace. */
#ifndef OQ_KERNELS_CUDA_DEVICE_CUH
#define OQ_KERNELS_CUDA_DEVICE_CUH

#include <cublas_v2.h>
#include <cuda_runtime.h>
#include <curand.h>

#include "kernels/backend.h"
#include "kernels/cuda/chunk.cuh"

/* Marks a limit on the workspace, which the emulator shrinks. */
#ifndef OQ_BUDGET
#define OQ_BUDGET(bytes) (bytes)
#endif

namespace oq {

struct profile;

/* Uploads pass through pinned memory, in slots that take turns, so that the host need not wait for them. */
struct upload_ring {
    static constexpr size_t SLOTS = 4, SLOT_BYTES = 4UL << 20;
    void *memory;
    cudaEvent_t emptied[SLOTS];
    bool in_flight[SLOTS];
    size_t slot, used;
};

/* The calls of NCCL's that we make, as its nccl.h has them. Its results and enumerations are ints. */
struct nccl_link {
    void *communicator;
    int (*get_unique_id)(oq_link_id *id);
    int (*init_rank)(void **communicator, int ranks, oq_link_id id, int rank);
    int (*all_reduce)(const void *from, void *to, size_t count, int type, int how, void *communicator, cudaStream_t);
    int (*broadcast)(const void *from, void *to, size_t count, int type, int root, void *communicator, cudaStream_t);
    int (*abort)(void *communicator);
    const char *(*error_string)(int result);
};

struct cuda_device : oq_device {
    oq_backend table;
    cudaStream_t stream, prefetch_stream;
    cudaEvent_t prefetch_may_start;
    upload_ring uploads;
    nccl_link nccl;
    cublasHandle_t blas;
    void *blas_workspace;
    curandGenerator_t generator;
    profile *times; /* null unless OMNIQ_CUDA_PROFILE is set */

    /* The first failure. Once there is one, no more work is queued. */
    bool failed;
    oq_error failure;
};

inline cuda_device &cuda(oq_device *device) {
    return *static_cast<cuda_device *>(device);
}

/* Like OQ_FAIL, which the module cannot use since it links nothing of the program's. */
oq_status refuse(oq_error *err, oq_status status, const char *format, ...) __attribute__((format(printf, 3, 4)));

void fail(cuda_device &device, const char *action, const char *reason);
/* Each keeps a failure, and returns whether the device is still sound. */
bool check(cuda_device &device, const char *action, cudaError_t status);
bool check(cuda_device &device, const char *action, cublasStatus_t status);
bool check(cuda_device &device, const char *action, curandStatus_t status);

bool open_uploads(cuda_device &device);
void close_uploads(cuda_device &device);
void close_link(cuda_device &device);

void start_profile(cuda_device &device);
void finish_profile(cuda_device &device);

/* With a profile, charges the work queued during its lifetime to `name`, which must be a literal. */
class timed_span {
  public:
    timed_span(cuda_device &device, const char *name);
    ~timed_span();
    timed_span(const timed_span &) = delete;
    timed_span &operator=(const timed_span &) = delete;

  private:
    cuda_device &owner;
};

struct launch_shape {
    size_t blocks, block_rows; /* the grid's x and y */
    unsigned threads;          /* whole warps, MAX_THREADS at most */
};

/* One block for each row, with a thread for each chunk while threads last. */
inline launch_shape per_row(size_t rows, size_t width) {
    return {rows, 1, static_cast<unsigned>(smaller(MAX_THREADS, round_up(divide_up(width, CHUNK), WARP)))};
}

inline launch_shape per_element(size_t count) {
    unsigned threads = static_cast<unsigned>(smaller(MAX_THREADS, round_up(larger(count, 1), WARP)));
    return {divide_up(count, threads), 1, threads};
}

inline launch_shape per_chunk(size_t count) {
    return per_element(divide_up(count, CHUNK));
}

/* The fewest lanes, a power of two, that have one for each chunk of a row, or else a whole warp. */
inline unsigned team_for(size_t width) {
    unsigned team = 1;
    while (team < WARP && team < divide_up(width, CHUNK))
        team *= 2;
    return team;
}

/* Fills in a launch, or returns false if there is nothing to launch or it cannot be launched. */
bool configure(cuda_device &device, const char *name, launch_shape shape, cudaLaunchConfig_t *config);

template <class... Parameters, class... Arguments>
void launch(cuda_device &device, const char *name, void (*kernel)(Parameters...), launch_shape shape,
            const Arguments &...arguments) {
    cudaLaunchConfig_t config = {};
    if (!configure(device, name, shape, &config))
        return;
    timed_span span(device, name);
    check(device, name, cudaLaunchKernelEx(&config, kernel, arguments...));
}

/* Calls `action` with a value of the C++ type that stands for `type`. */
template <class Action> void with_type(oq_float_type type, Action action) {
    if (type == OQ_F32)
        action(float());
    else if (type == OQ_F16)
        action(__half());
    else
        action(__nv_bfloat16());
}

constexpr size_t ALIGNMENT = 256;

/* Deals out the workspace to one op. Asking for more than was reserved fails the device. */
class scratch {
  public:
    explicit scratch(cuda_device &device) : owner(device) {
    }

    template <class T> T *take(size_t count) {
        return static_cast<T *>(take_bytes(count * sizeof(T)));
    }

    void *take_bytes(size_t bytes);

  private:
    cuda_device &owner;
    size_t used = 0;
};

void install_memory(oq_backend *ops);
void install_link(oq_backend *ops);
void install_fake_quant(oq_backend *ops);
void install_fold_vector(oq_backend *ops);
void install_linear(oq_backend *ops);
void install_norm(oq_backend *ops);
void install_attention(oq_backend *ops);
void install_decode(oq_backend *ops);
void install_convolution(oq_backend *ops);
void install_delta_rule(oq_backend *ops);
void install_elementwise(oq_backend *ops);
void install_training(oq_backend *ops);
void install_score(oq_backend *ops);
void install_second_order(oq_backend *ops);
void install_head_norm(oq_backend *ops);
void install_quantize_tokens(oq_backend *ops);
void install_experts(oq_backend *ops);

/* The fake-quant op with given codes. */
void given_forward(cuda_device &device, const oq_fake_quant_op &op);
void given_backward(cuda_device &device, const oq_fake_quant_op &op);

size_t fake_quant_workspace(const oq_extents &extents);
size_t delta_rule_workspace(const oq_extents &extents);
size_t norm_workspace(const oq_extents &extents);
size_t expert_workspace(const oq_extents &extents, oq_float_type compute_type);
size_t attention_workspace(const oq_extents &extents, oq_float_type compute_type);

/* Succeeds if this build has code that the current card can run. */
cudaError_t probe_kernels();

} // namespace oq

#endif
