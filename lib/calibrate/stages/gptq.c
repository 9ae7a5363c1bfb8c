#include "lib/calibrate/stages/gptq.h"

#include "kernels/sizes.h"
#include "lib/calibrate/stages/gptq_experts.h"

/* How many of a linear's rows, from the first on, get two-sided feedback. */
static oq_fisher_part two_sided_part(const oq_gptq *gptq, const oq_graph *graph, oq_value linear) {
    return gptq->fisher ? oq_fisher_part_of(graph, linear) : (oq_fisher_part){0};
}

static bool has_several_parts(const oq_node *node, oq_fisher_part two_sided) {
    return node->n_layers > 1 || (two_sided.rows && two_sided.rows < node->width);
}

static void make_room(oq_gptq *gptq, const oq_node *linear, oq_fisher_part two_sided) {
    size_t columns = linear->layers[0].columns;
    oq_solver_widen(&gptq->solver, linear->width, columns, linear->copies, false);
    if (two_sided.rows)
        oq_solver_widen(&gptq->solver, two_sided.rows, columns, 1, true);
    if (has_several_parts(linear, two_sided) && !linear->layers[0].is_expert)
        gptq->stacked_columns = larger(gptq->stacked_columns, columns);
}

oq_status oq_gptq_plan(oq_gptq *gptq, const oq_model *model, oq_device *device, bool search, const oq_fisher *fisher,
                       oq_error *err) {
    gptq->solver.device = device;
    gptq->search = search;
    gptq->fisher = fisher;
    for (size_t index = 0; index < model->architecture.n_blocks; index++) {
        oq_graph graph;
        OQ_TRY(oq_model_block(model, index, &graph, err));
        for (oq_value i = 0; i < graph.count; i++)
            if (graph.nodes[i].kind == OQ_NODE_LINEAR)
                make_room(gptq, &graph.nodes[i], two_sided_part(gptq, &graph, i));
    }
    return OQ_OK;
}

void oq_gptq_lay_out(oq_gptq *gptq, const oq_runner *runner, oq_arenas *arenas) {
    size_t tokens = runner->shape.windows * runner->shape.length, width = runner->checkpoint->model.architecture.width;
    size_t operand_size = oq_float_size(runner->device->compute_type);
    gptq->inputs = oq_take(&arenas->device, tokens * gptq->solver.columns, operand_size);
    gptq->misses = oq_take(&arenas->device, tokens * width, operand_size);
    oq_sinks_lay_out(&gptq->sinks, runner, gptq->solver.columns, &arenas->device);
    gptq->miss_factors = oq_take(&arenas->device, width, sizeof(float));
    gptq->host_gains = oq_take(&arenas->host, 2 * width, sizeof(float));
    gptq->input_drift = oq_take(&arenas->device, width * width, sizeof(float));
    gptq->stacked_hessian = oq_take(&arenas->device, gptq->stacked_columns * gptq->stacked_columns, sizeof(float));
    gptq->solver.memory = oq_take(&arenas->device, gptq->solver.bytes, 1);
    gptq->solver.host = oq_take(&arenas->host, oq_solver_host_bytes(&gptq->solver), 1);
}

/* What is gathered about one linear. A linear that writes to the residual stream lacks whatever that stream then lacks.
 * One that reads it through a norm lacks its weights times what its input lacks.
 *
 * Norms on the way to the stream are taken as linear: they divide each token by its size, and multiply each channel by
 * their gains. */
typedef struct {
    oq_streams *streams;
    oq_block *block;
    oq_device *device;
    const oq_gptq *own;
    oq_value linear, input, unrounded_input; /* the last two differ where activations are quantized */
    size_t rows, columns;
    float *hessian;
    oq_fisher_part two_sided;

    const oq_stream *original;  /* after a writer, or before a reader's norm; NULL if the linear is neither */
    bool writes, skips_product; /* the second for a plain writer without a bias, whose target alone then serves */
    oq_write_path path;
    float unit;
} gathering;

