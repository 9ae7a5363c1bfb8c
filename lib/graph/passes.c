/* Runs a block's nodes forward in order and backward in reverse. One function serves both directions of a node. */
#include "lib/graph/temp_weights.h"

typedef struct {
    oq_block *block;
    oq_device *device;
    const oq_node *node;
    const oq_node_buffers *own;
    size_t windows, tokens;
    bool backward;
    const void *x;
    void *d_x; /* NULL if nothing before this node learns */
} node_call;

static void run_norm(const node_call *call) {
    bool learns = oq_vectors_learn(call->block);
    oq_norm_op op = {
        .tokens = call->tokens,
        .width = call->node->width,
        .centered = call->node->centered,
        .epsilon = call->node->epsilon,
        .x = call->x,
        .gain = call->own->temp_gain,
        .bias = call->own->temp_bias,
        .y = call->own->value,
        .d_y = call->own->gradient,
        .d_x = call->d_x,
        .add_to_d_x = call->own->add_to_input_gradient,
        .d_gain = learns ? call->own->d_gain : NULL,
        .d_bias = learns ? call->own->d_bias : NULL,
    };
    (call->backward ? call->device->ops->norm_backward : call->device->ops->norm_forward)(call->device, &op);
}

static void run_linear(const node_call *call) {
    oq_linear_op op = {
        .tokens = call->tokens,
        .inputs = call->node->layers[0].columns,
        .outputs = call->node->width,
        .x = call->x,
        .weight = call->own->temp_weight,
        .bias = call->own->temp_bias,
        .y = call->own->value,
        .d_y = call->own->gradient,
        .d_x = call->d_x,
        .add_to_d_x = call->own->add_to_input_gradient,
        .d_weight = oq_weight_gradient(call->block, call->own),
        .d_bias = oq_vectors_learn(call->block) ? call->own->d_bias : NULL,
    };
    (call->backward ? call->device->ops->linear_backward : call->device->ops->linear_forward)(call->device, &op);
}

static void run_rope(const node_call *call) {
    oq_rope_op op = {
        .windows = call->windows,
        .length = call->block->shape.length,
        .shape = call->node->heads,
        .turned = call->node->heads.head_size,
        .table = call->block->rope_table,
        .turn_back = call->backward,
        .x = call->backward ? call->own->gradient : call->x,
        .y = call->backward ? call->d_x : call->own->value,
    };
    call->device->ops->rope(call->device, &op);
}

static void run_attention(const node_call *call) {
    oq_attention_op op = {
        .windows = call->windows,
        .length = call->block->shape.length,
        .shape = call->node->heads,
        .scale = call->node->score_scale,
        .qkv = call->x,
        .y = call->own->value,
        .d_y = call->own->gradient,
        .d_qkv = call->d_x,
    };
    (call->backward ? call->device->ops->attention_backward : call->device->ops->attention_forward)(call->device, &op);
}

static void run_activation(const node_call *call) {
    oq_activation_op op = {
        .tokens = call->tokens,
        .width = call->node->width,
        .function = call->node->function,
        .gated = call->node->gated,
        .x = call->x,
        .y = call->own->value,
        .d_y = call->own->gradient,
        .d_x = call->d_x,
    };
    (call->backward ? call->device->ops->activation_backward : call->device->ops->activation_forward)(call->device,
                                                                                                      &op);
}

static void run_residual(const node_call *call) {
    const oq_node_buffers *branch = &call->block->nodes[call->node->inputs[1]];
    oq_residual_op op = {
        .count = call->tokens * call->node->width,
        .stream = call->x,
        .branch = branch->value,
        .y = call->own->value,
        .d_y = call->own->gradient,
        .d_stream = call->d_x,
        .add_to_d_stream = call->own->add_to_input_gradient,
        .d_branch = branch->gradient,
    };
    (call->backward ? call->device->ops->residual_backward : call->device->ops->residual_forward)(call->device, &op);
}

static bool needs_gradient(const oq_block *block, oq_value index) {
    return block->mode.through_input || block->nodes[index].follows_linear ||
           (oq_vectors_learn(block) && index != OQ_BLOCK_INPUT);
}

static void run_node(oq_block *block, oq_value index, size_t windows, bool backward) {
    static void (*const run[])(const node_call *) = {
        [OQ_NODE_NORM] = run_norm,           [OQ_NODE_LINEAR] = run_linear,         [OQ_NODE_ROPE] = run_rope,
        [OQ_NODE_ATTENTION] = run_attention, [OQ_NODE_ACTIVATION] = run_activation, [OQ_NODE_RESIDUAL] = run_residual,
    };
    const oq_node *node = &block->graph.nodes[index];
    const oq_node_buffers *input = &block->nodes[node->inputs[0]];
    run[node->kind](&(node_call){
        .block = block,
        .device = block->device,
        .node = node,
        .own = &block->nodes[index],
        .windows = windows,
        .tokens = windows * block->shape.length,
        .backward = backward,
        .x = input->value,
        .d_x = needs_gradient(block, node->inputs[0]) ? input->gradient : NULL,
    });
}

void oq_block_forward_part(oq_block *block, size_t windows, oq_value first, oq_value last) {
    for (oq_value i = first; i <= last; i++)
        run_node(block, i, windows, false);
}

void oq_block_forward(oq_block *block, size_t windows) {
    oq_block_forward_part(block, windows, OQ_BLOCK_INPUT + 1, block->graph.count - 1);
}

void oq_block_backward(oq_block *block, size_t windows) {
    oq_device *device = block->device;
    device->ops->clear(device, block->sums, block->sums_bytes);
    if (block->mode.recorded)
        device->ops->clear(device, block->d_adjustments, block->n_continuous * sizeof(float));
    else if (!block->mode.clip)
        device->ops->clear(device, block->gradient, block->n_logits * sizeof(float));
    for (oq_value i = block->graph.count - 1; i > OQ_BLOCK_INPUT; i--) {
        if (!needs_gradient(block, i))
            continue;
        run_node(block, i, windows, true);
        oq_temp_weights_backward(block, i);
    }
    if (!block->mode.recorded)
        oq_let_backward(block);
}
