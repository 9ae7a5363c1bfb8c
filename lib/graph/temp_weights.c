#include "lib/graph/temp_weights.h"

/* A vector within the factors or their gradients, or NULL if LET does not apply. */
static float *factor(const oq_block *block, float *all, size_t start) {
    return block->mode.transform && start != OQ_NONE ? all + start : NULL;
}

static oq_fake_quant_op matrix_op(const oq_block *block, oq_value index) {
    const oq_node *node = &block->graph.nodes[index];
    const oq_node_buffers *buffers = &block->nodes[index];
    oq_node_factors at = block->let.nodes[index];
    return (oq_fake_quant_op){
        .rows = node->width,
        .columns = node->layers[0].columns,
        .grid = block->mode.quantize ? oq_node_grid(block, node) : (oq_grid){0},
        .original = block->originals[index].matrix,
        .original_type = block->originals[index].matrix_type,
        .column_scale = factor(block, block->factors, at.column_scale),
        .row_scale = factor(block, block->factors, at.row_scale),
        .keep = block->mode.clip ? block->keep + buffers->first_logit : NULL,
        .temp_weight = buffers->temp_weight,
        .d_temp_weight = block->matrix_scratch,
        .d_keep_logit = block->mode.clip ? block->gradient + buffers->first_logit : NULL,
        .d_log_column_scale = factor(block, block->d_factors, at.column_scale),
        .d_log_row_scale = factor(block, block->d_factors, at.row_scale),
    };
}

static oq_fold_vector_op gain_op(const oq_block *block, oq_value index) {
    size_t row_scale = block->let.nodes[index].row_scale;
    return (oq_fold_vector_op){
        .rows = block->graph.nodes[index].width,
        .base = block->originals[index].gain,
        .row_scale = factor(block, block->factors, row_scale),
        .round_to = block->mode.as_stored ? block->originals[index].gain_type : OQ_F32,
        .y = block->nodes[index].temp_gain,
        .d_y = block->nodes[index].d_gain,
        .d_log_row_scale = factor(block, block->d_factors, row_scale),
    };
}

static oq_fold_vector_op bias_op(const oq_block *block, oq_value index) {
    const oq_originals *originals = &block->originals[index];
    oq_node_factors at = block->let.nodes[index];
    return (oq_fold_vector_op){
        .rows = block->graph.nodes[index].width,
        .columns = block->graph.nodes[index].layers[0].columns,
        .base = originals->bias,
        .original = originals->matrix,
        .original_type = originals->matrix_type,
        .row_scale = factor(block, block->factors, at.row_scale),
        .shift_in = factor(block, block->factors, at.shift_in),
        .shift_out = factor(block, block->factors, at.shift_out),
        .round_to = block->mode.as_stored ? originals->bias_type : OQ_F32,
        .y = block->nodes[index].temp_bias,
        .d_y = block->nodes[index].d_bias,
        .d_log_row_scale = factor(block, block->d_factors, at.row_scale),
        .d_shift_in = factor(block, block->d_factors, at.shift_in),
        .d_shift_out = factor(block, block->d_factors, at.shift_out),
    };
}

static oq_fake_quant_op recorded_matrix_op(const oq_block *block, oq_value index) {
    const oq_node *node = &block->graph.nodes[index];
    const oq_node_buffers *own = &block->nodes[index];
    return (oq_fake_quant_op){
        .rows = node->width,
        .columns = node->layers[0].columns,
        .grid = oq_node_grid(block, node),
        .given =
            {
                .codes = oq_offset(block->record, own->recorded.codes),
                .group_grid = oq_offset(block->record, own->recorded.grids),
                .offset = block->mode.offset ? block->adjustments + own->first_offset : NULL,
                .step_factor = block->mode.adjust ? block->scalings + own->first_scaling : NULL,
                .d_offset = block->mode.offset ? block->d_adjustments + own->first_offset : NULL,
                .d_log_step_factor = block->d_adjustments + own->first_scaling,
            },
        .temp_weight = own->temp_weight,
        .d_temp_weight = oq_weight_gradient(block, own),
    };
}

static oq_fold_vector_op recorded_gain_op(const oq_block *block, oq_value index) {
    const oq_node_buffers *own = &block->nodes[index];
    oq_fold_vector_op op = gain_op(block, index);
    op.base = oq_offset(block->record, own->recorded.gain);
    op.row_scale = block->mode.adjust ? block->scalings + own->first_scaling : NULL;
    op.d_log_row_scale = block->d_adjustments + own->first_scaling;
    return op;
}

