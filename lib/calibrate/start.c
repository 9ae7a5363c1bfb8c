#include "lib/calibrate/start.h"

static bool has_reader(const oq_site *site) {
    return site->kind != OQ_SITE_QUERY_KEY;
}

static void add_statistics(oq_workbench *bench, size_t site, bool of_weights, size_t rows, const oq_operand *x) {
    const oq_block *block = &bench->runner.block;
    oq_column_statistics_op op = {rows, block->graph.nodes[block->graph.sites[site].reader].layers[0].columns, x,
                                  bench->statistics + oq_statistics_offset(bench, site, of_weights)};
    block->device->ops->column_statistics(block->device, &op);
}

static size_t statistics_bytes(const oq_workbench *bench) {
    return oq_statistics_offset(bench, bench->runner.block.graph.n_sites, false) * sizeof(float);
}

void oq_statistics_begin(oq_workbench *bench) {
    const oq_block *block = &bench->runner.block;
    block->device->ops->clear(block->device, bench->statistics, statistics_bytes(bench));
    for (size_t i = 0; i < block->graph.n_sites; i++) {
        oq_value reader = block->graph.sites[i].reader;
        if (has_reader(&block->graph.sites[i]))
            add_statistics(bench, i, true, block->graph.nodes[reader].width, block->nodes[reader].temp_weight);
    }
}

void oq_statistics_add(oq_workbench *bench, size_t windows) {
    const oq_block *block = &bench->runner.block;
    for (size_t i = 0; i < block->graph.n_sites; i++) {
        oq_value input = block->graph.nodes[block->graph.sites[i].reader].inputs[0];
        if (has_reader(&block->graph.sites[i]))
            add_statistics(bench, i, false, windows * block->shape.length, block->nodes[input].value);
    }
}

/* The fewer the levels, the more clipping pays. */
static float first_logit(int bits) {
    static const float logits[] = {[2] = 1.5F, 2.2F, 3, 3.7F, 4.4F, 5.1F, 5.8F};
    return logits[bits];
}

void oq_start_plain(oq_workbench *bench) {
    const oq_block *block = &bench->runner.block;
    float logit = first_logit(block->shape.grid.bits);
    for (size_t i = 0; i < block->n_parameters; i++)
        bench->host_parameters[i] = i < block->n_logits ? logit : 0;
    block->device->ops->upload(block->device, block->parameters, bench->host_parameters,
                               block->n_parameters * sizeof(float));
}

/* One site's view of the host's parameters and statistics. */
typedef struct {
    const oq_graph *graph;
    const oq_site *site;
    size_t count, columns;
    float *log_scales, *shifts; /* shifts may be NULL */
    const float *inputs, *weights;
    float *input_sizes, *weight_sizes; /* scratch, one for each parameter */
    float tokens;
} site_view;

static site_view view_site(oq_workbench *bench, size_t index) {
    const oq_block *block = &bench->runner.block;
    oq_site_parameters own = block->let.sites[index];
    float *let = bench->host_parameters + block->n_logits;
    return (site_view){
        .graph = &block->graph,
        .site = &block->graph.sites[index],
        .count = own.count,
        .columns = block->graph.nodes[block->graph.sites[index].reader].layers[0].columns,
        .log_scales = let + own.first_scale,
        .shifts = own.first_shift == OQ_NONE ? NULL : let + own.first_shift,
        .inputs = bench->host_statistics + oq_statistics_offset(bench, index, false),
        .weights = bench->host_statistics + oq_statistics_offset(bench, index, true),
        .input_sizes = bench->host_vectors,
        .weight_sizes = bench->host_vectors + own.count,
        .tokens = (float)(bench->samples->n_training * block->shape.length),
    };
}

/* A shift takes each channel's mean through the float bias, where rounding cannot touch it. */
static void start_shifts(const site_view *v) {
    float share = (float)v->count / ((float)v->columns * v->tokens);
    for (size_t column = 0; v->shifts && column < v->columns; column++)
        v->shifts[oq_let_column_parameter(v->graph, v->site, column)] += v->inputs[column] * share;
}

/* The paper's start, which is SmoothQuant's: scale = peak(x)^alpha / peak(w)^(1 - alpha). */
static void start_from_peaks(const site_view *v, float alpha) {
    for (size_t i = 0; i < v->count; i++)
        v->input_sizes[i] = v->weight_sizes[i] = 1e-5F;
    for (size_t column = 0; column < v->columns; column++) {
        size_t i = oq_let_column_parameter(v->graph, v->site, column);
        v->input_sizes[i] = fmaxf(v->input_sizes[i], v->inputs[2 * v->columns + column]);
        v->weight_sizes[i] = fmaxf(v->weight_sizes[i], v->weights[2 * v->columns + column]);
    }
    for (size_t i = 0; i < v->count; i++)
        v->log_scales[i] = alpha * logf(v->input_sizes[i]) - (1 - alpha) * logf(v->weight_sizes[i]);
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

static void set_powers(const site_view *v, float of_inputs, float of_weights) {
    for (size_t i = 0; i < v->count; i++)
        v->log_scales[i] = of_inputs * v->input_sizes[i] - of_weights * v->weight_sizes[i];
}

/* Error feedback already shields the large inputs, which the search cannot know. So they count for less. */
static void start_for_feedback(const site_view *v) {
    measure_sizes(v);
    set_powers(v, 0.12F, 0.3F);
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
    return oq_workbench_loss(bench, 0, bench->settings->batch, loss, err);
}

/* Outliers and the layers downstream move the best power, so a few are tried on one batch. */
static oq_status search_power(oq_workbench *bench, const site_view *v, double *best_loss, oq_error *err) {
    static const float powers[] = {0.15F, 0.3F, 0.45F, 0.6F};
    float best = 0;
    measure_sizes(v);

    for (size_t i = 0; i < OQ_COUNT(powers); i++) {
        double loss;
        set_powers(v, powers[i], powers[i]);
        OQ_TRY(first_batch_loss(bench, &loss, err));
        if (loss < *best_loss) {
            *best_loss = loss;
            best = powers[i];
        }
    }
    set_powers(v, best, best);
    return OQ_OK;
}

oq_status oq_start_transformed(oq_workbench *bench, oq_error *err) {
    const oq_block *block = &bench->runner.block;
    const oq_graph *graph = &block->graph;
    bool from_peaks = bench->settings->alpha != OQ_AUTO, search = !from_peaks && !bench->settings->second_order;
    OQ_TRY(block->device->ops->download(block->device, bench->host_statistics, bench->statistics,
                                        statistics_bytes(bench), err));
    oq_start_plain(bench);
    for (size_t i = 0; i < graph->n_sites; i++) {
        site_view v = view_site(bench, i);
        if (!has_reader(v.site))
            continue;
        start_shifts(&v);
        if (from_peaks)
            start_from_peaks(&v, (float)bench->settings->alpha);
        else if (!search)
            start_for_feedback(&v);
    }
    double loss = 0;
    if (search)
        OQ_TRY(first_batch_loss(bench, &loss, err));
    for (size_t i = 0; search && i < graph->n_sites; i++) {
        site_view v = view_site(bench, i);
        if (has_reader(v.site))
            OQ_TRY(search_power(bench, &v, &loss, err));
    }
    upload_let(bench);
    return OQ_OK;
}
