#include "lib/calibrate/stages/cholesky.h"

#include <stdlib.h>

#include "kernels/batch.h"

oq_cholesky oq_cholesky_lay_out(oq_device *device, size_t n, size_t beneath, oq_arena *arena) {
    oq_cholesky c = {.device = device, .n = n, .batch.count = 1};
    c.system = oq_take(arena, (n + beneath) * n, sizeof(float));
    c.panel = oq_take(arena, (n + beneath) * OQ_PANEL_COLUMNS, sizeof(float));
    c.inverses = oq_take(arena, n * OQ_PANEL_COLUMNS, sizeof(float));
    c.feedback = oq_take(arena, n * OQ_PANEL_COLUMNS, sizeof(float));
    c.dampings = oq_take(arena, n, sizeof(float));
    c.tile_scratch = oq_take(arena, 2 * OQ_PANEL_COLUMNS * OQ_PANEL_COLUMNS, sizeof(double));
    c.order = oq_take(arena, n, sizeof(uint32_t));
    return c;
}

/* After the columns comes a word for each, and then each copy's energies. */
size_t oq_cholesky_host_bytes(size_t n, size_t copies) {
    return n * (sizeof(oq_ranked_column) + (1 + copies) * sizeof(float));
}

oq_status oq_read_energies(const oq_cholesky *c, const float *hessians, const float **energies, oq_error *err) {
    size_t n = c->n;
    float *on_host = (float *)(c->columns + n) + n;
    *energies = on_host;
    c->device->ops->reorder(c->device, &(oq_reorder_op){.rows = n,
                                                        .columns = 1,
                                                        .x = hessians,
                                                        .x_stride = n + 1,
                                                        .y = c->panel,
                                                        .y_stride = 1,
                                                        .batch = c->batch,
                                                        .x_bytes = n * n * sizeof(float),
                                                        .y_bytes = n * sizeof(float)});
    return c->device->ops->download(c->device, on_host, c->panel, c->batch.count * n * sizeof(float), err);
}

#define COMPARE(a, b) (((a) > (b)) - ((a) < (b)))

static int weakest_first(const void *first, const void *second) {
    const oq_ranked_column *a = first, *b = second;
    return a->group_energy != b->group_energy ? COMPARE(a->group_energy, b->group_energy)
           : a->group != b->group             ? COMPARE(a->group, b->group)
           : a->energy != b->energy           ? COMPARE(a->energy, b->energy)
                                              : COMPARE(a->column, b->column);
}

void oq_sort_columns(const oq_cholesky *c) {
    qsort(c->columns, c->n, sizeof *c->columns, weakest_first);
}

void oq_rank_columns(const oq_cholesky *c, const float *energies) {
    for (size_t i = 0; i < c->n; i++)
        c->columns[i] = (oq_ranked_column){.energy = isnan(energies[i]) ? 0 : energies[i], .column = (uint32_t)i};
    oq_sort_columns(c);
}

void oq_set_order(const oq_cholesky *c, size_t copy, oq_damping damping) {
    oq_ranked_column *columns = c->columns;
    void *words = columns + c->n;
    size_t bytes = c->n * sizeof(float), place = copy * c->batch.bytes;
    for (size_t i = 0; i < c->n; i++)
        memcpy((uint32_t *)words + i, &columns[i].column, sizeof(uint32_t));
    c->device->ops->upload(c->device, oq_offset(c->order, place), words, bytes);
    for (size_t i = 0; i < c->n; i++)
        memcpy((float *)words + i, &(float){(float)(damping.common + damping.own * columns[i].energy)}, sizeof(float));
    c->device->ops->upload(c->device, oq_offset(c->dampings, place), words, bytes);
}

void oq_put_in_order(const oq_cholesky *c, oq_reorder_op op) {
    op.columns = op.x_stride = op.y_stride = c->n;
    op.order = c->order;
    op.batch = c->batch;
    op.y_bytes = c->batch.bytes;
    c->device->ops->reorder(c->device, &op);
}

void oq_take_hessians(const oq_cholesky *c, const float *hessians) {
    size_t bytes = c->n * c->n * sizeof(float);
    oq_put_in_order(c,
                    (oq_reorder_op){.rows = c->n, .x = hessians, .symmetric = true, .y = c->system, .x_bytes = bytes});
}

size_t oq_panel_start(const oq_cholesky *c, size_t end) {
    size_t first = end - 1;
    while (first && end - first < OQ_PANEL_COLUMNS && c->columns[first - 1].group == c->columns[first].group)
        first--;
    return first;
}

/* The same panels from the other side: a wide group's short panel is its first. */
static size_t panel_end(const oq_cholesky *c, size_t first) {
    size_t end = first + 1;
    while (end < c->n && c->columns[end].group == c->columns[first].group)
        end++;
    return first + 1 + (end - first - 1) % OQ_PANEL_COLUMNS;
}

void oq_take_panel(const oq_cholesky *c, const float *from, size_t stride, size_t rows, size_t width) {
    c->device->ops->reorder(c->device, &(oq_reorder_op){.rows = rows,
                                                        .columns = width,
                                                        .x = from,
                                                        .x_stride = stride,
                                                        .y = c->panel,
                                                        .y_stride = width,
                                                        .batch = c->batch,
                                                        .x_bytes = c->batch.bytes,
                                                        .y_bytes = c->batch.bytes});
}

void oq_add_product(const oq_cholesky *c, oq_product_op op) {
    op.add = true;
    op.batch = c->batch;
    if (op.rows && op.columns && op.inner)
        c->device->ops->product(c->device, &op);
}

static void factor_panel(const oq_cholesky *c, size_t rows, size_t first, size_t width) {
    size_t n = c->n;
    float *top = c->system + first * n;
    oq_take_panel(c, top + first, n, rows, width);
    oq_add_product(c, (oq_product_op){.rows = rows,
                                      .columns = width,
                                      .inner = first,
                                      .a = {top, n, false},
                                      .b = {top, n, true},
                                      .scale = -1,
                                      .y = c->panel,
                                      .y_stride = width});
    c->device->ops->factor_tile(c->device, &(oq_factor_tile_op){.width = width,
                                                                .tile = c->panel,
                                                                .dampings = c->dampings + first,
                                                                .inverse = c->inverses + first * OQ_PANEL_COLUMNS,
                                                                .feedback = c->feedback + first * OQ_PANEL_COLUMNS,
                                                                .scratch = c->tile_scratch,
                                                                .batch = c->batch});
    c->device->ops->product(c->device, &(oq_product_op){.rows = rows,
                                                        .columns = width,
                                                        .inner = width,
                                                        .a = {c->panel, width, false},
                                                        .b = oq_tile_inverse(c, first, width, true),
                                                        .scale = 1,
                                                        .y = top + first,
                                                        .y_stride = n,
                                                        .batch = c->batch});
}

void oq_factorize(const oq_cholesky *c, size_t beneath) {
    for (size_t first = 0, end; first < c->n; first = end) {
        end = panel_end(c, first);
        factor_panel(c, c->n + beneath - first, first, end - first);
    }
}
