#include "lib/calibrate/second_order.h"

#include "lib/calibrate/bands.h"

/* What is gathered about one linear. A linear that writes to the residual stream lacks whatever that stream then lacks.
 * One that reads it through a norm lacks its weights times what its input lacks. */
typedef struct {
    oq_workbench *bench;
    oq_block *block;
    oq_device *device;
    const oq_second_order_room *room;
    oq_value linear, input, unrounded_input; /* the last two differ where activations are quantized */
    oq_band band;
    size_t rows, columns;

    const oq_stream *original; /* after a writer, or before a reader's norm; NULL if the linear is neither */
    bool writes;
    float unit;
    size_t waiting; /* tokens in `inputs` and `misses` */
} gathering;

static gathering describe(oq_workbench *bench, oq_value linear, oq_band band, double target_rms) {
    oq_block *block = &bench->runner.block;
    const oq_node *node = &block->graph.nodes[linear], *before = &block->graph.nodes[node->inputs[0]];
    if (before->kind == OQ_NODE_QUANTIZE)
        before = &block->graph.nodes[before->inputs[0]];
    gathering g = {
        .bench = bench,
        .block = block,
        .device = block->device,
        .room = &bench->second_order,
        .linear = linear,
        .input = node->inputs[0],
        .unrounded_input = (oq_value)(before - block->graph.nodes),
        .band = band,
        .rows = band.rows,
        .columns = node->layers[0].columns,
        .unit = (float)fmax(target_rms, 1e-6),
    };
    g.writes = node[1].kind == OQ_NODE_RESIDUAL && node[1].inputs[1] == linear && oq_original_stream(bench, linear + 1);
    if (g.writes)
        g.original = oq_original_stream(bench, linear + 1);
    else if (before->kind == OQ_NODE_NORM || before->kind == OQ_NODE_NARROW)
        g.original = oq_original_stream(bench, before->inputs[0]);
    return g;
}

static size_t miss_width(const gathering *g) {
    return g->writes ? g->rows : g->columns;
}

static float *drift_of(const gathering *g) {
    return g->writes ? g->block->matrix_scratch : g->room->input_drift;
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
    misses.y = oq_operand_at(g->block, g->room->misses, g->waiting * g->rows);
    g->device->ops->weigh(g->device, &misses);
}

/* Runs the norm again, on the original stream. */
static void take_reader(const gathering *g, size_t first, size_t windows, oq_weigh_op inputs) {
    oq_stream_read(g->original, first, windows,
                   g->block->nodes[g->block->graph.nodes[g->unrounded_input].inputs[0]].value);
    oq_block_forward_part(g->block, windows, g->unrounded_input, g->unrounded_input);
    inputs.x = g->block->nodes[g->unrounded_input].value;
    inputs.minus = inputs.y;
    inputs.y = oq_operand_at(g->block, g->room->misses, g->waiting * g->columns);
    g->device->ops->weigh(g->device, &inputs);
}

static void take_batch(gathering *g, size_t first, size_t windows) {
    oq_weigh_op inputs = {
        .tokens = windows * g->block->shape.length,
        .width = g->columns,
        .x = g->block->nodes[g->input].value,
        .of_operands = true,
        .y = oq_operand_at(g->block, g->room->inputs, g->waiting * g->columns),
    };
    oq_stream_read(&g->bench->quantized, first, windows, oq_block_input(g->block));
    oq_block_forward_part(g->block, windows, OQ_BLOCK_INPUT + 1, g->input);
    if (g->writes)
        take_writer(g, first, windows, &inputs);
    g->device->ops->weigh(g->device, &inputs);
    if (g->original && !g->writes)
        take_reader(g, first, windows, inputs);
    g->waiting += inputs.tokens;
}

