#include "lib/calibrate/second_order.h"

#include "kernels/sizes.h"

/* What is gathered about one linear. A linear that writes to the residual stream lacks whatever that stream then lacks.
 * One that reads it through a norm lacks its weights times what its input lacks. */
typedef struct {
    oq_workbench *bench;
    oq_block *block;
    oq_device *device;
    const oq_second_order_room *room;
    oq_value linear, input;
    size_t rows, columns;

    const oq_stream *original; /* after a writer, or before a reader's norm; NULL if the linear is neither */
    bool writes;
    float unit;
    size_t waiting; /* tokens in `inputs` and `misses` */
} gathering;

static gathering describe(oq_workbench *bench, oq_value linear, double target_rms) {
    oq_block *block = &bench->runner.block;
    const oq_node *node = &block->graph.nodes[linear], *before = &block->graph.nodes[node->inputs[0]];
    gathering g = {
        .bench = bench,
        .block = block,
        .device = block->device,
        .room = &bench->second_order,
        .linear = linear,
        .input = node->inputs[0],
        .rows = node->width,
        .columns = node->layers[0].columns,
        .unit = (float)fmax(target_rms, 1e-6),
    };
    g.writes = node[1].kind == OQ_NODE_RESIDUAL && node[1].inputs[1] == linear && oq_original_stream(bench, linear + 1);
    if (g.writes)
        g.original = oq_original_stream(bench, linear + 1);
    else if (before->kind == OQ_NODE_NORM)
        g.original = oq_original_stream(bench, before->inputs[0]);
    return g;
}

static oq_operand *operand_at(const gathering *g, oq_operand *array, size_t index) {
    return oq_offset(array, index * oq_float_size(g->device->compute_type));
}

static size_t miss_width(const gathering *g) {
    return g->writes ? g->rows : g->columns;
}

/* Tokens count as they do in the block's loss. */
static void take_writer(const gathering *g, size_t first, size_t windows, oq_weigh_op *inputs) {
    float *target = g->bench->trainer.target;
    oq_block_forward_part(g->block, windows, g->input + 1, g->linear + 1);
    oq_stream_read(g->original, first, windows, target);
    inputs->size = target;
    inputs->size_width = g->rows;
    inputs->unit = g->unit;
    oq_weigh_op misses = *inputs;
    misses.width = g->rows;
    misses.x = target;
    misses.minus = g->block->nodes[g->linear + 1].value;
    misses.of_operands = false;
    misses.y = operand_at(g, g->room->misses, g->waiting * g->rows);
    g->device->ops->weigh(g->device, &misses);
}

/* Runs the norm again, on the original stream. */
static void take_reader(const gathering *g, size_t first, size_t windows, oq_weigh_op inputs) {
    oq_stream_read(g->original, first, windows, g->block->nodes[g->block->graph.nodes[g->input].inputs[0]].value);
    oq_block_forward_part(g->block, windows, g->input, g->input);
    inputs.minus = inputs.y;
    inputs.y = operand_at(g, g->room->misses, g->waiting * g->columns);
    g->device->ops->weigh(g->device, &inputs);
}

static void take_batch(gathering *g, size_t first, size_t windows) {
    oq_weigh_op inputs = {
        .tokens = windows * g->block->shape.length,
        .width = g->columns,
        .x = g->block->nodes[g->input].value,
        .of_operands = true,
        .y = operand_at(g, g->room->inputs, g->waiting * g->columns),
    };
    oq_stream_read(&g->bench->quantized, first, windows, oq_block_input(g->block));
    oq_block_forward_part(g->block, windows, OQ_BLOCK_INPUT + 1, g->input);
    if (g->writes)
        take_writer(g, first, windows, &inputs);
    g->device->ops->weigh(g->device, &inputs);
    g->device->ops->column_statistics(
        g->device, &(oq_column_statistics_op){inputs.tokens, g->columns, inputs.y, g->room->statistics});
    if (g->original && !g->writes)
        take_reader(g, first, windows, inputs);
    g->waiting += inputs.tokens;
}