static gathering describe(const oq_gptq *gptq, oq_streams *s, oq_value linear, double target_rms) {
    oq_block *block = s->block;
    const oq_node *node = &block->graph.nodes[linear], *before = &block->graph.nodes[node->inputs[0]];
    if (before->kind == OQ_NODE_QUANTIZE)
        before = &block->graph.nodes[before->inputs[0]];
    gathering g = {
        .streams = s,
        .block = block,
        .device = block->device,
        .own = gptq,
        .linear = linear,
        .input = node->inputs[0],
        .unrounded_input = (oq_value)(before - block->graph.nodes),
        .rows = node->width,
        .columns = node->layers[0].columns,
        .two_sided = two_sided_part(gptq, &block->graph, linear),
        .unit = (float)fmax(target_rms, 1e-6),
    };
    /* Solving one part overwrites the solver's own buffer. */
    g.hessian = has_several_parts(node, g.two_sided)
                    ? gptq->stacked_hessian
                    : oq_solver_lay_out(&gptq->solver, g.rows, g.columns, false).errors;
    g.path = oq_path_to_stream(&block->graph, linear);
    g.writes = g.path.residual && oq_original_stream(s, g.path.residual);
    g.skips_product = g.writes && !node->has_bias && g.path.residual == linear + 1 && !node[1].n_layers;
    if (g.writes)
        g.original = oq_original_stream(s, g.path.residual);
    else if (before->kind == OQ_NODE_NORM || before->kind == OQ_NODE_NARROW)
        g.original = oq_original_stream(s, before->inputs[0]);
    return g;
}

static size_t miss_width(const gathering *g) {
    return g->writes ? g->rows : g->columns;
}

static float *drift_of(const gathering *g) {
    return g->writes ? g->block->matrix_scratch : g->own->input_drift;
}

static bool has_miss_factors(const gathering *g) {
    return g->writes && (g->path.n_norms || g->block->graph.nodes[g->path.residual].n_layers);
}

/* What takes a miss in the stream back to the writer's rows. A channel that the gains all but shut is left alone. */
static oq_status upload_miss_factors(const gathering *g, oq_error *err) {
    const float *last = g->block->nodes[g->path.residual].temp_gain;
    float *all = g->own->host_gains, *own = all + g->rows, factor = 1;
    if (last)
        OQ_TRY(g->device->ops->download(g->device, &factor, last, sizeof factor, err));
    for (size_t row = 0; row < g->rows; row++)
        all[row] = factor;
    for (size_t i = 0; i < g->path.n_norms; i++) {
        OQ_TRY(g->device->ops->download(g->device, own, g->block->nodes[g->path.norms[i]].temp_gain,
                                        g->rows * sizeof *own, err));
        for (size_t row = 0; row < g->rows; row++)
            all[row] *= own[row];
    }
    double typical = 1e-20; /* a mean of squares would follow a few huge gains */
    for (size_t row = 0; row < g->rows; row++)
        typical += fabsf(all[row]) / (double)g->rows;
    for (size_t row = 0; row < g->rows; row++)
        all[row] = (float)(all[row] / (pow(all[row], 2) + 0.05 * typical * typical));
    g->device->ops->upload(g->device, g->own->miss_factors, all, g->rows * sizeof *all);
    return OQ_OK;
}

/* Tokens count as they do in the block's loss. */
static void take_writer(const gathering *g, size_t first, size_t windows, oq_weigh_op *inputs) {
    float *target = g->streams->target;
    const oq_node *nodes = g->block->graph.nodes, *residual = &nodes[g->path.residual];
    oq_value so_far = g->skips_product ? residual->inputs[0] : g->path.residual;
    if (!g->skips_product)
        oq_block_forward_part(g->block, windows, OQ_FAST, g->input + 1, so_far);
    oq_stream_read(g->original, first, windows, target);
    inputs->sizes[0] = target;
    inputs->size_width = g->rows;
    inputs->unit = g->unit;
    oq_weigh_op misses = *inputs;
    misses.width = g->rows;
    misses.x = target;
    misses.minus = g->block->nodes[so_far].value;
    misses.of_operands = false;
    misses.factors = has_miss_factors(g) ? g->own->miss_factors : NULL;
    misses.unit /= oq_or_one(residual->scale);
    misses.y = g->own->misses;
    g->device->ops->weigh(g->device, &misses);
    for (size_t i = 0; i < g->path.n_norms; i++)
        inputs->sizes[1 + i] = g->block->nodes[nodes[g->path.norms[i]].inputs[0]].value;
}

/* Runs the norm again, on the original stream. */
static void take_reader(const gathering *g, size_t first, size_t windows, oq_weigh_op inputs) {
    oq_stream_read(g->original, first, windows,
                   g->block->nodes[g->block->graph.nodes[g->unrounded_input].inputs[0]].value);
    oq_block_forward_part(g->block, windows, OQ_FAST, g->unrounded_input, g->unrounded_input);
    inputs.x = g->block->nodes[g->unrounded_input].value;
    inputs.minus = inputs.y;
    inputs.y = g->own->misses;
    g->device->ops->weigh(g->device, &inputs);
}

