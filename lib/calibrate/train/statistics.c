#include "lib/calibrate/train/statistics.h"

#include "kernels/sizes.h"

static size_t set_floats(const oq_statistics *stats) {
    return 3 * stats->streams->runner->n_columns;
}

size_t oq_statistics_bytes(const oq_statistics *stats, size_t sites) {
    return 2 * sites * set_floats(stats) * sizeof(float);
}

void oq_statistics_lay_out(oq_statistics *stats, const oq_streams *streams, oq_arenas *arenas) {
    const oq_architecture *model = &streams->runner->checkpoint->model.architecture;
    stats->streams = streams;
    stats->on_device = oq_take(&arenas->device, oq_statistics_bytes(stats, OQ_MAX_SITES), 1);
    stats->on_host = oq_take(&arenas->host, oq_statistics_bytes(stats, OQ_MAX_SITES), 1);
    stats->token = oq_take(&arenas->host, model->width, sizeof(float));
    stats->starved = oq_take(&arenas->host, model->n_blocks * model->experts.count, sizeof(bool));
}

size_t oq_statistics_offset(const oq_statistics *stats, size_t site, size_t copy, bool of_weights) {
    const oq_graph *graph = &stats->streams->block->graph;
    size_t columns = graph->nodes[graph->sites[site].readers[0]].layers[0].columns;
    return (2 * site + of_weights) * set_floats(stats) + copy % oq_let_copies(graph, &graph->sites[site]) * 3 * columns;
}

/* Of a reader's weights, or of its inputs from this many windows. */
static void add_statistics(oq_statistics *stats, size_t site, oq_value reader, bool of_weights, size_t windows) {
    const oq_block *block = stats->streams->block;
    const oq_node *node = &block->graph.nodes[reader];
    const oq_operand *all = of_weights ? block->nodes[reader].temp_weight : block->nodes[node->inputs[0]].value;
    size_t columns = node->layers[0].columns;
    for (size_t copy = 0; copy < node->copies; copy++) {
        oq_token_rows rows =
            of_weights ? (oq_token_rows){copy * node->width, node->width} : oq_rows_of_copy(block, node, copy, windows);
        oq_column_statistics_op op = {rows.count, columns, oq_operand_at(block, all, rows.first * columns),
                                      stats->on_device + oq_statistics_offset(stats, site, copy, of_weights)};
        if (rows.count)
            block->device->ops->column_statistics(block->device, &op);
    }
}

void oq_statistics_begin(oq_statistics *stats) {
    const oq_block *block = stats->streams->block;
    block->device->ops->clear(block->device, stats->on_device, oq_statistics_bytes(stats, block->graph.n_sites));
    for (size_t i = 0; i < block->graph.n_sites; i++) {
        const oq_site *site = &block->graph.sites[i];
        for (const oq_value *reader = site->readers; reader < site->readers + site->n_readers; reader++)
            if (block->graph.nodes[*reader].layers[0].treatment == OQ_QUANTIZED)
                add_statistics(stats, i, *reader, true, 0);
    }
}

void oq_statistics_add(oq_statistics *stats, size_t windows) {
    const oq_graph *graph = &stats->streams->block->graph;
    for (size_t i = 0; i < graph->n_sites; i++)
        if (graph->sites[i].n_readers)
            add_statistics(stats, i, graph->sites[i].readers[0], false, windows);
    const uint32_t *starts = stats->streams->block->expert_starts;
    stats->experts.count = graph->experts.count;
    for (size_t i = 0; i < graph->experts.count; i++)
        stats->experts.tokens[i] += starts[i + 1] - starts[i];
}

static oq_status combine_ranks(oq_statistics *stats, size_t site, oq_error *err) {
    const oq_graph *graph = &stats->streams->block->graph;
    size_t columns = graph->nodes[graph->sites[site].readers[0]].layers[0].columns;
    for (size_t copy = 0; copy < oq_let_copies(graph, &graph->sites[site]); copy++) {
        float *sums = stats->on_device + oq_statistics_offset(stats, site, copy, false);
        OQ_TRY(oq_all_reduce(stats->streams->team, stats->streams->device, OQ_SUM, sums, 2 * columns, err));
        OQ_TRY(
            oq_all_reduce(stats->streams->team, stats->streams->device, OQ_LARGEST, sums + 2 * columns, columns, err));
    }
    return OQ_OK;
}

oq_status oq_statistics_end(oq_statistics *stats, oq_error *err) {
    const oq_block *block = stats->streams->block;
    OQ_TRY(oq_sum_over_ranks(stats->streams->team, stats->experts.tokens, stats->experts.count, err));
    for (size_t i = 0; i < block->graph.n_sites; i++)
        if (block->graph.sites[i].n_readers)
            OQ_TRY(combine_ranks(stats, i, err));
    return block->device->ops->download(block->device, stats->on_host, stats->on_device,
                                        oq_statistics_bytes(stats, block->graph.n_sites), err);
}

/* Takes the last token of a window, since the first often has huge activations. */
oq_status oq_measure_output(oq_statistics *stats, oq_error *err) {
    const oq_block *block = stats->streams->block;
    size_t width = block->graph.nodes[OQ_BLOCK_INPUT].width;
    const float *token = oq_block_output(block) + (block->shape.length - 1) * width;
    if (oq_team_leads(stats->streams->team))
        OQ_TRY(block->device->ops->download(block->device, stats->token, token, width * sizeof(float), err));
    double energy = 0;
    for (size_t i = 0; i < width; i++)
        energy += (double)stats->token[i] * stats->token[i];
    stats->output_rms = sqrt(energy / (double)width);
    return oq_broadcast(stats->streams->team, 0, &stats->output_rms, sizeof stats->output_rms, err);
}

/* Adam takes full steps however slight the evidence, so an expert would learn a handful of tokens by heart. The
 * held-out windows could not show that, since they rarely reach it. */
void oq_freeze_starved_experts(oq_statistics *stats) {
    oq_expert_use *use = &stats->experts;
    use->enough = (double)larger(16, stats->streams->runner->checkpoint->model.architecture.width / 8);
    for (size_t i = 0; i < use->count; i++)
        stats->starved[stats->streams->runner->index * use->count + i] = use->tokens[i] < use->enough;
}

/* Of a channel's root mean square, against the geometric mean of those that are alive. */
#define OUTLIER_FACTOR 1000.0

static void survey_channels(const float *energies, size_t columns, oq_odd_channels *odd) {
    double mean_log = 0;
    size_t alive = 0;
    for (size_t i = 0; i < columns; i++) {
        alive += energies[i] > 0;
        mean_log += energies[i] > 0 ? log((double)energies[i]) : 0;
    }
    odd->dead += columns - alive;
    for (size_t i = 0; alive && i < columns; i++)
        odd->outliers += energies[i] > OUTLIER_FACTOR * OUTLIER_FACTOR * exp(mean_log / (double)alive);
}

oq_odd_channels oq_find_odd_channels(const oq_statistics *stats) {
    const oq_graph *graph = &stats->streams->block->graph;
    oq_odd_channels odd = {0};
    for (size_t i = 0; i < graph->n_sites; i++) {
        const oq_site *site = &graph->sites[i];
        if (!site->n_readers || oq_let_copies(graph, site) > 1) /* an expert's quiet channels may just lack tokens */
            continue;
        size_t columns = graph->nodes[site->readers[0]].layers[0].columns;
        survey_channels(stats->on_host + oq_statistics_offset(stats, i, 0, false) + columns, columns, &odd);
    }
    return odd;
}
