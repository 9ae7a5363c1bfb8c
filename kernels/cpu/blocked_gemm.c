/* f32 products for Arm and every other processor but x86-64. There oneDNN has only a reference loop, unless it was
 * built with the Arm Compute Library or, from version 3, finds SVE of 256 bits or more.
 *
 * A thread copies a panel of B that fits its second-level cache, and passes strips of A over it. Each element is summed
 * in one order, so the result does not depend on the number of threads. */
#include "kernels/cpu/internal.h"
#include "kernels/cpu/tiles.h"

typedef float quad __attribute__((vector_size(16)));

/* A tile of the result takes 20 of NEON's 32 registers, which leaves room for a row of B and a column of A. */
enum { TILE_ROWS = 5, TILE_QUADS = 4, TILE_COLUMNS = 4 * TILE_QUADS };
enum { DEPTH = 256, PANEL_TILES = 8, PANEL_COLUMNS = PANEL_TILES * TILE_COLUMNS };

/* A product of fewer multiplications stays on one thread, and no thread copies a panel for fewer rows. */
#define PARALLEL_MIN ((size_t)1 << 18)
#define FEWEST_ROWS ((size_t)8 * TILE_ROWS)

/* Both are padded with zeros to whole tiles. */
typedef struct {
    float rows[TILE_ROWS][DEPTH];
} strip;

typedef struct {
    float rows[DEPTH][TILE_COLUMNS];
} sliver;

static void copy_part(oq_matrix matrix, span rows, span columns, float *restrict to, size_t stride) {
    const float *from = matrix.data;
    if (matrix.transposed)
        for (size_t j = 0; j < columns.count; j++)
            for (size_t i = 0; i < rows.count; i++)
                to[i * stride + j] = from[(columns.first + j) * matrix.stride + rows.first + i];
    else
        for (size_t i = 0; i < rows.count; i++)
            memcpy(to + i * stride, from + (rows.first + i) * matrix.stride + columns.first,
                   columns.count * sizeof(float));
}

/* Not inlined, so that the sums have the registers to themselves. */
__attribute__((noinline)) static void multiply_tile(const strip *a, const sliver *b, size_t depth,
                                                    float tile[TILE_ROWS][TILE_COLUMNS]) {
    quad sums[TILE_ROWS][TILE_QUADS] = {0};
    for (size_t k = 0; k < depth; k++) {
#pragma GCC unroll TILE_QUADS
        for (size_t j = 0; j < TILE_QUADS; j++) {
            quad factor;
            memcpy(&factor, &b->rows[k][4 * j], sizeof factor);
#pragma GCC unroll TILE_ROWS
            for (size_t i = 0; i < TILE_ROWS; i++)
                sums[i][j] += factor * a->rows[i][k];
        }
    }
#pragma GCC unroll TILE_ROWS
    for (size_t i = 0; i < TILE_ROWS; i++)
#pragma GCC unroll TILE_QUADS
        for (size_t j = 0; j < TILE_QUADS; j++)
            memcpy(&tile[i][4 * j], &sums[i][j], sizeof(quad));
}

static void store_tile(const oq_product_op *op, float tile[TILE_ROWS][TILE_COLUMNS], span rows, span columns,
                       bool add) {
    float scale = op->scale;
    for (size_t i = 0; i < rows.count; i++) {
        float *restrict y = op->y + (rows.first + i) * op->y_stride + columns.first;
        for (size_t j = 0; j < columns.count; j++)
            y[j] = scale * tile[i][j] + (add ? y[j] : 0);
    }
}

static void multiply_panel(const oq_product_op *op, span rows, span columns, span inner) {
    _Alignas(64) sliver panel[PANEL_TILES];
    _Alignas(64) strip a;
    size_t bottom = rows.first + rows.count, right = columns.first + columns.count;
    for (size_t left = columns.first, n = 0; left < right; left += TILE_COLUMNS, n++) {
        if (right - left < TILE_COLUMNS)
            memset(&panel[n], 0, inner.count * sizeof panel[n].rows[0]);
        copy_part(op->b, inner, span_at(left, TILE_COLUMNS, right), (float *)&panel[n], TILE_COLUMNS);
    }
    for (size_t top = rows.first; top < bottom; top += TILE_ROWS) {
        span tile_rows = span_at(top, TILE_ROWS, bottom);
        if (tile_rows.count < TILE_ROWS)
            memset(&a, 0, sizeof a);
        copy_part(op->a, tile_rows, inner, (float *)&a, DEPTH);
        for (size_t left = columns.first, n = 0; left < right; left += TILE_COLUMNS, n++) {
            float tile[TILE_ROWS][TILE_COLUMNS];
            multiply_tile(&a, &panel[n], inner.count, tile);
            store_tile(op, tile, tile_rows, span_at(left, TILE_COLUMNS, right), op->add || inner.first);
        }
    }
}

static void multiply_band(const oq_product_op *op, size_t height, size_t panels, size_t index) {
    span rows = span_at(index / panels * height, height, op->rows);
    span columns = span_at(index % panels * PANEL_COLUMNS, PANEL_COLUMNS, op->columns);
    for (size_t k = 0; k < op->inner; k += DEPTH)
        multiply_panel(op, rows, columns, span_at(k, DEPTH, op->inner));
}

void oq_cpu_blocked_product(const oq_product_op *op) {
    size_t panels = parts_of(op->columns, PANEL_COLUMNS), threads = (size_t)omp_get_max_threads();
    if (threads == 1 || omp_in_parallel() || op->rows * op->columns * op->inner < PARALLEL_MIN) {
        for (size_t index = 0; index < panels; index++)
            multiply_band(op, op->rows, panels, index);
        return;
    }
    size_t bands = parts_of(4 * threads, panels); /* several pieces for each thread even out the load */
    size_t height = larger(parts_of(op->rows, bands * TILE_ROWS) * TILE_ROWS, FEWEST_ROWS);
#pragma omp parallel for schedule(dynamic)
    for (size_t index = 0; index < parts_of(op->rows, height) * panels; index++)
        multiply_band(op, height, panels, index);
}