/* Strips of rows that end at the diagonal save nearly half of X^T X. */
static void add_products(gathering *g, bool to_earlier) {
    size_t n = g->columns, strip = larger(192, n / 12 / 64 * 64);
    oq_product_op op = {.inner = g->waiting,
                        .b = {g->room->inputs, n, false},
                        .of_operands = true,
                        .scale = 1,
                        .add = to_earlier,
                        .y_stride = n};
    for (size_t first = 0; first < n; first += strip) {
        op.rows = smaller(strip, n - first);
        op.columns = first + op.rows;
        op.a = (oq_matrix){operand_at(g, g->room->inputs, first), n, true};
        op.y = g->room->solver.gram + first * n;
        g->device->ops->product(g->device, &op);
    }
    op.rows = miss_width(g);
    op.columns = n;
    op.a = (oq_matrix){g->room->misses, op.rows, true};
    op.y = g->writes ? g->block->matrix_scratch : g->room->input_drift;
    if (g->original)
        g->device->ops->product(g->device, &op);
    g->waiting = 0;
}

static oq_status gather(gathering *g, double passes, oq_error *err) {
    size_t end = g->bench->samples->n_training, batch_tokens = g->block->shape.windows * g->block->shape.length;
    bool added = false;
    g->device->ops->clear(g->device, g->room->statistics, 3 * g->columns * sizeof(float));
    for (size_t first = 0, count; first < end; first += count) {
        count = oq_runner_batch(&g->bench->runner, first, end);
        take_batch(g, first, count);
        if (first + count == end || g->waiting + batch_tokens > g->room->tokens) {
            add_products(g, added);
            added = true;
        }
        OQ_TRY(oq_workbench_advance(g->bench, passes * (double)count, err));
    }
    return OQ_OK;
}

/* The solver's system is free until it starts, and holds the weights in float meanwhile. */
static void carry_drift_through_weights(const gathering *g) {
    size_t n = g->columns;
    float *weights = g->room->solver.system;
    g->device->ops->reorder(g->device, &(oq_reorder_op){.rows = g->rows,
                                                        .columns = n,
                                                        .x = g->block->nodes[g->linear].temp_weight,
                                                        .x_stride = n,
                                                        .of_operands = true,
                                                        .y = weights,
                                                        .y_stride = n});
    g->device->ops->product(g->device, &(oq_product_op){.rows = g->rows,
                                                        .columns = n,
                                                        .inner = n,
                                                        .a = {weights, n, false},
                                                        .b = {g->room->input_drift, n, false},
                                                        .scale = 1,
                                                        .y = g->block->matrix_scratch,
                                                        .y_stride = n});
}

static oq_status round_linear(const gathering *g, oq_error *err) {
    oq_block *block = g->block;
    const oq_node_buffers *own = &block->nodes[g->linear];
    if (g->original && !g->writes)
        carry_drift_through_weights(g);
    oq_feedback_layer layer = {
        .rows = g->rows,
        .columns = g->columns,
        .tokens = g->bench->samples->n_training * block->shape.length,
        .grid = oq_node_grid(block, &block->graph.nodes[g->linear]),
        .search = g->bench->settings->lwc,
        .weight = own->temp_weight,
        .drift = g->original ? block->matrix_scratch : NULL,
        .energies = g->room->statistics + g->columns,
        .codes = oq_offset(block->record, own->recorded.codes),
        .group_grid = oq_offset(block->record, own->recorded.grids),

    };
    OQ_TRY(oq_round_with_feedback(&g->room->solver, &layer, err));
    oq_block_build_recorded(block, g->linear);
    return OQ_OK;
}

oq_status oq_round_second_order(oq_workbench *bench, double target_rms, oq_error *err) {
    const oq_graph *graph = &bench->runner.block.graph;
    double linears = 0;
    for (oq_value i = 0; i < graph->count; i++)
        linears += graph->nodes[i].kind == OQ_NODE_LINEAR;
    for (oq_value i = 0; i < graph->count; i++) {
        if (graph->nodes[i].kind != OQ_NODE_LINEAR)
            continue;
        gathering g = describe(bench, i, target_rms);
        OQ_TRY(gather(&g, OQ_SECOND_ORDER_PASSES / linears, err));
        OQ_TRY(round_linear(&g, err));
    }
    return OQ_OK;
}
