#include "lib/graph/temp_weights.h"

#include <assert.h>

static bool is_as_stored(const oq_block *block) {
    return block->mode == OQ_UNROUNDED || block->mode >= OQ_AS_STORED;
}

/* A part of a vector within the factors or their gradients, or NULL if LET does not apply. */
static float *factor(const oq_block *block, float *all, size_t start, size_t skip) {
    return block->transforms & OQ_LET && start != OQ_NONE ? all + start + skip : NULL;
}

/* A slice of a linear, and how many of the node's weights come before it. */
typedef struct {
    const oq_block *block;
    oq_value index;
    const oq_node_buffers *own;
    oq_row_slice slice;

    size_t columns, weights;
} view;

static view view_of(const oq_block *block, oq_value index, oq_row_slice slice) {
    size_t columns = block->graph.nodes[index].layers[0].columns;
    return (view){block, index, &block->nodes[index], slice, columns, slice.first_row * columns};
}

static oq_recorded_slice slice_in(const view *s, void *record) {
    return oq_slice_in_record(s->block, s->index, s->slice.first_row, s->slice.first_group, record);
}

static void *unquantized_in(const view *s, void *record) {
    return oq_offset(record, oq_unquantized_place(s->block, s->index, s->slice.first_row));
}

static void take_originals(const view *s, oq_fake_quant_op *op) {
    const oq_block *block = s->block;
    oq_node_factors at = block->let.nodes[s->index];
    size_t first_column = s->slice.copy * s->columns, first_logit = s->own->first_logit + 2 * s->slice.first_group;
    bool clips = block->transforms & OQ_LWC && s->slice.grid.bits;
    op->grid = block->mode >= OQ_FAKE_QUANT ? s->slice.grid : (oq_grid){0};
    op->original = (const char *)block->originals[s->index].matrix + s->weights * oq_float_size(op->original_type);
    op->column_scale = factor(block, block->factors, at.column_scale, first_column);
    op->row_scale = factor(block, block->factors, at.row_scale, s->slice.first_row);
    op->clip = clips ? block->clip + first_logit : NULL;
    op->stored = is_as_stored(block) && s->slice.treatment == OQ_KEPT_FLOAT ? block->matrix_scratch : NULL;
    op->d_clip_logit = clips ? block->gradient + first_logit : NULL;
    op->d_log_column_scale = factor(block, block->d_factors, at.column_scale, first_column);
    op->d_log_row_scale = factor(block, block->d_factors, at.row_scale, s->slice.first_row);
}

static void take_packed(const view *s, oq_fake_quant_op *op) {
    const oq_originals *originals = &s->block->originals[s->index];
    op->grid = originals->packed_grid;
    op->given.codes = originals->packed.codes + s->weights;
    op->given.group_grid = originals->packed.group_grid + s->slice.first_row * oq_grid_groups(&op->grid, s->columns);
}

static void take_record(const view *s, oq_fake_quant_op *op) {
    const oq_block *block = s->block;
    size_t first_offset = s->own->first_offset + s->weights,
           first_scaling = s->own->first_scaling + s->slice.first_group;
    op->grid = s->slice.grid;
    if (!s->slice.grid.bits) {
        op->original = unquantized_in(s, block->record);
        return;
    }
    op->given = (oq_given_codes){
        .codes = slice_in(s, block->record).codes,
        .group_grid = slice_in(s, block->record).grids,
        .super_scales = slice_in(s, block->record).super_scales,
        .offset = block->mode == OQ_REROUNDED ? block->adjustments + first_offset : NULL,
        .scale_factor =
            block->mode >= OQ_RESCALED && oq_scales_learn(&s->slice.grid) ? block->scalings + first_scaling : NULL,
        .d_offset = block->mode == OQ_REROUNDED ? block->d_adjustments + first_offset : NULL,
        .d_log_scale_factor = block->d_adjustments + first_scaling,
    };
}

