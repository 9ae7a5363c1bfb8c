/* Products of float matrices in 16-bit integers, of which AVX2 multiplies twice as many at once.
 *
 * The inner dimension goes in slices. Within one, each line (a row of A or a column of B) is scaled to the same
 * Euclidean length. By Cauchy and Schwarz no sum can then leave 32 bits, and the error of a slice is about 1e-5 of the
 * product of the two lengths. Integer sums are exact, so the result does not depend on the number of threads.
 *
 * A channel that is huge in every token would leave the others no digits, although its weights may be tiny. So first
 * each place along the inner dimension moves size from one factor to the other, as LET does. */
#include <immintrin.h>

#include "kernels/cpu/internal.h"
#include "kernels/cpu/tiles.h"

#define AVX2 __attribute__((target("avx2")))

/* A tile of the result takes 12 of the 16 registers. */
enum { LINES = 8, TILE_ROWS = 6, TILE_COLUMNS = 2 * LINES };
/* A strip of A stays in the first-level cache, a panel of B in the second, and a band of A in the third. */
enum { DEPTH = 640, PANEL_BUNDLES = 16, BAND_BUNDLES = 256 };

#define LENGTH 32700.0F
#define PARALLEL_MIN ((size_t)1 << 20)

/* A few lines, with a lane for each. */
typedef struct {
    __m256 units;             /* what 1 stands for; NaN or infinite if an element is */
    __m256i pairs[DEPTH / 2]; /* two neighbours along the inner dimension */
} bundle;

/* One factor's part of a slice. */
typedef struct {
    const float *data;
    size_t stride;
    bool across; /* its lines lie side by side, and not each in one piece */
    size_t depth;
    const float *balance; /* a factor for each place */
} operand;

/* Each place's size in a sample of the lines, relative to the other places'. These are geometric means, in which a
 * single huge token counts for little, and zeros for nothing. A float's bits are nearly its logarithm. */
AVX2 static void measure_places(const operand *o, size_t lines, float sizes[DEPTH]) {
    const size_t runs = 4, line_step = o->across ? 1 : o->stride, step = o->across ? o->stride : 1;
    float logs[DEPTH] = {0}, counts[DEPTH] = {0}, all_logs = 0, all_counts = 1e-9F;
    for (size_t n = 0; n < smaller(runs * LINES, lines); n++) {
        const float *from = o->data + (n / LINES * lines / runs + n % LINES) % lines * line_step;
        for (size_t k = 0; k < o->depth; k++) {
            int32_t bits = (int32_t)(oq_float_bits(from[k * step]) & INT32_MAX);
            logs[k] += (float)bits * 0x1p-23F;
            counts[k] += (float)(bits != 0);
        }
    }
    for (size_t k = 0; k < o->depth; k++) {
        all_logs += logs[k];
        all_counts += counts[k];
    }
    for (size_t k = 0; k < o->depth; k++)
        sizes[k] = counts[k] > 0 ? exp2f(fminf(fmaxf(logs[k] / counts[k] - all_logs / all_counts, -40), 40)) : 1;
}

/* The two sizes meet, but neither is brought below the typical one: the sample may have missed what is there. */
static void balance(const operand *a, size_t rows, const operand *b, size_t columns, float factors[2][DEPTH]) {
    if (a->data == b->data) { /* X^T X is in balance */
        for (size_t k = 0; k < a->depth; k++)
            factors[0][k] = factors[1][k] = 1;
        return;
    }
    measure_places(a, rows, factors[0]);
    measure_places(b, columns, factors[1]);
    for (size_t k = 0; k < a->depth; k++) {
        float of_a = factors[0][k], of_b = factors[1][k];
        factors[0][k] = fminf(fmaxf(sqrtf(of_b / of_a), 1 / fmaxf(of_a, 1)), fmaxf(of_b, 1));
        factors[1][k] = 1 / factors[0][k];
    }
}

AVX2 static __m256i first_lanes(size_t count) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32((int)smaller(count, LINES)), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

AVX2 static inline __m256 load_some(const float *from, size_t left) {
    return left >= LINES ? _mm256_loadu_ps(from) : _mm256_maskload_ps(from, first_lanes(left));
}

/* The floor keeps squares that underflow from shortening a line. */
AVX2 static __m256 units_for(__m256 energies) {
    return _mm256_sqrt_ps(energies + 1e-30F) / LENGTH;
}

AVX2 static inline __m256i pair_up(__m256 even, __m256 odd, __m256 factors) {
    return _mm256_blend_epi16(_mm256_cvtps_epi32(even * factors),
                              _mm256_slli_epi32(_mm256_cvtps_epi32(odd * factors), 16), 0xaa);
}

