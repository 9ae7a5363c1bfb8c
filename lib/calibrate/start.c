#include "lib/calibrate/start.h"

#include "kernels/sizes.h"

/* A site has one set of statistics for all experts, or one for each. */
static size_t set_offset(const oq_workbench *bench, size_t site, size_t copy, bool of_weights) {
    const oq_graph *graph = &bench->runner.block.graph;
    size_t columns = graph->nodes[graph->sites[site].readers[0]].layers[0].columns;
    return oq_statistics_offset(bench, site, of_weights) +
           copy % oq_let_copies(graph, &graph->sites[site]) * 3 * columns;
}

/* Of a reader's weights, or of its inputs from this many windows. */
static void add_statistics(oq_workbench *bench, size_t site, oq_value reader, bool of_weights, size_t windows) {
    const oq_block *block = &bench->runner.block;
    const oq_node *node = &block->graph.nodes[reader];
    const oq_operand *all = of_weights ? block->nodes[reader].temp_weight : block->nodes[node->inputs[0]].value;
    size_t columns = node->layers[0].columns;
    for (size_t copy = 0; copy < node->copies; copy++) {
        oq_token_rows rows =
            of_weights ? (oq_token_rows){copy * node->width, node->width} : oq_rows_of_copy(block, node, copy, windows);
        oq_column_statistics_op op = {rows.count, columns, oq_operand_at(block, all, rows.first * columns),
                                      bench->statistics + set_offset(bench, site, copy, of_weights)};
        if (rows.count)
            block->device->ops->column_statistics(block->device, &op);
    }
}

size_t oq_statistics_bytes(const oq_workbench *bench) {
    return oq_statistics_offset(bench, bench->runner.block.graph.n_sites, false) * sizeof(float);
}

void oq_statistics_begin(oq_workbench *bench) {
    const oq_block *block = &bench->runner.block;
    block->device->ops->clear(block->device, bench->statistics, oq_statistics_bytes(bench));
    for (size_t i = 0; i < block->graph.n_sites; i++) {
        const oq_site *site = &block->graph.sites[i];
        for (const oq_value *reader = site->readers; reader < site->readers + site->n_readers; reader++)
            if (block->graph.nodes[*reader].layers[0].treatment == OQ_QUANTIZED)
                add_statistics(bench, i, *reader, true, 0);
    }
}

void oq_statistics_add(oq_workbench *bench, size_t windows) {
    const oq_graph *graph = &bench->runner.block.graph;
    for (size_t i = 0; i < graph->n_sites; i++)
        if (graph->sites[i].n_readers)
            add_statistics(bench, i, graph->sites[i].readers[0], false, windows);
}

static oq_status combine_ranks(oq_workbench *bench, size_t site, oq_error *err) {
    const oq_graph *graph = &bench->runner.block.graph;
    size_t columns = graph->nodes[graph->sites[site].readers[0]].layers[0].columns;
    for (size_t copy = 0; copy < oq_let_copies(graph, &graph->sites[site]); copy++) {
        float *sums = bench->statistics + set_offset(bench, site, copy, false);
        OQ_TRY(oq_team_combine(bench->team, bench->runner.device, OQ_SUM, sums, 2 * columns, err));
        OQ_TRY(oq_team_combine(bench->team, bench->runner.device, OQ_LARGEST, sums + 2 * columns, columns, err));
    }
    return OQ_OK;
}

oq_status oq_statistics_end(oq_workbench *bench, oq_error *err) {
    const oq_block *block = &bench->runner.block;
    for (size_t i = 0; i < block->graph.n_sites; i++)
        if (block->graph.sites[i].n_readers)
            OQ_TRY(combine_ranks(bench, i, err));
    return block->device->ops->download(block->device, bench->host_statistics, bench->statistics,
                                        oq_statistics_bytes(bench), err);
}

/* The fewer the levels, the more clipping pays. */
static float first_logit(int bits) {
    static const float logits[] = {[2] = 1.5F, 2.2F, 3, 3.7F, 4.4F, 5.1F, 5.8F};
    return logits[bits];
}

/* The first row of a band's logits comes from the host, and the device repeats it. */
static void start_logits(oq_workbench *bench, float *logits, oq_band band, size_t columns) {
    oq_device *device = bench->runner.device;
    size_t count = 2 * oq_grid_groups(&band.grid, columns);
    for (size_t k = 0; k < count; k++)
        bench->host_parameters[k] = first_logit(band.grid.bits);
    device->ops->upload(device, logits, bench->host_parameters, count * sizeof(float));
    device->ops->reorder(
        device,
        &(oq_reorder_op){.rows = band.rows - 1, .columns = count, .x = logits, .y = logits + count, .y_stride = count});
}