static oq_fake_quant_op matrix_op(const view *s) {
    oq_fake_quant_op op = {
        .rows = s->slice.rows,
        .columns = s->columns,
        .original_type = s->block->originals[s->index].matrix_type,
        .temp_weight = oq_operand_at(s->block, s->own->temp_weight, s->weights),
        .d_temp_weight = oq_offset(oq_weight_gradient(s->block, s->own), s->weights * sizeof(float)),
    };
    if (s->block->originals[s->index].packed.codes)
        take_packed(s, &op);
    else
        (oq_is_recorded(s->block->mode) ? take_record : take_originals)(s, &op);
    return op;
}

static oq_fold_vector_op gain_op(const oq_block *block, oq_value index) {
    size_t row_scale = block->let.nodes[index].row_scale;
    return (oq_fold_vector_op){
        .rows = oq_node_rows(&block->graph.nodes[index]),
        .base = block->originals[index].gain,
        .row_scale = factor(block, block->factors, row_scale, 0),
        .round_to = is_as_stored(block) ? block->originals[index].gain_type : OQ_F32,
        .stored_less = is_as_stored(block) ? block->graph.nodes[index].gain_offset : 0,
        .y = block->nodes[index].temp_gain,
        .d_y = block->nodes[index].d_gain,
        .d_log_row_scale = factor(block, block->d_factors, row_scale, 0),
    };
}

static oq_fold_vector_op bias_op(const oq_block *block, oq_value index) {
    const oq_originals *originals = &block->originals[index];
    oq_node_factors at = block->let.nodes[index];
    return (oq_fold_vector_op){
        .rows = oq_node_rows(&block->graph.nodes[index]),
        .columns = block->graph.nodes[index].layers[0].columns,
        .base = originals->bias,
        .original = originals->matrix,
        .original_type = originals->matrix_type,
        .row_scale = factor(block, block->factors, at.row_scale, 0),
        .shift_in = factor(block, block->factors, at.shift_in, 0),
        .shift_out = factor(block, block->factors, at.shift_out, 0),
        .round_to = is_as_stored(block) ? originals->bias_type : OQ_F32,
        .y = block->nodes[index].temp_bias,
        .d_y = block->nodes[index].d_bias,
        .d_log_row_scale = factor(block, block->d_factors, at.row_scale, 0),
        .d_shift_in = factor(block, block->d_factors, at.shift_in, 0),
        .d_shift_out = factor(block, block->d_factors, at.shift_out, 0),
    };
}

static oq_fold_vector_op recorded_gain_op(const oq_block *block, oq_value index) {
    const oq_node_buffers *own = &block->nodes[index];
    oq_fold_vector_op op = gain_op(block, index);
    op.base = oq_offset(block->record, own->recorded.gain);
    op.row_scale = block->mode >= OQ_RESCALED ? block->scalings + own->first_scaling : NULL;
    op.d_log_row_scale = block->d_adjustments + own->first_scaling;
    return op;
}

static oq_fold_vector_op recorded_bias_op(const oq_block *block, oq_value index) {
    const oq_node_buffers *own = &block->nodes[index];
    oq_fold_vector_op op = bias_op(block, index);
    op.base = oq_offset(block->record, own->recorded.bias);
    op.shift_out = block->mode >= OQ_RESCALED ? block->adjustments + own->first_shift : NULL;
    op.d_shift_out = block->d_adjustments + own->first_shift;
    return op;
}

static void run_slice(const view *s, bool backward) {
    oq_device *device = s->block->device;
    oq_fake_quant_op op = matrix_op(s);
    if (!backward)
        device->ops->fake_quant_forward(device, &op);
    else if (s->slice.treatment == OQ_QUANTIZED || (s->slice.treatment == OQ_KEPT_FLOAT && op.d_log_column_scale))
        device->ops->fake_quant_backward(device, &op);
    else if (s->own->d_bias) /* so that an ignored layer's bias does not learn either */
        device->ops->clear(device, s->own->d_bias + s->slice.first_row, s->slice.rows * sizeof(float));
}

/* Experts that are all of one slice, and have no LET scales of their own, are just so many more rows. */
static bool next_slice(const oq_block *block, const oq_node *node, oq_row_slice *slice) {
    if (node->kind != OQ_NODE_LINEAR || !oq_next_slice(node, slice))
        return false;
    if (slice->rows == node->width && !(block->transforms & OQ_LET)) {
        slice->rows *= node->copies;
        slice->next_layer = oq_node_layers(node);
    }
    return true;
}

