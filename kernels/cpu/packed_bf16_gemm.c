/* Products of float matrices in bf16, with AVX-512's dot products of pairs. Each factor is rounded and packed in one
 * pass, where oneDNN would take two. Each element sums its slices in order, whatever the number of threads. */
#include <immintrin.h>

#include "kernels/cpu/internal.h"
#include "kernels/cpu/tiles.h"

#define BF16 __attribute__((target("avx512f,avx512bw,avx512vl,avx512bf16")))

/* A tile of the result takes 24 of the 32 registers. */
enum { LANES = 16, TILE_ROWS = 12, TILE_COLUMNS = 2 * LANES };
/* A strip of A stays in the first-level cache, a panel of B in the second, and a band of A in the third. */
enum { DEPTH = 512, PANEL_BUNDLES = 16, BAND_BUNDLES = 176 };

#define PARALLEL_MIN ((size_t)1 << 21)

/* A few lines (rows of A or columns of B), with a lane for each. It holds two neighbours along the inner dimension.
 * The spare entry keeps bundles from colliding in the cache. */
typedef struct {
    __m512i pairs[DEPTH / 2 + 1];
} bundle;

BF16 static __mmask16 first_lanes(size_t count) {
    return (__mmask16)((1U << smaller(count, LANES)) - 1);
}

BF16 static __m512i rounded(__m512 low, __m512 high) {
    return (__m512i)_mm512_cvtne2ps_pbh(high, low);
}