void oq_start_plain(oq_workbench *bench) {
    const oq_block *block = &bench->runner.block;
    memset(bench->host_parameters + block->n_logits, 0, block->let.n_parameters * sizeof(float));
    block->device->ops->clear(block->device, block->parameters + block->n_logits,
                              block->let.n_parameters * sizeof(float));
    for (oq_value i = 0; i < block->graph.count; i++) {
        const oq_node *node = &block->graph.nodes[i];
        for (oq_band band = {0}; node->kind == OQ_NODE_LINEAR && oq_next_band(node, &band);)
            if (band.grid.bits)
                start_logits(bench, block->parameters + block->nodes[i].first_logit + 2 * band.first_group, band,
                             node->layers[0].columns);
    }
}

/* One site's view of the host's parameters and statistics, or one expert's of its share. */
typedef struct {
    const oq_graph *graph;
    const oq_site *site;
    size_t count, columns;
    float *log_scales, *shifts; /* shifts may be NULL */
    const float *inputs, *weights;
    float *input_sizes, *weight_sizes; /* scratch, one for each parameter */
    float tokens;
} site_view;

static site_view view_site(oq_workbench *bench, size_t index, size_t copy) {
    const oq_block *block = &bench->runner.block;
    const oq_site *site = &block->graph.sites[index];
    oq_site_parameters own = block->let.sites[index];
    size_t count = own.count / oq_let_copies(&block->graph, site);
    float *let = bench->host_parameters + block->n_logits;
    return (site_view){
        .graph = &block->graph,
        .site = site,
        .count = count,
        .columns = block->graph.nodes[site->readers[0]].layers[0].columns,
        .log_scales = let + own.first_scale + copy * count,
        .shifts = own.first_shift == OQ_NONE ? NULL : let + own.first_shift,
        .inputs = bench->host_statistics + set_offset(bench, index, copy, false),
        .weights = bench->host_statistics + set_offset(bench, index, copy, true),
        .input_sizes = bench->host_vectors,
        .weight_sizes = bench->host_vectors + count,
        .tokens = (float)(bench->samples->all_training * block->shape.length),
    };
}

/* A shift takes each channel's mean through the float bias, where rounding cannot touch it. */
static void start_shifts(const site_view *v) {
    float share = (float)v->count / ((float)v->columns * v->tokens);
    for (size_t column = 0; v->shifts && column < v->columns; column++)
        v->shifts[oq_let_column_parameter(v->graph, v->site, column)] += v->inputs[column] * share;
}

/* Gives their logarithms. */
static void measure_peaks(const site_view *v) {
    for (size_t i = 0; i < v->count; i++)
        v->input_sizes[i] = v->weight_sizes[i] = 1e-5F;
    for (size_t column = 0; column < v->columns; column++) {
        size_t i = oq_let_column_parameter(v->graph, v->site, column);
        v->input_sizes[i] = fmaxf(v->input_sizes[i], v->inputs[2 * v->columns + column]);
        v->weight_sizes[i] = fmaxf(v->weight_sizes[i], v->weights[2 * v->columns + column]);
    }
    for (size_t i = 0; i < v->count; i++) {
        v->input_sizes[i] = logf(v->input_sizes[i]);
        v->weight_sizes[i] = logf(v->weight_sizes[i]);
    }
}

/* Replaces each energy by the logarithm of its size relative to the others. */
static void to_relative_sizes(float *energies, size_t count) {
    double mean = 0, mean_log = 0;
    for (size_t i = 0; i < count; i++)
        mean += energies[i] / (double)count;
    for (size_t i = 0; i < count; i++) {
        energies[i] = (float)(0.5 * log(energies[i] + 1e-4 * mean + 1e-30)); /* a dead channel stays within reach */
        mean_log += energies[i] / (double)count;
    }
    for (size_t i = 0; i < count; i++)
        energies[i] -= (float)mean_log;
}

/* Rounding noise reaches the output in proportion to a channel's input over its scale, and a group's step grows with
 * its scaled weights. Their product is least near scale = (rms(x) / rms(w))^(1/2). */