static void add_products(gathering *g, bool to_earlier) {
    oq_add_gram(g->block, g->room->inputs, g->waiting, g->columns, to_earlier, g->room->solver.gram);
    oq_product_op op = {.rows = miss_width(g),
                        .columns = g->columns,
                        .inner = g->waiting,
                        .a = {g->room->misses, miss_width(g), true},
                        .b = {g->room->inputs, g->columns, false},
                        .of_operands = true,
                        .scale = 1,
                        .add = to_earlier,
                        .y = drift_of(g),
                        .y_stride = g->columns};
    if (g->original)
        g->device->ops->product(g->device, &op);
    g->waiting = 0;
}

static oq_status gather(gathering *g, double passes, oq_error *err) {
    size_t end = g->bench->samples->n_training, batch_tokens = g->block->shape.windows * g->block->shape.length;
    bool added = false;

    for (size_t first = 0, count; first < end; first += count) {
        count = oq_runner_batch(&g->bench->runner, first, end);
        take_batch(g, first, count);
        if (first + count == end || g->waiting + batch_tokens > g->room->tokens) {
            add_products(g, added);
            added = true;
        }
        OQ_TRY(oq_workbench_advance(g->bench, passes * (double)count, err));
    }
    return g->original
               ? oq_team_combine(g->bench->team, g->device, OQ_SUM, drift_of(g), miss_width(g) * g->columns, err)
               : OQ_OK;
}

/* The solver's system is free until it starts, and holds the weights in float meanwhile. */
static void carry_drift_through_weights(const gathering *g) {
    size_t n = g->columns;
    oq_share own = oq_own_rows(g->bench, g->band);
    float *weights = g->room->solver.system;
    if (!own.count)
        return;
    g->device->ops->reorder(g->device,
                            &(oq_reorder_op){.rows = own.count,
                                             .columns = n,
                                             .x = oq_operand_at(g->block, g->block->nodes[g->linear].temp_weight,
                                                                (g->band.first_row + own.first) * n),
                                             .x_stride = n,
                                             .of_operands = true,
                                             .y = weights,
                                             .y_stride = n});
    g->device->ops->product(g->device, &(oq_product_op){.rows = own.count,
                                                        .columns = n,
                                                        .inner = n,
                                                        .a = {weights, n, false},
                                                        .b = {g->room->input_drift, n, false},
                                                        .scale = 1,
                                                        .y = (float *)g->block->matrix_scratch + own.first * n,
                                                        .y_stride = n});
}

static oq_status round_bands(oq_workbench *bench, oq_value linear, double target_rms, double passes, oq_error *err) {
    const oq_block *block = &bench->runner.block;
    for (oq_band band = {0}; oq_next_band(&block->graph.nodes[linear], &band);) {
        if (band.treatment != OQ_QUANTIZED)
            continue;
        gathering g = describe(bench, linear, band, target_rms);
        OQ_TRY(gather(&g, passes, err));
        if (g.original && !g.writes)
            carry_drift_through_weights(&g);
        OQ_TRY(oq_round_band(bench, linear, band, bench->samples->all_training * block->shape.length,
                             g.original ? block->matrix_scratch : NULL, err));
    }
    return OQ_OK;
}

oq_status oq_round_second_order(oq_workbench *bench, double target_rms, oq_error *err) {
    const oq_graph *graph = &bench->runner.block.graph;
    double linears = 0;
    for (oq_value i = 0; i < graph->count; i++)
        linears += graph->nodes[i].kind == OQ_NODE_LINEAR && graph->nodes[i].layers[0].treatment != OQ_ROUTER;
    double passes = OQ_SECOND_ORDER_PASSES / linears;
    for (oq_value i = 0; i < graph->count; i++) {
        if (graph->nodes[i].kind != OQ_NODE_LINEAR)
            continue;
        OQ_TRY(graph->nodes[i].layers[0].is_expert ? oq_round_experts(bench, i, passes, err)
                                                   : round_bands(bench, i, target_rms, passes, err));
        oq_block_build_recorded(&bench->runner.block, i);
    }
    return OQ_OK;
}