BF16 static inline __attribute__((always_inline)) void transpose(__m512i rows[LANES]) {
    const __m512i low = _mm512_set_epi32(23, 7, 22, 6, 21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
    const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
#pragma GCC unroll 4
    for (int round = 0; round < 4; round++) { /* four perfect shuffles */
        __m512i next[LANES];
#pragma GCC unroll 8
        for (size_t i = 0; i < LANES / 2; i++) {
            next[2 * i] = _mm512_permutex2var_epi32(rows[i], low, rows[i + LANES / 2]);
            next[2 * i + 1] = _mm512_permutex2var_epi32(rows[i], high, rows[i + LANES / 2]);
        }
#pragma GCC unroll 16
        for (size_t i = 0; i < LANES; i++)
            rows[i] = next[i];
    }
}

/* Lines that each lie in one piece. Lanes past the last repeat it, and their results are dropped. */
BF16 static void pack_along(const float *from, size_t stride, size_t lines, size_t depth, size_t each, bundle *to) {
    for (size_t first = 0; first < lines; first += each, to++)
        for (size_t k = 0; k < depth; k += 2 * (size_t)LANES) {
            __mmask16 low = first_lanes(depth - k), high = first_lanes(larger(depth - k, LANES) - LANES);
            __m512i rows[LANES];
#pragma GCC unroll 16
            for (size_t i = 0; i < LANES; i++) {
                const float *at = from + smaller(first + smaller(i, each - 1), lines - 1) * stride + k;
                __builtin_prefetch(at + each * stride, 0, 2);
                __builtin_prefetch(at + each * stride + LANES, 0, 2);
                rows[i] = rounded(_mm512_maskz_loadu_ps(low, at), _mm512_maskz_loadu_ps(high, at + LANES));
            }
            transpose(rows);
#pragma GCC unroll 16
            for (size_t i = 0; i < LANES; i++)
                to->pairs[k / 2 + i] = rows[i];
        }
}

/* Lines that lie side by side. */
BF16 static void pack_across(const float *from, size_t stride, size_t lines, size_t depth, size_t each, bundle *to) {
    static const _Alignas(64) uint16_t zipped[] = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                                                   8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    for (size_t k = 0; k < depth; k += 2) {
        bundle *own = to;
        for (size_t first = 0; first < lines; first += each, own++) {
            const float *at = from + k * stride + first;
            __mmask16 present = first_lanes(lines - first);
            __builtin_prefetch(at + 8 * stride);
            __builtin_prefetch(at + 9 * stride);
            __m512i both = rounded(_mm512_maskz_loadu_ps(present, at),
                                   _mm512_maskz_loadu_ps(k + 1 < depth ? present : 0, at + stride));
            own->pairs[k / 2] = _mm512_permutexvar_epi16(_mm512_load_si512(zipped), both);
        }
    }
}

static void pack(oq_matrix matrix, bool across, span lines, span inner, size_t each, bundle *to) {
    const float *data = matrix.data;
    if (across)
        pack_across(data + inner.first * matrix.stride + lines.first, matrix.stride, lines.count, inner.count, each,
                    to);
    else
        pack_along(data + lines.first * matrix.stride + inner.first, matrix.stride, lines.count, inner.count, each, to);
}

BF16 static void multiply_tile(const oq_product_op *op, const bundle *a, const bundle *b, span rows, span columns,
                               span inner) {
    __m512 sums[TILE_ROWS][2];
    float *corner = op->y + rows.first * op->y_stride + columns.first;
    const bundle *second = columns.count > LANES ? b + 1 : b;
#pragma GCC unroll TILE_ROWS
    for (size_t i = 0; i < TILE_ROWS; i++) {
        sums[i][0] = sums[i][1] = _mm512_setzero_ps();
        __builtin_prefetch(corner + i * op->y_stride + LANES - 1, 1);
        __builtin_prefetch(corner + i * op->y_stride + TILE_COLUMNS - 1, 1);
    }
    for (size_t k = 0, pairs = parts_of(inner.count, 2); k < pairs; k++) {
        __m512bh left = (__m512bh)b->pairs[k], right = (__m512bh)second->pairs[k];
#pragma GCC unroll TILE_ROWS
        for (size_t i = 0; i < TILE_ROWS; i++) {
            __m512bh pair = (__m512bh)_mm512_set1_ps(((const float *)&a->pairs[k])[i]);
            sums[i][0] = _mm512_dpbf16_ps(sums[i][0], pair, left);
            sums[i][1] = _mm512_dpbf16_ps(sums[i][1], pair, right);
        }
    }
    __mmask16 present[] = {first_lanes(columns.count), first_lanes(larger(columns.count, LANES) - LANES)};
    bool add = op->add || inner.first;
#pragma GCC unroll 24
    for (size_t n = 0; n < 2 * (size_t)TILE_ROWS; n++) {
        if (n / 2 >= rows.count)
            break;
        float *y = corner + n / 2 * op->y_stride + n % 2 * LANES;
        __m512 value = sums[n / 2][n % 2] * op->scale;
        if (add)
            value += _mm512_maskz_loadu_ps(present[n % 2], y);
        _mm512_mask_storeu_ps(y, present[n % 2], value);
    }
}

static void multiply_panel(const oq_product_op *op, const bundle *band, const bundle *panel, span rows, span columns,
                           span inner) {
    size_t bottom = rows.first + rows.count, right = columns.first + columns.count;
    for (size_t top = rows.first; top < bottom; top += TILE_ROWS, band++) {
        size_t end = op->lower ? smaller(right, top + TILE_ROWS) : right;
        for (size_t left = columns.first; left < end; left += TILE_COLUMNS)
            multiply_tile(op, band, panel + (left - columns.first) / LANES, span_at(top, TILE_ROWS, bottom),
                          span_at(left, TILE_COLUMNS, right), inner);
    }
}

/* Within a parallel region. The threads share a band of A, and each takes panels of B. */
static void multiply_band(const oq_product_op *op, bundle *band, span rows, span inner) {
    size_t threads = (size_t)omp_get_num_threads(), pieces = threads > 1 ? 3 * threads : 1;
    size_t columns = op->lower ? smaller(op->columns, rows.first + rows.count) : op->columns;
    size_t height = part_size(rows.count, (size_t)2 * PANEL_BUNDLES * TILE_ROWS, TILE_ROWS, threads);
    size_t width = part_size(columns, (size_t)PANEL_BUNDLES * LANES, TILE_COLUMNS, pieces);
    bundle *panel = band + BAND_BUNDLES + (size_t)omp_get_thread_num() * PANEL_BUNDLES;
#pragma omp for schedule(static)
    for (size_t done = 0; done < rows.count; done += height)
        pack(op->a, op->a.transposed, span_at(rows.first + done, height, rows.first + rows.count), inner, TILE_ROWS,
             band + done / TILE_ROWS);
#pragma omp for schedule(dynamic)
    for (size_t left = 0; left < columns; left += width) {
        pack(op->b, !op->b.transposed, span_at(left, width, columns), inner, LANES, panel);
        multiply_panel(op, band, panel, rows, span_at(left, width, columns), inner);
    }
}

size_t oq_cpu_packed_bf16_workspace(size_t threads) {
    return (BAND_BUNDLES + threads * PANEL_BUNDLES) * sizeof(bundle);
}

void oq_cpu_packed_bf16_product(oq_device *device, const oq_product_op *op) {
    size_t height = part_size(op->rows, (size_t)BAND_BUNDLES * TILE_ROWS, TILE_ROWS, 1);
    size_t depth = part_size(op->inner, DEPTH, (size_t)2 * LANES, 1);
#pragma omp parallel if (op->rows * op->columns * op->inner >= PARALLEL_MIN)
    for (size_t top = 0; top < op->rows; top += height)
        for (size_t k = 0; k < op->inner; k += depth)
            multiply_band(op, device->workspace, span_at(top, height, op->rows), span_at(k, depth, op->inner));
}