static void measure_sizes(const site_view *v) {
    memset(v->input_sizes, 0, v->count * sizeof(float));
    memset(v->weight_sizes, 0, v->count * sizeof(float));
    for (size_t column = 0; column < v->columns; column++) {
        size_t i = oq_let_column_parameter(v->graph, v->site, column);
        float shift = v->shifts ? v->shifts[i] : 0, sum = v->inputs[column];
        v->input_sizes[i] += fmaxf(v->inputs[v->columns + column] + shift * (shift * v->tokens - 2 * sum), 0);
        v->weight_sizes[i] += v->weights[v->columns + column];
    }
    to_relative_sizes(v->input_sizes, v->count);
    to_relative_sizes(v->weight_sizes, v->count);
}

/* scale = size(x)^of_inputs / size(w)^of_weights, where a size is a channel's peak or its root mean square. */
typedef struct {
    float of_inputs, of_weights;
    bool peaks;
} powers;

static void start_site(oq_workbench *bench, size_t index, powers start) {
    const oq_block *block = &bench->runner.block;
    size_t copies = oq_let_copies(&block->graph, &block->graph.sites[index]);
    for (size_t copy = 0; copy < copies; copy++) {
        site_view v = view_site(bench, index, copy);
        if (copies > 1 && block->starved[copy])
            continue;
        (start.peaks ? measure_peaks : measure_sizes)(&v);
        for (size_t i = 0; i < v.count; i++)
            v.log_scales[i] = start.of_inputs * v.input_sizes[i] - start.of_weights * v.weight_sizes[i];
    }
}

static void upload_let(oq_workbench *bench) {
    const oq_block *block = &bench->runner.block;
    block->device->ops->upload(block->device, block->parameters + block->n_logits,
                               bench->host_parameters + block->n_logits, block->let.n_parameters * sizeof(float));
}

static oq_status first_batch_loss(oq_workbench *bench, double *loss, oq_error *err) {
    upload_let(bench);
    oq_block_build_weights(&bench->runner.block,
                           (oq_weight_mode){.quantize = true, .clip = bench->settings->lwc, .transform = true});
    return oq_workbench_loss(bench, 0, smaller(bench->settings->batch, bench->samples->n_training), loss, err);
}

/* Outliers and the layers downstream move the best powers, so a few are tried on one batch. */
static oq_status search_site(oq_workbench *bench, size_t site, double *best_loss, oq_error *err) {
    static const powers for_weights[] = {
        {0.15F, 0.15F, false}, {0.3F, 0.3F, false}, {0.45F, 0.45F, false}, {0.6F, 0.6F, false}};
    static const powers for_activations[] = {{0.35F, 0.35F, false}, {0.5F, 0.5F, false}, {0.65F, 0.35F, false},
                                             {0.8F, 0.2F, false},   {0.5F, 0.5F, true},  {0.7F, 0.3F, true}};
    bool activations = bench->settings->scheme.activations.bits;
    powers best = {0};
    for (size_t i = 0; i < (activations ? OQ_COUNT(for_activations) : OQ_COUNT(for_weights)); i++) {
        powers tried = activations ? for_activations[i] : for_weights[i];
        double loss;
        start_site(bench, site, tried);
        OQ_TRY(first_batch_loss(bench, &loss, err));
        if (loss < *best_loss) {
            *best_loss = loss;
            best = tried;
        }
    }
    start_site(bench, site, best);
    return OQ_OK;
}

/* Error feedback already shields the large inputs, which the search cannot know. So they count for less. */
static const powers for_feedback = {0.12F, 0.3F, false};

oq_status oq_start_transformed(oq_workbench *bench, oq_error *err) {
    const oq_settings *settings = bench->settings;
    const oq_graph *graph = &bench->runner.block.graph;
    powers smoothquant = {(float)settings->options.alpha, 1 - (float)settings->options.alpha, true};
    bool search = settings->options.alpha == OQ_AUTO && (!settings->second_order || graph->activations.bits);
    oq_start_plain(bench);
    for (size_t i = 0; i < graph->n_sites; i++) {
        if (!graph->sites[i].n_readers)
            continue;
        site_view v = view_site(bench, i, 0);
        start_shifts(&v);
        if (!search)
            start_site(bench, i, settings->options.alpha == OQ_AUTO ? for_feedback : smoothquant);
    }
    double loss = 0;
    if (search)
        OQ_TRY(first_batch_loss(bench, &loss, err));
    for (size_t i = 0; search && i < graph->n_sites; i++)
        if (graph->sites[i].n_readers)
            OQ_TRY(search_site(bench, i, &loss, err));
    upload_let(bench);
    return OQ_OK;
}
