/* Takes an op apart into plain ones: the members of a batch, or the strips of a lower triangle. */
#ifndef OQ_KERNELS_BATCH_H
#define OQ_KERNELS_BATCH_H

#include "kernels/ops.h"

#define OQ_ADVANCE(pointer, bytes) ((pointer) = (__typeof__(pointer))((char *)(pointer) + (bytes)))
#define OQ_ADVANCE_OPTIONAL(pointer, bytes)                                                                            \
    ((pointer) = (pointer) ? (__typeof__(pointer))((char *)(pointer) + (bytes)) : NULL)

OQ_SHARED size_t oq_batch_size(oq_batch batch) {
    return batch.count ? batch.count : 1;
}

OQ_SHARED oq_product_op oq_nth_product(oq_product_op op, size_t n) {
    OQ_ADVANCE(op.a.data, n * op.batch.bytes);
    OQ_ADVANCE(op.b.data, n * op.batch.bytes);
    OQ_ADVANCE(op.y, n * op.batch.bytes);
    return op;
}

OQ_SHARED oq_reorder_op oq_nth_reorder(oq_reorder_op op, size_t n) {
    OQ_ADVANCE(op.x, n * op.x_bytes);
    OQ_ADVANCE(op.y, n * op.y_bytes);
    OQ_ADVANCE_OPTIONAL(op.order, n * op.batch.bytes);
    OQ_ADVANCE_OPTIONAL(op.factors, n * op.batch.bytes);
    return op;
}

OQ_SHARED oq_factor_tile_op oq_nth_tile(oq_factor_tile_op op, size_t n) {
    OQ_ADVANCE(op.tile, n * op.batch.bytes);
    OQ_ADVANCE(op.dampings, n * op.batch.bytes);
    OQ_ADVANCE(op.inverse, n * op.batch.bytes);
    OQ_ADVANCE(op.feedback, n * op.batch.bytes);
    OQ_ADVANCE(op.scratch, n * op.batch.bytes);
    return op;
}

OQ_SHARED oq_round_panel_op oq_nth_panel(oq_round_panel_op op, size_t n) {
    size_t rows = n * op.batch_rows;
    OQ_ADVANCE(op.wanted, n * op.batch.bytes);
    OQ_ADVANCE(op.feedback, n * op.batch.bytes);
    OQ_ADVANCE(op.order, n * op.batch.bytes);
    OQ_ADVANCE(op.error, n * op.batch.bytes);
    OQ_ADVANCE(op.group_grid, rows * oq_grid_groups(&op.grid, op.layer_columns) * sizeof *op.group_grid);
    OQ_ADVANCE_OPTIONAL(op.super_scales, rows * op.layer_columns / OQ_SUPER_BLOCK * sizeof *op.super_scales);
    OQ_ADVANCE(op.codes, rows * op.layer_columns);
    return op;
}

/* Up to `height` rows from `first` on, as far as the diagonal. Such strips save nearly half the work. */
OQ_SHARED oq_product_op oq_lower_strip(oq_product_op op, size_t first, size_t height, size_t element_bytes) {
    op.rows = op.rows - first < height ? op.rows - first : height;
    op.columns = first + op.rows < op.columns ? first + op.rows : op.columns;
    op.lower = false;
    OQ_ADVANCE(op.a.data, first * (op.a.transposed ? 1 : op.a.stride) * element_bytes);
    op.y += first * op.y_stride;
    return op;
}

#endif