static void run_node(oq_block *block, oq_value index, bool backward) {
    bool recorded = oq_is_recorded(block->mode);
    oq_device *device = block->device;
    const oq_backend *ops = device->ops;
    const oq_node *node = &block->graph.nodes[index];
    for (oq_row_slice slice = {0}; next_slice(block, node, &slice);) {
        view s = view_of(block, index, slice);
        run_slice(&s, backward);
    }
    if (backward && !oq_vectors_learn(block))
        return;
    if (oq_has_gain(node)) {
        oq_fold_vector_op op = (recorded ? recorded_gain_op : gain_op)(block, index);
        (backward ? ops->fold_vector_backward : ops->fold_vector_forward)(device, &op);
    }
    if (node->has_bias) {
        oq_fold_vector_op op = (recorded ? recorded_bias_op : bias_op)(block, index);
        (backward ? ops->fold_vector_backward : ops->fold_vector_forward)(device, &op);
    }
}

void oq_block_build_weights(oq_block *block, oq_weight_mode mode, oq_transforms transforms) {
    oq_device *device = block->device;
    assert(!transforms || (block->shape.trains && !oq_is_recorded(mode)));
    assert(mode != OQ_REROUNDED || block->shape.learns_rounding);
    block->mode = mode;
    block->transforms = transforms;
    if (mode >= OQ_RESCALED)
        device->ops->map(device, &(oq_map_op){block->n_scalings, OQ_EXP, block->adjustments, block->scalings});
    if (transforms & OQ_LWC)
        device->ops->map(device, &(oq_map_op){block->n_logits, OQ_SIGMOID, block->parameters, block->clip});
    if (transforms & OQ_LET) {
        device->ops->gather(device, &(oq_gather_op){block->let.n_factors, block->spread.starts, block->spread.terms,
                                                    block->parameters + block->n_logits, block->factors});
        device->ops->map(device, &(oq_map_op){block->let.n_scale_factors, OQ_EXP, block->factors, block->factors});
    }
    for (oq_value i = 0; i < block->graph.count; i++)
        run_node(block, i, false);
}

void oq_block_build_recorded(oq_block *block, oq_value index) {
    block->mode = OQ_RECORDED;
    block->transforms = OQ_PLAIN;
    run_node(block, index, false);
}

void oq_temp_weights_backward(oq_block *block, oq_value index) {
    run_node(block, index, true);
}

void oq_let_backward(oq_block *block) {
    oq_gather_op op = {block->let.n_parameters, block->collect.starts, block->collect.terms, block->d_factors,
                       block->gradient + block->n_logits};
    block->device->ops->gather(block->device, &op);
}

static void encode_slice(oq_block *block, oq_value index, oq_row_slice slice, void *record) {
    view s = view_of(block, index, slice);
    oq_fake_quant_op op = matrix_op(&s);
    oq_recorded_slice to = slice_in(&s, record);
    if (slice.grid.bits) {
        op.codes = to.codes;
        op.group_grid = to.grids;
        op.super_scales = to.super_scales;
        if (!oq_is_recorded(block->mode) && block->shape.learns_rounding)
            op.remainder = block->adjustments + s.own->first_offset + s.weights;
    } else {
        op.stored = unquantized_in(&s, record);
    }
    block->device->ops->fake_quant_forward(block->device, &op);
}

void oq_block_encode(oq_block *block, void *record) {
    oq_device *device = block->device;
    assert(block->mode >= OQ_AS_STORED && !(oq_is_recorded(block->mode) && record == block->record));
    for (oq_value i = 0; i < block->graph.count; i++) {
        const oq_node *node = &block->graph.nodes[i];
        const oq_node_buffers *own = &block->nodes[i];
        for (oq_row_slice slice = {0}; next_slice(block, node, &slice);)
            encode_slice(block, i, slice, record);
        if (oq_has_gain(node))
            device->ops->copy(device, oq_offset(record, own->recorded.gain), own->temp_gain,
                              oq_node_rows(node) * sizeof(float));
        if (node->has_bias)
            device->ops->copy(device, oq_offset(record, own->recorded.bias), own->temp_bias,
                              oq_node_rows(node) * sizeof(float));
    }
}