static void take_batch(const gathering *g, size_t first, size_t windows) {
    oq_weigh_op inputs = {
        .tokens = windows * g->block->shape.length,
        .width = g->columns,
        .x = g->block->nodes[g->input].value,
        .of_operands = true,
        .y = g->own->inputs,
    };
    oq_cache_run(&g->streams->cache, g->block, &g->streams->quantized, first, windows, g->input);
    oq_cache_keep(&g->streams->cache, g->block, first, windows, g->input);
    if (g->writes)
        take_writer(g, first, windows, &inputs);
    g->device->ops->weigh(g->device, &inputs);
    if (g->original && !g->writes)
        take_reader(g, first, windows, inputs);
}

static void add_products(const gathering *g, size_t tokens, bool to_earlier) {
    oq_product_op hessian = oq_hessian_op(g->own->inputs, tokens, g->columns, to_earlier, OQ_FAST, g->hessian);
    g->device->ops->product(g->device, &hessian);
    oq_product_op op = {.rows = miss_width(g),
                        .columns = g->columns,
                        .inner = tokens,
                        .a = {g->own->misses, miss_width(g), true},
                        .b = {g->own->inputs, g->columns, false},
                        .of_operands = true,
                        .scale = 1,
                        .add = to_earlier,
                        .y = drift_of(g),
                        .y_stride = g->columns,
                        .precision = OQ_FAST};
    if (g->original)
        g->device->ops->product(g->device, &op);
}

static double all_tokens(const gathering *g) {
    return (double)(g->streams->samples->all_training * g->block->shape.length);
}

/* The solver's system is free until it starts, and has room for these rows of the weights. */
static float *room_for_weights(const gathering *g, size_t rows) {
    return oq_solver_lay_out(&g->own->solver, rows, g->columns, false).inputs.system;
}

static oq_sinks describe_sinks(const gathering *g) {
    return (oq_sinks){.buffers = &g->own->sinks,
                      .device = g->device,
                      .rows = miss_width(g),
                      .columns = g->columns,
                      .trust = oq_trust_in_drift(g->columns, all_tokens(g)),
                      .drift = drift_of(g),
                      .weight = g->skips_product ? g->block->nodes[g->linear].temp_weight : NULL,
                      .float_weight = room_for_weights(g, g->rows)};
}

static oq_status gather(const gathering *g, double passes, oq_error *err) {
    size_t end = g->streams->n_training;
    oq_sinks sinks = describe_sinks(g);
    if (has_miss_factors(g))
        OQ_TRY(upload_miss_factors(g, err));
    for (size_t first = 0, count; first < end; first += count) {
        count = oq_runner_batch(g->streams->runner, first, end);
        take_batch(g, first, count);
        add_products(g, count * g->block->shape.length, first);
        if (g->original)
            oq_collect_sinks(&sinks, g->own->inputs, g->own->misses, count, g->block->shape.length);
        OQ_TRY(oq_meter_add(g->streams->meter, passes * (double)count, err));
    }
    oq_add_sinks(&sinks);
    oq_cache_move(&g->streams->cache, &g->block->graph, g->input);
    OQ_TRY(oq_all_reduce(g->streams->team, g->device, OQ_SUM, g->hessian, g->columns * g->columns, err));
    return g->original
               ? oq_all_reduce(g->streams->team, g->device, OQ_SUM, drift_of(g), miss_width(g) * g->columns, err)
               : OQ_OK;
}

static void carry_drift_through_weights(const gathering *g, const oq_gptq_layer *layer) {
    size_t n = g->columns;
    float *weights = room_for_weights(g, layer->rows);
    oq_to_floats(g->device, layer->weight, layer->rows, n, 1, weights);
    g->device->ops->product(g->device, &(oq_product_op){.rows = layer->rows,
                                                        .columns = n,
                                                        .inner = n,
                                                        .a = {weights, n, false},
                                                        .b = {g->own->input_drift, n, false},
                                                        .scale = 1,
                                                        .y = g->block->matrix_scratch,
                                                        .y_stride = n});
}

static oq_status round_rows(const gathering *g, oq_row_slice slice, oq_share rows, oq_error *err) {
    double tokens = all_tokens(g);
    oq_gptq_layer layer = oq_rows_to_round(g->block, g->linear, slice, rows, g->own->search);
    layer.tokens = &tokens;
    layer.hessian = g->hessian;
    layer.drift_of_target = g->skips_product;
    if (g->original)
        layer.drift = (float *)g->block->matrix_scratch + (g->writes ? rows.first * g->columns : 0);
    if (g->original && !g->writes)
        carry_drift_through_weights(g, &layer);
    if (slice.first_row + rows.first < g->two_sided.rows) {
        float *fisher = oq_solver_lay_out(&g->own->solver, layer.rows, layer.columns, true).fisher;
        oq_fisher_matrix(g->own->fisher, g->device, g->two_sided, (oq_share){slice.first_row + rows.first, rows.count},
                         fisher);
        layer.fisher = fisher;
        layer.fisher_scarcity = (double)g->two_sided.span / g->own->fisher->tokens;
    }
    return oq_gptq_solve(&g->own->solver, &layer, err);
}