/* Four elements of each of eight lines become a vector for each element. */
AVX2 static inline void transpose(const float *const lines[LINES], size_t at, __m256 to[4]) {
    __m256 both[4];
    for (size_t i = 0; i < 4; i++)
        both[i] = _mm256_loadu2_m128(lines[i + 4] + at, lines[i] + at);
    __m256 low01 = _mm256_unpacklo_ps(both[0], both[1]), high01 = _mm256_unpackhi_ps(both[0], both[1]);
    __m256 low23 = _mm256_unpacklo_ps(both[2], both[3]), high23 = _mm256_unpackhi_ps(both[2], both[3]);
    to[0] = _mm256_shuffle_ps(low01, low23, 0x44);
    to[1] = _mm256_shuffle_ps(low01, low23, 0xee);
    to[2] = _mm256_shuffle_ps(high01, high23, 0x44);
    to[3] = _mm256_shuffle_ps(high01, high23, 0xee);
}

/* For lines that each lie in one piece. Spare lanes repeat the last. */
AVX2 static void pack_along(const operand *o, const float *from, size_t count, bundle *to) {
    size_t stride = o->stride, depth = o->depth;
    const float *lines[LINES];
    __m256 elements[DEPTH], energies[4] = {0};
    for (size_t i = 0; i < LINES; i++)
        lines[i] = from + smaller(i, count - 1) * stride;
    size_t k = 0;
    for (; k + 4 <= depth; k += 4) {
        transpose(lines, k, elements + k);
        for (size_t i = 0; i < 4; i++) {
            elements[k + i] *= o->balance[k + i];
            energies[i] += elements[k + i] * elements[k + i];
        }
    }
    for (; k < depth; k++) {
        for (size_t i = 0; i < LINES; i++)
            elements[k][i] = lines[i][k] * o->balance[k];
        energies[0] += elements[k] * elements[k];
    }
    if (depth % 2)
        elements[depth] = _mm256_setzero_ps();
    to->units = units_for(energies[0] + energies[1] + energies[2] + energies[3]);
    __m256 factors = 1 / to->units;
    for (k = 0; k < depth; k += 2)
        to->pairs[k / 2] = pair_up(elements[k], elements[k + 1], factors);
}

/* For lines that lie side by side. It takes many at once, so that it reads memory in order. */
AVX2 static void pack_across(const operand *o, const float *from, size_t count, size_t each, bundle *to) {
    size_t stride = o->stride, depth = o->depth, bundles = parts_of(count, each);
    __m256 sizes[PANEL_BUNDLES] = {0};
    for (size_t k = 0; k < depth; k++)
        for (size_t n = 0; n < bundles; n++) {
            __m256 value = load_some(from + k * stride + n * each, count - n * each) * o->balance[k];
            __builtin_prefetch(from + smaller(k + 4, depth - 1) * stride + n * each);
            sizes[n] += value * value;
        }
    for (size_t n = 0; n < bundles; n++) {
        to[n].units = units_for(sizes[n]);
        sizes[n] = 1 / to[n].units;
    }
    for (size_t k = 0; k < depth; k += 2)
        for (size_t n = 0; n < bundles; n++) {
            const float *even = from + k * stride + n * each;
            __m256 odd = _mm256_setzero_ps();
            if (k + 1 < depth)
                odd = load_some(even + stride, count - n * each) * o->balance[k + 1];
            to[n].pairs[k / 2] = pair_up(load_some(even, count - n * each) * o->balance[k], odd, sizes[n]);
        }
}

/* Up to PANEL_BUNDLES bundles of `each` lines. */
static void pack(const operand *o, span lines, size_t each, bundle *to) {
    if (o->across)
        pack_across(o, o->data + lines.first, lines.count, each, to);
    for (size_t done = 0; !o->across && done < lines.count; done += each)
        pack_along(o, o->data + (lines.first + done) * o->stride, smaller(each, lines.count - done), to++);
}

static operand slice_of(oq_matrix matrix, bool across, span inner, const float *factors) {
    return (operand){(const float *)matrix.data + inner.first * (across ? matrix.stride : 1), matrix.stride, across,
                     inner.count, factors};
}

/* Compilers would gather all twelve products before they add them, and run out of registers. */
AVX2 static inline __m256i multiply_add(__m256i sum, __m256i a, __m256i b) {
    __m256i product;
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=&x"(product) : "x"(a), "x"(b));
    return sum;
}

