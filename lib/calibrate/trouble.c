#include "lib/calibrate/trouble.h"

/* Of a channel's root mean square, against the geometric mean of those that are alive. */
#define OUTLIER_FACTOR 1000.0

static void survey_channels(const float *energies, size_t columns, oq_trouble *trouble) {
    double mean_log = 0;
    size_t alive = 0;
    for (size_t i = 0; i < columns; i++) {
        alive += energies[i] > 0;
        mean_log += energies[i] > 0 ? log((double)energies[i]) : 0;
    }
    trouble->dead_channels += columns - alive;
    for (size_t i = 0; alive && i < columns; i++)
        trouble->outlier_channels += energies[i] > OUTLIER_FACTOR * OUTLIER_FACTOR * exp(mean_log / (double)alive);
}

static size_t count_constant_groups(const oq_node *node, const oq_originals *originals) {
    size_t count = 0, size = oq_float_size(originals->matrix_type), columns = node->layers[0].columns;
    for (oq_band band = {0}; oq_next_band(node, &band);)
        for (size_t row = band.first_row;
             band.grid.bits && band.grid.group_size > 1 && row < band.first_row + band.rows; row++)
            for (size_t first = 0; first + band.grid.group_size <= columns; first += band.grid.group_size) {
                const char *group = (const char *)originals->matrix + (row * columns + first) * size;
                count += memcmp(group, group + size, (band.grid.group_size - 1) * size) == 0;
            }
    return count;
}

oq_trouble oq_find_trouble(const oq_workbench *bench) {
    const oq_graph *graph = &bench->runner.block.graph;
    oq_trouble trouble = {0};
    for (size_t i = 0; bench->settings->learns && i < graph->n_sites; i++) {
        const oq_site *site = &graph->sites[i];
        if (!site->n_readers || oq_let_copies(graph, site) > 1) /* an expert's quiet channels may just lack tokens */
            continue;
        size_t columns = graph->nodes[site->readers[0]].layers[0].columns;
        survey_channels(bench->host_statistics + oq_statistics_offset(bench, i, false) + columns, columns, &trouble);
    }
    oq_originals on_host[OQ_MAX_NODES];
    oq_originals_lay_out(bench->runner.checkpoint, graph, &(oq_arena){bench->runner.staging, 0}, on_host);
    for (oq_value i = 0; i < graph->count; i++)
        if (graph->nodes[i].kind == OQ_NODE_LINEAR)
            trouble.constant_groups += count_constant_groups(&graph->nodes[i], &on_host[i]);
    return trouble;
}
