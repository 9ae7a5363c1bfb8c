#include "lib/graph/graph.h"

#include <stdio.h>

const oq_node *oq_graph_find(const oq_graph *graph, oq_node_kind kind) {
    for (size_t i = 0; i < graph->count; i++)
        if (graph->nodes[i].kind == kind)
            return &graph->nodes[i];
    return NULL;
}

static size_t rows_of_one_copy(const oq_node *node) {
    size_t rows = 0;
    for (size_t i = 0; i < node->n_layers; i++)
        rows += node->layers[i].rows;
    return rows;
}

size_t oq_node_layers(const oq_node *node) {
    return node->copies * node->n_layers;
}

size_t oq_node_rows(const oq_node *node) {
    return node->copies * rows_of_one_copy(node);
}

size_t oq_node_weights(const oq_node *node) {
    return oq_node_rows(node) * node->layers[0].columns;
}

oq_layer oq_node_layer(const oq_node *node, size_t index) {
    const oq_layer *pattern = &node->layers[index % node->n_layers];
    const char *mark = strchr(pattern->name, '#');
    size_t copy = index / node->n_layers;
    oq_layer layer = *pattern;
    layer.first_row += copy * rows_of_one_copy(node);
    if (mark)
        snprintf(layer.name, sizeof layer.name, "%.*s%zu%s", (int)(mark - pattern->name), pattern->name, copy,
                 mark + 1);
    return layer;
}

bool oq_next_band(const oq_node *node, oq_band *band) {
    size_t next = band->next_layer;
    if (next == oq_node_layers(node))
        return false;
    *band = (oq_band){.copy = next / node->n_layers,
                      .first_row = band->first_row + band->rows,
                      .treatment = node->layers[next % node->n_layers].treatment};
    do
        band->rows += node->layers[next++ % node->n_layers].rows;
    while (next % node->n_layers && node->layers[next % node->n_layers].treatment == band->treatment);
    band->next_layer = next;
    return true;
}

static size_t stored_head(oq_heads shape, size_t head) {
    size_t queries = shape.heads / shape.kv_heads, stride = queries + 2;
    if (head < shape.heads)
        return head / queries * stride + head % queries;
    head -= shape.heads;
    return head % shape.kv_heads * stride + queries + head / shape.kv_heads;
}

void oq_reorder_rows(const oq_layer *layer, bool to_stored, const void *from, size_t row_bytes, void *to) {
    oq_heads shape = layer->interleaved;
    size_t bytes = (shape.heads ? shape.head_size : layer->rows) * row_bytes;
    for (size_t head = 0; head < (shape.heads ? shape.heads + 2 * shape.kv_heads : 1); head++) {
        size_t stored = shape.heads ? stored_head(shape, head) : 0;
        memcpy((char *)to + (to_stored ? stored : head) * bytes,
               (const char *)from + (to_stored ? head : stored) * bytes, bytes);
    }
}