AVX2 __attribute__((noinline)) static void sum_tile(const bundle *a, const bundle *b, size_t pairs,
                                                    __m256i result[TILE_ROWS][2]) {
    __m256i sums[TILE_ROWS][2] = {0};
#pragma GCC unroll 2
    for (size_t k = 0; k < pairs; k++) {
        __m256i left = b[0].pairs[k], right = b[1].pairs[k];
#pragma GCC unroll TILE_ROWS
        for (size_t i = 0; i < TILE_ROWS; i++) {
            __m256i pair = _mm256_castps_si256(_mm256_broadcast_ss((const float *)&a->pairs[k] + i));
            sums[i][0] = multiply_add(sums[i][0], pair, left);
            sums[i][1] = multiply_add(sums[i][1], pair, right);
        }
    }
#pragma GCC unroll TILE_ROWS
    for (size_t i = 0; i < TILE_ROWS; i++) {
        result[i][0] = sums[i][0];
        result[i][1] = sums[i][1];
    }
}

AVX2 static void multiply_tile(const oq_product_op *op, const bundle *a, const bundle *b, span rows, span columns,
                               span inner) {
    __m256i sums[TILE_ROWS][2];
    float *corner = op->y + rows.first * op->y_stride + columns.first;
    bool add = op->add || inner.first;
    for (size_t i = 0; i < rows.count; i++)
        __builtin_prefetch(corner + i * op->y_stride + columns.count - 1, 1);
    sum_tile(a, b, parts_of(inner.count, 2), sums);
    for (size_t half = 0; half * LINES < columns.count; half++) {
        size_t left = columns.count - half * LINES;
        __m256 units = b[half].units * op->scale;
        for (size_t i = 0; i < rows.count; i++) {
            float *y = corner + i * op->y_stride + half * LINES;
            __m256 value = _mm256_cvtepi32_ps(sums[i][half]) * units * a->units[i];
            if (add)
                value += load_some(y, left);
            if (left >= LINES)
                _mm256_storeu_ps(y, value);
            else
                _mm256_maskstore_ps(y, first_lanes(left), value);
        }
    }
}

static void multiply_panel(const oq_product_op *op, const bundle *band, const bundle *panel, span rows, span columns,
                           span inner) {
    size_t bottom = rows.first + rows.count, right = columns.first + columns.count;
    for (size_t top = rows.first; top < bottom; top += TILE_ROWS, band++) {
        size_t end = op->lower ? smaller(right, top + TILE_ROWS) : right;
        for (size_t left = columns.first; left < end; left += TILE_COLUMNS)
            multiply_tile(op, band, panel + (left - columns.first) / LINES, span_at(top, TILE_ROWS, bottom),
                          span_at(left, TILE_COLUMNS, right), inner);
    }
}

/* Within a parallel region. The threads share a band of A, and each takes panels of B. */
static void multiply_band(const oq_product_op *op, bundle *band, float factors[2][DEPTH], span rows, span inner) {
    size_t threads = (size_t)omp_get_num_threads(), pieces = threads > 1 ? 3 * threads : 1;
    size_t columns = op->lower ? smaller(op->columns, rows.first + rows.count) : op->columns;
    size_t height = part_size(rows.count, (size_t)PANEL_BUNDLES * TILE_ROWS, TILE_ROWS, threads);
    size_t width = part_size(columns, (size_t)PANEL_BUNDLES * LINES, TILE_COLUMNS, pieces);
    bundle *panel = band + BAND_BUNDLES + (size_t)omp_get_thread_num() * PANEL_BUNDLES;
    operand a = slice_of(op->a, op->a.transposed, inner, factors[0]),
            b = slice_of(op->b, !op->b.transposed, inner, factors[1]);
#pragma omp single
    balance(&a, op->rows, &b, op->columns, factors);
#pragma omp for schedule(static)
    for (size_t done = 0; done < rows.count; done += height)
        pack(&a, span_at(rows.first + done, height, rows.first + rows.count), TILE_ROWS, band + done / TILE_ROWS);
#pragma omp for schedule(dynamic)
    for (size_t left = 0; left < columns; left += width) {
        pack(&b, span_at(left, width, columns), LINES, panel);
        multiply_panel(op, band, panel, rows, span_at(left, width, columns), inner);
    }
}

size_t oq_cpu_int16_workspace(size_t threads) {
    return (BAND_BUNDLES + threads * PANEL_BUNDLES) * sizeof(bundle);
}

void oq_cpu_int16_product(oq_device *device, const oq_product_op *op) {
    size_t height = part_size(op->rows, (size_t)BAND_BUNDLES * TILE_ROWS, TILE_ROWS, 1);
    size_t depth = part_size(op->inner, DEPTH, 4, 1);
    float factors[2][DEPTH];
#pragma omp parallel if (op->rows * op->columns * op->inner >= PARALLEL_MIN)
    for (size_t top = 0; top < op->rows; top += height)
        for (size_t k = 0; k < op->inner; k += depth)
            multiply_band(op, device->workspace, factors, span_at(top, height, op->rows), span_at(k, depth, op->inner));
}