static oq_fold_vector_op recorded_bias_op(const oq_block *block, oq_value index) {
    const oq_node_buffers *own = &block->nodes[index];
    oq_fold_vector_op op = bias_op(block, index);
    op.base = oq_offset(block->record, own->recorded.bias);
    op.shift_out = block->mode.adjust ? block->adjustments + own->first_shift : NULL;
    op.d_shift_out = block->d_adjustments + own->first_shift;
    return op;
}

static void run_node(oq_block *block, oq_value index, bool backward) {
    bool recorded = block->mode.recorded;
    oq_device *device = block->device;
    const oq_backend *ops = device->ops;
    const oq_node *node = &block->graph.nodes[index];
    if (node->kind == OQ_NODE_LINEAR) {
        oq_fake_quant_op op = (recorded ? recorded_matrix_op : matrix_op)(block, index);
        (backward ? ops->fake_quant_backward : ops->fake_quant_forward)(device, &op);
    }
    if (backward && !oq_vectors_learn(block))
        return;
    if (node->kind == OQ_NODE_NORM) {
        oq_fold_vector_op op = (recorded ? recorded_gain_op : gain_op)(block, index);
        (backward ? ops->fold_vector_backward : ops->fold_vector_forward)(device, &op);
    }
    if (node->has_bias) {
        oq_fold_vector_op op = (recorded ? recorded_bias_op : bias_op)(block, index);
        (backward ? ops->fold_vector_backward : ops->fold_vector_forward)(device, &op);
    }
}

void oq_block_build_weights(oq_block *block, oq_weight_mode mode) {
    oq_device *device = block->device;
    block->mode = mode;
    if (mode.adjust)
        device->ops->map(device, &(oq_map_op){block->n_scalings, OQ_EXP, block->adjustments, block->scalings});
    if (mode.clip)
        device->ops->map(device, &(oq_map_op){block->n_logits, OQ_SIGMOID, block->parameters, block->keep});
    if (mode.transform) {
        device->ops->gather(device, &(oq_gather_op){block->let.n_factors, block->spread.starts, block->spread.terms,
                                                    block->parameters + block->n_logits, block->factors});
        device->ops->map(device, &(oq_map_op){block->let.n_scale_factors, OQ_EXP, block->factors, block->factors});
    }
    for (oq_value i = 0; i < block->graph.count; i++)
        run_node(block, i, false);
}

void oq_block_build_recorded(oq_block *block, oq_value index) {
    oq_weight_mode others = block->mode;
    block->mode = (oq_weight_mode){.recorded = true};
    run_node(block, index, false);
    block->mode = others;
}

void oq_temp_weights_backward(oq_block *block, oq_value index) {
    run_node(block, index, true);
}

void oq_let_backward(oq_block *block) {
    oq_gather_op op = {block->let.n_parameters, block->collect.starts, block->collect.terms, block->d_factors,
                       block->gradient + block->n_logits};
    block->device->ops->gather(block->device, &op);
}

static void encode_matrix(oq_block *block, oq_value index, void *record) {
    const oq_node_buffers *own = &block->nodes[index];
    oq_fake_quant_op op = (block->mode.recorded ? recorded_matrix_op : matrix_op)(block, index);
    op.codes = oq_offset(record, own->recorded.codes);
    op.group_grid = oq_offset(record, own->recorded.grids);
    if (!block->mode.recorded && block->shape.learns_rounding)
        op.remainder = block->adjustments + own->first_offset;
    block->device->ops->fake_quant_forward(block->device, &op);
}

void oq_block_encode(oq_block *block, void *record) {
    oq_device *device = block->device;
    for (oq_value i = 0; i < block->graph.count; i++) {
        const oq_node *node = &block->graph.nodes[i];
        const oq_node_buffers *own = &block->nodes[i];
        if (node->kind == OQ_NODE_LINEAR)
            encode_matrix(block, i, record);
        if (node->kind == OQ_NODE_NORM)
            device->ops->copy(device, oq_offset(record, own->recorded.gain), own->temp_gain,
                              node->width * sizeof(float));
        if (node->has_bias)
            device->ops->copy(device, oq_offset(record, own->recorded.bias), own->temp_bias,
                              node->width * sizeof(float));
    }
}
