#include "lib/calibrate/stages/fisher.h"

#include <assert.h>

#include "kernels/sizes.h"
#include "lib/calibrate/stages/gptq_solver.h"

/* Keeps the gradients within f16 on their way down. */
#define LOSS_SCALE 16.0F

/* The first linear that a node's first inputs lead back to. */
static oq_value linear_before(const oq_graph *graph, oq_value node) {
    while (node != OQ_BLOCK_INPUT && graph->nodes[node].kind != OQ_NODE_LINEAR)
        node = graph->nodes[node].inputs[0];
    return node;
}

/* With quantized queries and keys, LET scales their rows, and G would no longer be theirs. */
static oq_fisher_part shape_of(const oq_graph *graph, oq_value linear) {
    const oq_node *own = &graph->nodes[linear];
    if (own->kind != OQ_NODE_LINEAR || own->layers[0].is_expert || !oq_node_groups(own))
        return (oq_fisher_part){0};
    if (oq_path_to_stream(graph, linear).residual)
        return (oq_fisher_part){.rows = own->width, .span = own->width};
    const oq_node *attention = oq_graph_find(graph, OQ_NODE_ATTENTION);
    if (!attention || linear_before(graph, attention->inputs[0]) != linear || graph->activations.qkv)
        return (oq_fisher_part){0};
    /* All heads but the values', if it has those. */
    oq_heads shape = attention->heads;
    size_t heads = own->width / shape.head_size;
    heads -= heads >= shape.heads + 2 * shape.kv_heads ? shape.kv_heads : 0;
    return (oq_fisher_part){.rows = heads * shape.head_size, .span = shape.head_size};
}

oq_fisher_part oq_fisher_part_of(const oq_graph *graph, oq_value node) {
    oq_fisher_part part = node < graph->count ? shape_of(graph, node) : (oq_fisher_part){0};
    for (oq_value i = 0; i < node; i++) {
        oq_fisher_part earlier = shape_of(graph, i);
        part.first += earlier.rows * earlier.span;
    }
    return part;
}

oq_status oq_fisher_plan(oq_fisher *fisher, const oq_model *model, const oq_settings *settings, oq_error *err) {
    fisher->windows = oq_fisher_windows(settings);
    fisher->tokens = (double)settings->fisher_tokens;
    for (size_t index = 0; index < model->architecture.n_blocks; index++) {
        oq_graph graph;
        OQ_TRY(oq_model_block(model, index, &graph, err));
        fisher->block_floats = larger(fisher->block_floats, oq_fisher_part_of(&graph, graph.count).first);
        for (oq_value i = 0; i < graph.count; i++)
            fisher->widest = larger(fisher->widest, shape_of(&graph, i).rows ? graph.nodes[i].width : 0);
    }
    return OQ_OK;
}

void oq_fisher_lay_out(oq_fisher *fisher, const oq_streams *s, oq_arenas *arenas) {
    size_t tokens = s->batch * s->samples->windows.length;
    fisher->sums = oq_take(&arenas->device, fisher->block_floats, sizeof(float));
    fisher->sizes = oq_take(&arenas->device, tokens * fisher->widest, sizeof(float));
    fisher->scaled = oq_take(&arenas->device, tokens * fisher->widest, oq_float_size(s->device->compute_type));
    fisher->next = oq_take(&arenas->host, tokens, sizeof *fisher->next);
}

static size_t count_blocks(const oq_runner *runner) {
    return runner->checkpoint->model.architecture.n_blocks;
}

size_t oq_fisher_bytes(const oq_fisher *fisher, const oq_runner *runner) {
    return count_blocks(runner) * oq_aligned(fisher->block_floats * sizeof(float) + 1);
}

size_t oq_fisher_input_bytes(const oq_fisher *fisher, const oq_runner *runner) {
    return (count_blocks(runner) + 1) * fisher->windows * runner->window_bytes;
}

typedef struct {
    const oq_fisher *own;
    oq_streams *streams;
    oq_runner *runner;
    oq_block *block;
    oq_device *device;
    size_t windows, last;
    oq_stream inputs;   /* of each block and of the head, whose place the gradients then take */
    bool has_originals; /* from the start */
} measuring;

/* Spread over all training windows, and so over all positions. */
static size_t chosen_window(const measuring *m, size_t i) {
    return i * m->streams->n_training / m->windows;
}