/* The ranks share the rows, so a row makes up only for those of its own rank. */
static oq_status round_slice(const gathering *g, oq_row_slice slice, oq_error *err) {
    size_t ranks = oq_ranks(g->streams->team), groups = oq_grid_groups(&slice.grid, g->columns);
    oq_share own = oq_share_of(slice.rows, oq_rank(g->streams->team), ranks);
    size_t start = slice.first_row + own.first;
    size_t two_sided = start < g->two_sided.rows ? smaller(g->two_sided.rows - start, own.count) : 0;
    if (two_sided)
        OQ_TRY(round_rows(g, slice, (oq_share){own.first, two_sided}, err));
    if (two_sided < own.count)
        OQ_TRY(round_rows(g, slice, (oq_share){own.first + two_sided, own.count - two_sided}, err));
    for (size_t rank = 0; rank < ranks; rank++) {
        oq_gptq_layer theirs =
            oq_rows_to_round(g->block, g->linear, slice, oq_share_of(slice.rows, rank, ranks), false);
        OQ_TRY(oq_share_rounded(g->streams->team, g->device, rank, &theirs, theirs.rows, theirs.rows * groups, err));
    }
    return OQ_OK;
}

/* A router is not rounded, but all the experts' passes can start from its input. */
static oq_status reach_router(oq_streams *s, oq_value input, oq_error *err) {
    oq_block *block = s->block;
    for (size_t first = 0, count; s->cache.values.store.device && first < s->n_training; first += count) {
        count = oq_runner_batch(s->runner, first, s->n_training);
        oq_cache_run(&s->cache, block, &s->quantized, first, count, input);
        oq_cache_keep(&s->cache, block, first, count, input);
        OQ_TRY(oq_meter_add(s->meter, 0, err));
    }
    oq_cache_move(&s->cache, &block->graph, input);
    return OQ_OK;
}

static oq_status round_slices(const oq_gptq *gptq, oq_streams *s, oq_value linear, double target_rms, double passes,
                              oq_error *err) {
    const oq_node *node = &s->block->graph.nodes[linear];
    gathering g = describe(gptq, s, linear, target_rms);
    if (oq_node_groups(node))
        OQ_TRY(gather(&g, passes, err));
    for (oq_row_slice slice = {0}; oq_next_slice(node, &slice);)
        if (slice.treatment == OQ_QUANTIZED)
            OQ_TRY(round_slice(&g, slice, err));
    return OQ_OK;
}

static oq_status round_linears(const oq_gptq *gptq, oq_streams *s, double target_rms, oq_error *err) {
    const oq_graph *graph = &s->block->graph;
    double linears = 0;
    for (oq_value i = 0; i < graph->count; i++)
        linears += graph->nodes[i].kind == OQ_NODE_LINEAR && graph->nodes[i].layers[0].treatment != OQ_KEPT_FLOAT;
    double passes = OQ_SECOND_ORDER_PASSES / linears;
    for (oq_value i = 0; i < graph->count; i++) {
        if (graph->nodes[i].kind != OQ_NODE_LINEAR)
            continue;
        if (graph->nodes[i].layers[0].is_router)
            OQ_TRY(reach_router(s, graph->nodes[i].inputs[0], err));
        OQ_TRY(graph->nodes[i].layers[0].is_expert
                   ? oq_round_experts(s, &gptq->solver, gptq->search, i, gptq->misses, passes, err)
                   : round_slices(gptq, s, i, target_rms, passes, err));
        oq_block_build_recorded(s->block, i);
    }
    return OQ_OK;
}

oq_status oq_round_with_gptq(const oq_gptq *gptq, oq_tuner *t, oq_error *err) {
    oq_block_build_weights(t->streams->block, OQ_UNROUNDED, t->best.transforms);
    if (gptq->fisher)
        oq_fisher_select(gptq->fisher, t->streams->runner);
    OQ_TRY(round_linears(gptq, t->streams, t->target_rms, err));
    OQ_TRY(oq_judge(t, OQ_RECORDED, OQ_PLAIN, err));
    t->result.second_order = t->best.mode == OQ_RECORDED;
    oq_record_best(t);
    return OQ_OK;
}
