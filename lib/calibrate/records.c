#include "lib/calibrate/records.h"

#include <stdlib.h>

static oq_status export_layer(oq_export *export, const oq_block *block, oq_value index, const oq_layer *layer,
                              const char *record, oq_error *err) {
    const oq_node *node = &block->graph.nodes[index];
    oq_record_places at = block->nodes[index].recorded;
    if (node->kind == OQ_NODE_LINEAR) {
        oq_grid grid = oq_node_grid(block, node);
        const uint8_t *codes = (const uint8_t *)record + at.codes + layer->first_row * layer->columns;
        const oq_group_grid *grids =
            (const oq_group_grid *)(record + at.grids) + layer->first_row * oq_grid_groups(&grid, layer->columns);
        OQ_TRY(oq_export_linear(export, &(oq_quantized){layer, codes, grids}, err));
    } else {
        OQ_TRY(oq_export_vector(export, layer, ".weight", (const float *)(record + at.gain) + layer->first_row, err));
    }
    if (!node->has_bias)
        return OQ_OK;
    return oq_export_vector(export, layer, ".bias", (const float *)(record + at.bias) + layer->first_row, err);
}

oq_status oq_export_record(oq_export *export, const oq_block *block, const void *record, oq_error *err) {
    char *on_host = malloc(block->record_bytes);
    if (!on_host)
        return OQ_NO_MEMORY(err);
    oq_status status = block->device->ops->download(block->device, on_host, record, block->record_bytes, err);
    for (oq_value i = 0; i < block->graph.count; i++)
        for (size_t k = 0; status == OQ_OK && k < block->graph.nodes[i].n_layers; k++)
            status = export_layer(export, block, i, &block->graph.nodes[i].layers[k], on_host, err);
    free(on_host);
    return status;
}