static oq_status run_forward(const measuring *m, oq_error *err) {
    size_t place = m->runner->index * m->windows;
    if (m->own->keeps_originals && !m->has_originals)
        oq_keep_originals(m->runner, &m->own->originals);
    oq_block_build_weights(m->block, OQ_FLOAT, OQ_PLAIN);
    for (size_t first = 0, count; first < m->windows; first += count) {
        count = oq_runner_batch(m->runner, first, m->windows);
        oq_runner_forward(m->runner, &m->inputs, place + first, count, OQ_FAST);
        oq_stream_write(&m->inputs, place + m->windows + first, count, oq_block_output(m->block));
        OQ_TRY(oq_meter_add(m->streams->meter, (double)count, err));
    }
    return OQ_OK;
}

static oq_status run_head(const measuring *m, const oq_divergence *divergence, oq_error *err) {
    oq_streams *s = m->streams;
    size_t length = s->samples->windows.length;
    oq_divergence_load(divergence);
    for (size_t first = 0, count; first < m->windows; first += count) {
        count = smaller(s->batch, m->windows - first);
        for (size_t i = 0; i < count; i++) {
            const int32_t *ids = s->samples->windows.ids + chosen_window(m, first + i) * length;
            int32_t *next = memcpy(m->own->next + i * length, ids + 1, (length - 1) * sizeof *ids);
            next[length - 1] = -1;
        }
        oq_stream_read(&m->inputs, m->last + first, count, s->target);
        oq_surprise_backward(divergence, s->target, m->own->next, count * length, LOSS_SCALE,
                             oq_block_output_gradient(m->block));
        oq_stream_write(&m->inputs, m->last + first, count, oq_block_output_gradient(m->block));
        OQ_TRY(oq_meter_add(s->meter, 2 * s->meter->work.head * (double)count, err));
    }
    return OQ_OK;
}

/* All tokens count alike, or a few with huge gradients would be the whole estimate. */
static void add_gradients(const measuring *m, oq_value linear, oq_fisher_part part, size_t tokens, bool to_earlier) {
    const oq_backend *ops = m->device->ops;
    const oq_fisher *own = m->own;
    size_t width = m->block->graph.nodes[linear].width;
    const void *gradient = m->block->nodes[linear].gradient;
    ops->convert(m->device, &(oq_convert_op){.count = tokens * width, .x = gradient, .y = own->sizes});
    ops->weigh(m->device, &(oq_weigh_op){.tokens = tokens,
                                         .width = width,
                                         .x = own->sizes,
                                         .sizes = {own->sizes},
                                         .size_width = width,
                                         .unit = 1,
                                         .y = own->scaled});
    for (size_t row = 0; row < part.rows; row += part.span) {
        oq_product_op op = oq_hessian_op(oq_operand_at(m->block, own->scaled, row), tokens, part.span, to_earlier,
                                         OQ_FAST, own->sums + part.first + row * part.span);
        op.a.stride = op.b.stride = width;
        ops->product(m->device, &op);
    }
}

static uint64_t place_of_block(const oq_fisher *fisher, const oq_runner *runner) {
    return oq_fisher_bytes(fisher, runner) / count_blocks(runner) * runner->index;
}

static oq_status run_backward(const measuring *m, oq_error *err) {
    oq_streams *s = m->streams;
    oq_block *block = m->block;
    size_t floats = oq_fisher_part_of(&block->graph, block->graph.count).first;
    oq_block_build_weights(block, OQ_FLOAT, OQ_PLAIN);
    m->device->ops->clear(m->device, m->own->sums, floats * sizeof(float));
    for (size_t first = 0, count; first < m->windows; first += count) {
        count = smaller(s->batch, m->windows - first);
        oq_runner_forward(m->runner, &m->inputs, m->runner->index * m->windows + first, count, OQ_FAST);
        oq_stream_read(&m->inputs, m->last + first, count, oq_block_output_gradient(block));
        for (oq_value i = block->graph.count - 1; i > OQ_BLOCK_INPUT; i--) {
            oq_fisher_part part = oq_fisher_part_of(&block->graph, i);
            if (part.rows)
                add_gradients(m, i, part, count * block->shape.length, first);
            oq_block_pass_gradient(block, count, OQ_FAST, i);
        }
        oq_stream_write(&m->inputs, m->last + first, count, oq_block_input_gradient(block));
        OQ_TRY(oq_meter_add(s->meter, (OQ_FISHER_PASSES - 1) * (double)count, err));
    }
    OQ_TRY(oq_all_reduce(s->team, m->device, OQ_SUM, m->own->sums, floats, err));
    oq_store_put(&m->own->store, place_of_block(m->own, m->runner), m->own->sums, floats * sizeof(float));
    return OQ_OK;
}

