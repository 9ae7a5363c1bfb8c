/* What the files of the CPU back end share. */
#ifndef OQ_KERNELS_CPU_INTERNAL_H
#define OQ_KERNELS_CPU_INTERNAL_H

#include <omp.h>

#include "kernels/backend.h"

typedef struct {
    oq_device device;
    oq_backend ops;
    bool is_avx2, is_avx512;
    bool packs_bf16; /* products in bf16 are ours, and not oneDNN's */
    int failure;     /* the first status of a failed matrix product, or 0 */
} oq_cpu_device;

enum { OQ_CPU_OUT_OF_MEMORY = -1 }; /* the other failures are oneDNN's statuses */

/* Queries are taken this many at a time, so that their scores stay in cache. */
#define OQ_CPU_QUERY_TILE ((size_t)64)

/* A piece of a weight matrix that stays in one core's cache. Its rows take an odd number of cache lines. */
#define OQ_CPU_PANEL_ROWS ((size_t)512)
#define OQ_CPU_PANEL_COLUMNS ((size_t)192)
#define OQ_CPU_PANEL_FLOATS (OQ_CPU_PANEL_ROWS * (OQ_CPU_PANEL_COLUMNS + 16))

/* A product in bf16 goes in tiles of this side and depth. A thread's scratch holds a padded tile of each factor. */
#define OQ_CPU_BF16_SIDE ((size_t)1024)
#define OQ_CPU_BF16_DEPTH ((size_t)512)
#define OQ_CPU_BF16_FLOATS (OQ_CPU_BF16_SIDE * (OQ_CPU_BF16_DEPTH + 32))

/* Loops over fewer elements than this stay on one thread. */
#define OQ_CPU_PARALLEL_MIN ((size_t)1 << 14)

/* c[m, n] = alpha * a . b, or c plus that, with k the inner size. Threaded, unless called from a parallel region. */
void oq_cpu_gemm(oq_device *device, size_t m, size_t n, size_t k, float alpha, oq_matrix a, oq_matrix b, bool add,
                 float *c, size_t c_stride);

/* What that is where oneDNN does not serve. No size may be 0. */
void oq_cpu_blocked_product(const oq_product_op *op);

/* The same for AVX2 in 16-bit integers. It uses the workspace, and is not for parallel regions. */
void oq_cpu_int16_product(oq_device *device, const oq_product_op *op);
size_t oq_cpu_int16_workspace(size_t threads);

/* Likewise for AVX-512 in bf16. */
void oq_cpu_packed_bf16_product(oq_device *device, const oq_product_op *op);
size_t oq_cpu_packed_bf16_workspace(size_t threads);

static inline bool oq_cpu_takes_shortcut(const oq_device *device, oq_precision precision) {
    return device->shortcut == OQ_BF16_ALWAYS || (device->shortcut && precision == OQ_FAST);
}

/* The `product` op. It uses the workspace, and is not for parallel regions. */
void oq_cpu_product(oq_device *device, const oq_product_op *op);

/* Rounds a row up to whole cache lines, which also holds any whole vector. */
static inline size_t oq_cpu_padded(size_t count) {
    return (count + 15) / 16 * 16;
}

/* What a thread needs for attention: a tile of probabilities, one of their gradients, and a row of the cap's slopes. */
static inline size_t oq_cpu_attention_floats(size_t length) {
    return (2 * OQ_CPU_QUERY_TILE + 1) * oq_cpu_padded(length);
}

/* And for the delta rule: five arrays as wide as a key, three as wide as a value, and the gates. */
static inline size_t oq_cpu_delta_floats(oq_delta_heads shape, size_t length) {
    return length * (5 * shape.key_size + 3 * shape.value_size + sizeof(oq_delta_gates) / sizeof(float));
}

/* The calling thread's share of the workspace, when each takes `count` floats. */
static inline float *oq_cpu_scratch(const oq_device *device, size_t count) {
    return (float *)device->workspace + (size_t)omp_get_thread_num() * oq_cpu_padded(count);
}

/* Inside a parallel region: adds to `sums` the `count` floats at `offset` in each thread's scratch, in thread order.
 * The threads' shares must be complete, and `scratch_count` is what they passed to oq_cpu_scratch. */
void oq_cpu_add_shares(const oq_device *device, size_t scratch_count, size_t offset, size_t count, float *sums);

/* The kernels in vector/ are built once for each instruction set. */
void oq_cpu_install_portable(oq_backend *ops);
void oq_cpu_install_avx2(oq_backend *ops);
void oq_cpu_install_avx512(oq_backend *ops);

#endif
