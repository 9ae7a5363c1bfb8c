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

static size_t groups_of_one_copy(const oq_node *node) {
    size_t groups = 0;
    for (size_t i = 0; i < node->n_layers; i++)
        groups += node->layers[i].grid.bits ? node->layers[i].rows * oq_layer_groups(&node->layers[i]) : 0;
    return groups;
}

bool oq_same_grid(oq_grid a, oq_grid b) {
    return a.bits == b.bits && a.group_size == b.group_size && a.symmetric == b.symmetric &&
           a.scale_type == b.scale_type && a.kind == b.kind && a.max_sub_scale == b.max_sub_scale;
}

void oq_graph_set_grids(oq_graph *graph, oq_grid_rule rule) {
    for (oq_node *node = graph->nodes; node < graph->nodes + graph->count; node++)
        for (oq_layer *layer = node->layers; layer < node->layers + node->n_layers; layer++) {
            layer->first_group = groups_of_one_copy(node); /* the later layers have none yet */
            if (oq_is_quantized(node, layer))
                layer->grid = rule.choose(rule.context, layer);
        }
}

size_t oq_node_groups(const oq_node *node) {
    return node->copies * groups_of_one_copy(node);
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
    layer.expert = copy;
    layer.first_row += copy * rows_of_one_copy(node);
    layer.first_group += copy * groups_of_one_copy(node);
    if (mark)
        snprintf(layer.name, sizeof layer.name, "%.*s%zu%s", (int)(mark - pattern->name), pattern->name, copy,
                 mark + 1);
    return layer;
}

bool oq_next_slice(const oq_node *node, oq_row_slice *slice) {
    if (slice->next_layer == oq_node_layers(node))
        return false;
    size_t copy = slice->next_layer / node->n_layers;
    const oq_layer *first = &node->layers[slice->next_layer % node->n_layers];
    *slice = (oq_row_slice){.copy = copy,
                            .first_row = slice->first_row + slice->rows,
                            .first_group = copy * groups_of_one_copy(node) + first->first_group,
                            .grid = oq_layer_grid(first),
                            .treatment = first->treatment,
                            .next_layer = slice->next_layer};
    for (const oq_layer *layer = first; layer < node->layers + node->n_layers && layer->treatment == first->treatment &&
                                        oq_same_grid(layer->grid, first->grid);
         layer++) {
        slice->rows += layer->rows;
        slice->next_layer++;
    }
    return true;
}

static size_t stored_head(oq_heads shape, size_t head) {
    size_t queries = shape.heads / shape.kv_heads, stride = queries + 2;
    if (head < shape.heads)
        return head / queries * stride + head % queries;
    head -= shape.heads;
    return head % shape.kv_heads * stride + queries + head / shape.kv_heads;
}

size_t oq_stored_row(const oq_layer *layer, size_t row) {
    oq_row_order order = layer->order;
    if (order.kind == OQ_BLOCK_ORDER)
        return row;
    size_t size = order.heads.head_size, head = row / size, channel = row % size;
    return order.kind == OQ_BY_KV_HEAD ? stored_head(order.heads, head) * size + channel
                                       : head * size + channel % (size / 2) * 2 + channel / (size / 2);
}
