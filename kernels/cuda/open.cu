/* The module's entry: choosing a card and a compute type, and creating the streams and library handles. */
#include <cstdio>
#include <cstdlib>

#include "kernels/cuda/columns.cuh"
#include "kernels/cuda/module.h"

namespace oq {
namespace {

constexpr int FIRST_F16_MAJOR = 7, FIRST_BF16_MAJOR = 8;

oq_status select_card(int index, cudaDeviceProp *card, oq_error *err) {
    int count = 0;
    cudaError_t status = cudaGetDeviceCount(&count);
    if (status == cudaErrorInsufficientDriver)
        return refuse(err, OQ_ERR_UNSUPPORTED, "there is no NVIDIA driver, or it is too old for CUDA %d",
                      CUDART_VERSION / 1000);
    if (status != cudaSuccess)
        return refuse(err, OQ_ERR_UNSUPPORTED, "CUDA finds no GPU: %s", cudaGetErrorString(status));
    if (index >= count)
        return refuse(err, OQ_ERR_INPUT, "CUDA finds %d GPU%s, numbered from 0", count, count == 1 ? "" : "s");
    status = cudaGetDeviceProperties(card, index);
    if (status == cudaSuccess)
        status = cudaSetDevice(index);
    if (status != cudaSuccess)
        return refuse(err, OQ_ERR_UNSUPPORTED, "cannot use GPU %d: %s", index, cudaGetErrorString(status));
    status = probe_kernels();
    if (status != cudaSuccess)
        return refuse(err, OQ_ERR_UNSUPPORTED,
                      "this build cannot run on the %s (%s); build with -Dcuda-architectures=%d%d and a toolkit that "
                      "has that architecture",
                      card->name, cudaGetErrorString(status), card->major, card->minor);
    return OQ_OK;
}

oq_status choose_type(const cudaDeviceProp &card, const oq_float_type *requested, oq_float_type *type, oq_error *err) {
    oq_float_type best = card.major >= FIRST_BF16_MAJOR ? OQ_BF16 : card.major >= FIRST_F16_MAJOR ? OQ_F16 : OQ_F32;
    *type = requested ? *requested : best;
    int needed = *type == OQ_BF16 ? FIRST_BF16_MAJOR : *type == OQ_F16 ? FIRST_F16_MAJOR : 0;
    if (card.major < needed)
        return refuse(err, OQ_ERR_UNSUPPORTED, "--compute-type %s needs sm_%d0 or later, but the %s is sm_%d%d; use %s",
                      *type == OQ_BF16 ? "bf16" : "f16", needed, card.name, card.major, card.minor,
                      best == OQ_F16 ? "f16 or f32" : "f32");
    return OQ_OK;
}

bool create_streams(cuda_device &device) {
    const char *action = "creating streams";
    return check(device, action, cudaStreamCreateWithFlags(&device.stream, cudaStreamNonBlocking)) &&
           check(device, action, cudaStreamCreateWithFlags(&device.prefetch_stream, cudaStreamNonBlocking)) &&
           check(device, action, cudaEventCreateWithFlags(&device.prefetch_may_start, cudaEventDisableTiming));
}

/* A workspace of its own keeps cuBLAS from allocating during a step. Setting the stream would discard it. */
bool create_blas(cuda_device &device, const cudaDeviceProp &card) {
    const char *action = "starting cuBLAS";
    size_t bytes = static_cast<size_t>(card.major >= 9 ? 32 : 4) << 20;
    return check(device, action, cublasCreate(&device.blas)) &&
           check(device, action, cublasSetStream(device.blas, device.stream)) &&
           check(device, action, cudaMalloc(&device.blas_workspace, bytes)) &&
           check(device, action, cublasSetWorkspace(device.blas, device.blas_workspace, bytes)) &&
           check(device, action, cublasSetMathMode(device.blas, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));
}

/* The legacy ordering is the one that cuRAND promises to keep. */
bool create_generator(cuda_device &device) {
    const char *action = "starting cuRAND";
    return check(device, action, curandCreateGenerator(&device.generator, CURAND_RNG_PSEUDO_PHILOX4_32_10)) &&
           check(device, action, curandSetGeneratorOrdering(device.generator, CURAND_ORDERING_PSEUDO_LEGACY)) &&
           check(device, action, curandSetStream(device.generator, device.stream));
}

/* Also closes a device that was only partly opened. */
void close_device(oq_device *base) {
    cuda_device &device = cuda(base);
    cudaDeviceSynchronize();
    finish_profile(device);
    close_link(device);
    close_uploads(device);
    if (device.generator)
        curandDestroyGenerator(device.generator);
    if (device.blas)
        cublasDestroy(device.blas);
    cudaFree(device.blas_workspace);
    if (device.prefetch_may_start)
        cudaEventDestroy(device.prefetch_may_start);
    if (device.prefetch_stream)
        cudaStreamDestroy(device.prefetch_stream);
    if (device.stream)
        cudaStreamDestroy(device.stream);
    free(&device);
}

size_t workspace_bytes(const oq_device *device, const oq_extents *extents) {
    size_t row_wise = larger(fake_quant_workspace(*extents), norm_workspace(*extents));
    size_t for_experts = extents->experts ? expert_workspace(*extents, device->compute_type) : ALIGNMENT;
    oq_extents most_shared = *extents;
    most_shared.shape.kv_heads = extents->fewest_kv_heads;
    size_t for_attention = larger(attention_workspace(*extents, device->compute_type),
                                  attention_workspace(most_shared, device->compute_type));
    return larger(larger(for_experts, row_wise), larger(for_attention, delta_rule_workspace(*extents)));
}

void fill_table(oq_backend *ops) {
    ops->close = close_device;
    ops->workspace_bytes = workspace_bytes;
    install_memory(ops);
    install_link(ops);
    install_fake_quant(ops);
    install_fold_vector(ops);
    install_linear(ops);
    install_norm(ops);
    install_attention(ops);
    install_decode(ops);
    install_convolution(ops);
    install_delta_rule(ops);
    install_elementwise(ops);
    install_training(ops);
    install_score(ops);
    install_second_order(ops);
    install_head_norm(ops);
    install_quantize_tokens(ops);
    install_experts(ops);
}

oq_status open_device(int index, const oq_float_type *compute_type, oq_device **result, oq_error *err) {
    cudaDeviceProp card = {};
    oq_float_type type = OQ_F32;
    OQ_TRY(select_card(index, &card, err));
    OQ_TRY(choose_type(card, compute_type, &type, err));
    auto *device = static_cast<cuda_device *>(calloc(1, sizeof(cuda_device)));
    if (!device)
        return refuse(err, OQ_ERR_MEMORY, "out of memory");
    fill_table(&device->table);
    device->ops = &device->table;
    device->compute_type = type;
    snprintf(device->name, sizeof device->name, "cuda:%d", index);
    snprintf(device->description, sizeof device->description, "%.64s, sm_%d%d, %zu MiB", card.name, card.major,
             card.minor, card.totalGlobalMem >> 20);
    if (create_streams(*device) && open_uploads(*device) && create_blas(*device, card) && create_generator(*device))
        start_profile(*device);
    if (device->failed) {
        *err = device->failure;
        close_device(device);
        return OQ_ERR_DEVICE;
    }
    *result = device;
    return OQ_OK;
}

} // namespace
} // namespace oq

const oq_cuda_module oq_cuda_module_entry = {OQ_CUDA_ABI_VERSION, sizeof(oq_backend), sizeof(oq_device),
                                             oq::open_device};
