/* Products of float matrices whose factors are rounded to bf16 on the way, a tile at a time. */
#include <dnnl.h>
#include <immintrin.h>

#include "kernels/cpu/onednn.h"
#include "kernels/cpu/tiles.h"

/* oneDNN exports this, but its headers do not declare it. Without it, products stay in f32. */
__attribute__((weak)) dnnl_status_t dnnl_gemm_bf16bf16f32(char a_transposed, char b_transposed, dnnl_dim_t m,
                                                          dnnl_dim_t n, dnnl_dim_t k, float alpha, const uint16_t *a,
                                                          dnnl_dim_t a_stride, const uint16_t *b, dnnl_dim_t b_stride,
                                                          float beta, float *c, dnnl_dim_t c_stride);

#define SMALLEST_TILE ((size_t)64)

typedef struct {
    const uint16_t *data;
    dnnl_dim_t stride;
    char transposed;
} rounded_tile;

/* The trial fails if DNNL_MAX_CPU_ISA forbids the instructions. */
bool oq_cpu_has_bf16(void) {
    uint16_t factor = 0;
    float result;
    return dnnl_gemm_bf16bf16f32 && __builtin_cpu_supports("avx512bf16") &&
           dnnl_gemm_bf16bf16f32('N', 'N', 1, 1, 1, 1, &factor, 1, &factor, 1, 0, &result, 1) == dnnl_success;
}

/* The rows take an odd number of cache lines, so that a column does not collide with itself in the cache. */
__attribute__((target("avx512f,avx512bw,avx512vl,avx512bf16"))) static rounded_tile
round_tile(oq_matrix matrix, span rows, span columns, uint16_t *to) {
    span lines = matrix.transposed ? columns : rows, run = matrix.transposed ? rows : columns;
    size_t stride = ((run.count + 31) / 32 | 1) * 32;
    for (size_t line = 0; line < lines.count; line++) {
        const float *from = (const float *)matrix.data + (lines.first + line) * matrix.stride + run.first;
        for (size_t i = 0; i < run.count; i += 16) {
            __mmask16 present = (__mmask16)((1U << smaller(run.count - i, 16)) - 1);
            __m256bh halves = _mm512_cvtneps_pbh(_mm512_maskz_loadu_ps(present, from + i));
            memcpy(to + line * stride + i, &halves, sizeof halves);
        }
    }
    return (rounded_tile){to, (dnnl_dim_t)stride, matrix.transposed ? 'T' : 'N'};
}

/* The last parts may be empty. */
static span part(size_t size, size_t parts, size_t index) {
    size_t each = oq_cpu_padded(parts_of(size, parts)), first = smaller(index * each, size);
    return (span){first, smaller(each, size - first)};
}

static void multiply_tile(oq_device *device, const oq_product_op *op, span rows, span columns) {
    uint16_t *scratch = (uint16_t *)oq_cpu_scratch(device, OQ_CPU_BF16_FLOATS);
    size_t slices = parts_of(op->inner, OQ_CPU_BF16_DEPTH);
    for (size_t slice = 0; slice < slices; slice++) {
        span inner = part(op->inner, slices, slice);
        rounded_tile a = round_tile(op->a, rows, inner, scratch);
        rounded_tile b = round_tile(op->b, inner, columns, scratch + OQ_CPU_BF16_FLOATS);
        oq_cpu_keep_failure(device, dnnl_gemm_bf16bf16f32(a.transposed, b.transposed, (dnnl_dim_t)rows.count,
                                                          (dnnl_dim_t)columns.count, (dnnl_dim_t)inner.count, op->scale,
                                                          a.data, a.stride, b.data, b.stride, slice || op->add ? 1 : 0,
                                                          op->y + rows.first * op->y_stride + columns.first,
                                                          (dnnl_dim_t)op->y_stride));
    }
}

/* Each tile of the result rounds its own factors, so tiles are as large and square as leaves no thread idle. */
void oq_cpu_bf16_product(oq_device *device, const oq_product_op *op) {
    size_t threads = (size_t)omp_get_max_threads();
    size_t down = parts_of(op->rows, OQ_CPU_BF16_SIDE), across = parts_of(op->columns, OQ_CPU_BF16_SIDE);
    while (down * across % threads && larger(op->rows / down, op->columns / across) > SMALLEST_TILE) {
        if (op->rows / down > op->columns / across)
            down++;
        else
            across++;
    }
#pragma omp parallel for schedule(dynamic)
    for (size_t tile = 0; tile < down * across; tile++) {
        span rows = part(op->rows, down, tile / across), columns = part(op->columns, across, tile % across);
        oq_cpu_hold_signals();
        if (rows.count && columns.count)
            multiply_tile(device, op, rows, columns);
        oq_cpu_release_signals();
    }
}