/* Block 0 is always read, which readies it for the block loop. */
static oq_status go_back_to(const measuring *m, size_t index, oq_error *err) {
    oq_runner *runner = m->runner;
    if (m->own->keeps_originals && index)
        OQ_TRY(oq_runner_select_kept(runner, &m->own->originals, index, err));
    else if (index != runner->index)
        OQ_TRY(oq_runner_select(runner, index, err));
    return m->own->keeps_originals && index != 1 ? OQ_OK : oq_runner_read_behind(runner, err);
}

static oq_status measure(const measuring *m, const oq_divergence *divergence, oq_error *err) {
    size_t blocks = count_blocks(m->runner);
    for (size_t i = 0; i < m->windows; i++)
        oq_streams_copy(m->streams, &m->streams->original, chosen_window(m, i), &m->inputs, i, 1);
    for (size_t index = 0; index < blocks; index++) {
        if (index)
            OQ_TRY(m->has_originals ? oq_runner_select_kept(m->runner, &m->own->originals, index, err)
                                    : oq_runner_select(m->runner, index, err));
        if (!m->has_originals)
            OQ_TRY(oq_runner_read_ahead(m->runner, err));
        OQ_TRY(run_forward(m, err));
    }
    OQ_TRY(run_head(m, divergence, err));
    for (size_t index = blocks; index--;) {
        OQ_TRY(go_back_to(m, index, err));
        OQ_TRY(run_backward(m, err));
    }
    return OQ_OK;
}

oq_status oq_measure_fisher(oq_fisher *fisher, oq_streams *s, const oq_divergence *divergence, const char *directory,
                            oq_error *err) {
    size_t last = count_blocks(s->runner) * fisher->windows;
    measuring m = {fisher,    s,
                   s->runner, s->block,
                   s->device, fisher->windows,
                   last,      .has_originals = fisher->originals.device != NULL};
    OQ_TRY(oq_store_open(&fisher->store, s->device, fisher->tier, directory, oq_fisher_bytes(fisher, s->runner), err));
    OQ_TRY(oq_stream_open(&m.inputs, s->device, fisher->inputs_tier, directory, last + fisher->windows,
                          s->runner->window_bytes, err));
    oq_status status = OQ_OK;
    if (fisher->keeps_originals && !m.has_originals)
        status =
            oq_store_open(&fisher->originals, s->device, OQ_ON_DEVICE, NULL, oq_all_originals_bytes(s->runner), err);
    if (status == OQ_OK)
        status = measure(&m, divergence, err);
    oq_error later;
    s->device->ops->sync(s->device, &later); /* it may still be using the stores */
    oq_store_close(&fisher->originals);
    oq_store_close(&m.inputs.store);
    return status;
}

void oq_fisher_select(const oq_fisher *fisher, const oq_runner *runner) {
    const oq_graph *graph = &runner->block.graph;
    assert(fisher->store.device);
    oq_store_get(&fisher->store, place_of_block(fisher, runner), fisher->sums,
                 oq_fisher_part_of(graph, graph->count).first * sizeof(float));
}

void oq_fisher_matrix(const oq_fisher *fisher, oq_device *device, oq_fisher_part part, oq_share rows, float *matrix) {
    device->ops->clear(device, matrix, rows.count * rows.count * sizeof(float));
    for (size_t done = 0, count; done < rows.count; done += count) {
        size_t row = rows.first + done, within = row % part.span;
        count = smaller(part.span - within, rows.count - done);
        device->ops->reorder(device, &(oq_reorder_op){.rows = count,
                                                      .columns = count,
                                                      .x = fisher->sums + part.first + row * part.span + within,
                                                      .x_stride = part.span,
                                                      .y = matrix + done * (rows.count + 1),
                                                      .y_stride = rows.count});
    }
}
