#include "lib/calibrate/stages/let_start.h"

#include "kernels/sizes.h"

void oq_let_start_lay_out(oq_let_start *start, const oq_statistics *stats, oq_arena *host) {
    const oq_runner *runner = stats->streams->runner;
    start->stats = stats;
    start->parameters = oq_take(host, runner->n_parameters, sizeof(float));
    start->sizes = oq_take(host, 2 * (runner->extents.rows + runner->n_columns), sizeof(float));
}

static oq_block *block_of(const oq_let_start *start) {
    return start->stats->streams->block;
}

/* The fewer the levels, the more clipping pays. On short groups of a fine grid it can cost more than LET earns, and
 * plain rounding would then oust both. So if GPTQ is to search for the grids anyway, it starts near none. */
static float first_logit(const oq_settings *settings, const oq_grid *grid) {
    static const float logits[] = {[2] = 1.5F, 2.2F, 3, 3.7F, 4.4F, 5.1F, 5.8F};
    return logits[settings->second_order && grid->bits >= 4 && grid->group_size <= 32 ? 8 : grid->bits];
}

/* The first row of a slice's logits comes from the host, and the device repeats it. */
static void start_logits(const oq_let_start *start, float *logits, oq_row_slice slice, size_t columns, float value) {
    oq_device *device = block_of(start)->device;
    size_t count = 2 * oq_grid_groups(&slice.grid, columns);
    for (size_t k = 0; k < count; k++)
        start->parameters[k] = value;
    device->ops->upload(device, logits, start->parameters, count * sizeof(float));
    device->ops->reorder(
        device, &(oq_reorder_op){
                    .rows = slice.rows - 1, .columns = count, .x = logits, .y = logits + count, .y_stride = count});
}

void oq_start_plain(const oq_let_start *start, const oq_settings *settings) {
    const oq_block *block = block_of(start);
    memset(start->parameters + block->n_logits, 0, block->let.n_parameters * sizeof(float));
    block->device->ops->clear(block->device, block->parameters + block->n_logits,
                              block->let.n_parameters * sizeof(float));
    for (oq_value i = 0; i < block->graph.count; i++) {
        const oq_node *node = &block->graph.nodes[i];
        for (oq_row_slice slice = {0}; node->kind == OQ_NODE_LINEAR && oq_next_slice(node, &slice);)
            if (slice.grid.bits)
                start_logits(start, block->parameters + block->nodes[i].first_logit + 2 * slice.first_group, slice,
                             node->layers[0].columns, first_logit(settings, &slice.grid));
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

static site_view view_site(const oq_let_start *start, size_t index, size_t copy) {
    const oq_block *block = block_of(start);
    const oq_site *site = &block->graph.sites[index];
    oq_site_parameters own = block->let.sites[index];
    size_t count = own.count / oq_let_copies(&block->graph, site);
    float *let = start->parameters + block->n_logits;
    return (site_view){
        .graph = &block->graph,
        .site = site,
        .count = count,
        .columns = block->graph.nodes[site->readers[0]].layers[0].columns,
        .log_scales = let + own.first_scale + copy * count,
        .shifts = own.first_shift == OQ_NONE ? NULL : let + own.first_shift,
        .inputs = start->stats->on_host + oq_statistics_offset(start->stats, index, copy, false),
        .weights = start->stats->on_host + oq_statistics_offset(start->stats, index, copy, true),
        .input_sizes = start->sizes,
        .weight_sizes = start->sizes + count,
        .tokens = (float)(start->stats->streams->samples->all_training * block->shape.length),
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

static void start_site(const oq_let_start *start, size_t index, powers chosen) {
    const oq_block *block = block_of(start);
    size_t copies = oq_let_copies(&block->graph, &block->graph.sites[index]);
    for (size_t copy = 0; copy < copies; copy++) {
        site_view v = view_site(start, index, copy);
        if (copies > 1 && block->starved[copy])
            continue;
        (chosen.peaks ? measure_peaks : measure_sizes)(&v);
        for (size_t i = 0; i < v.count; i++)
            v.log_scales[i] = chosen.of_inputs * v.input_sizes[i] - chosen.of_weights * v.weight_sizes[i];
    }
}

static void upload_let(const oq_let_start *start) {
    const oq_block *block = block_of(start);
    block->device->ops->upload(block->device, block->parameters + block->n_logits, start->parameters + block->n_logits,
                               block->let.n_parameters * sizeof(float));
}

static oq_status first_batch_loss(const oq_let_start *start, oq_tuner *t, const oq_settings *settings, double *loss,
                                  oq_error *err) {
    upload_let(start);
    oq_block_build_weights(block_of(start), OQ_FAKE_QUANT, settings->lwc ? OQ_LWC_AND_LET : OQ_LET);
    return oq_mean_loss(t, 0, smaller(settings->batch, t->streams->n_training), OQ_EXACT, loss, err);
}

/* Outliers and the layers downstream move the best powers, so a few are tried on one batch. */
static oq_status search_site(const oq_let_start *start, oq_tuner *t, const oq_settings *settings, size_t site,
                             double *best_loss, oq_error *err) {
    static const powers for_weights[] = {
        {0.15F, 0.15F, false}, {0.3F, 0.3F, false}, {0.45F, 0.45F, false}, {0.6F, 0.6F, false}};
    static const powers for_activations[] = {{0.35F, 0.35F, false}, {0.5F, 0.5F, false}, {0.65F, 0.35F, false},
                                             {0.8F, 0.2F, false},   {0.5F, 0.5F, true},  {0.7F, 0.3F, true}};
    bool activations = settings->scheme.activations.bits;
    powers best = {0};
    for (size_t i = 0; i < (activations ? OQ_COUNT(for_activations) : OQ_COUNT(for_weights)); i++) {
        powers tried = activations ? for_activations[i] : for_weights[i];
        double loss;
        start_site(start, site, tried);
        OQ_TRY(first_batch_loss(start, t, settings, &loss, err));
        if (loss < *best_loss) {
            *best_loss = loss;
            best = tried;
        }
    }
    start_site(start, site, best);
    return OQ_OK;
}

/* GPTQ already shields the large inputs, which the search cannot know. So they count for less. But llama.cpp rounds the
 * inputs of a super-block to one grid of 8 bits, which a norm's outliers would make coarse. */
static powers before_gptq(const oq_settings *settings, const oq_site *site) {
    return (powers){settings->scheme.grid.max_sub_scale && site->kind == OQ_SITE_NORM ? 0.25F : 0.12F, 0.3F, false};
}

oq_status oq_start_transformed(const oq_let_start *start, oq_tuner *t, const oq_settings *settings, oq_error *err) {
    const oq_graph *graph = &block_of(start)->graph;
    powers smoothquant = {(float)settings->options.alpha, 1 - (float)settings->options.alpha, true};
    bool search = settings->options.alpha == OQ_AUTO && (!settings->second_order || graph->activations.bits);
    oq_start_plain(start, settings);
    for (size_t i = 0; i < graph->n_sites; i++) {
        if (!graph->sites[i].n_readers)
            continue;
        site_view v = view_site(start, i, 0);
        start_shifts(&v);
        if (!search)
            start_site(start, i,
                       settings->options.alpha == OQ_AUTO ? before_gptq(settings, &graph->sites[i]) : smoothquant);
    }
    double loss = 0;
    if (search)
        OQ_TRY(first_batch_loss(start, t, settings, &loss, err));
    for (size_t i = 0; search && i < graph->n_sites; i++)
        if (graph->sites[i].n_readers)
            OQ_TRY(search_site(start, t, settings, i, &loss, err));
    upload_let(start);
    return OQ_OK;
}
