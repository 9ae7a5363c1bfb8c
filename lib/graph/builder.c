#include "lib/graph/builder.h"

#include <stdio.h>

static void expect(oq_graph *graph, bool condition, const char *mistake) {
    if (!condition && !graph->mistake)
        graph->mistake = mistake;
}

static oq_value append(oq_graph *graph, const oq_node *node) {
    expect(graph, graph->count < OQ_MAX_NODES, "it has too many nodes");
    if (graph->count == OQ_MAX_NODES)
        return OQ_BLOCK_INPUT;
    bool reads_float = node->kind == OQ_NODE_NORM || node->kind == OQ_NODE_RESIDUAL || node->kind == OQ_NODE_NARROW;
    expect(graph, oq_is_float(&graph->nodes[node->inputs[0]]) == reads_float,
           "only norms, linears and residual sums may read the residual stream, and sums must");
    graph->nodes[graph->count] = *node;
    return graph->count++;
}

static oq_node reading(const oq_graph *graph, oq_node_kind kind, oq_value x) {
    const oq_node *input = &graph->nodes[x];
    return (oq_node){.kind = kind,
                     .inputs = {x},
                     .n_inputs = 1,
                     .width = input->width,
                     .rows_per_token = input->rows_per_token,
                     .copies = 1};
}

static void add_layer(const oq_graph *graph, oq_node *node, const char *name, oq_layer layer) {
    snprintf(layer.name, sizeof layer.name, "%s%s", graph->prefix, name);
    layer.role = name;
    layer.block = graph->index;
    node->layers[node->n_layers++] = layer;
}

void oq_graph_start(oq_graph *graph, const char *blocks, size_t index, size_t width) {
    *graph =
        (oq_graph){.index = index, .nodes = {{.kind = OQ_NODE_INPUT, .width = width, .rows_per_token = 1}}, .count = 1};
    snprintf(graph->prefix, sizeof graph->prefix, "%s.%zu.", blocks, index);
}

static oq_value in_float(oq_graph *graph, oq_value x, bool wanted) {
    oq_node node = reading(graph, wanted ? OQ_NODE_WIDEN : OQ_NODE_NARROW, x);
    return oq_is_float(&graph->nodes[x]) == wanted ? x : append(graph, &node);
}

oq_value oq_widen(oq_graph *graph, oq_value x) {
    return in_float(graph, x, true);
}

static oq_value quantized(oq_graph *graph, oq_value x, size_t span) {
    oq_node node = reading(graph, OQ_NODE_QUANTIZE, x);
    node.span = span;
    return graph->activations.bits ? append(graph, &node) : x;
}

oq_value oq_norm(oq_graph *graph, oq_value x, const char *name, oq_norm_spec spec) {
    oq_node node = reading(graph, OQ_NODE_NORM, oq_widen(graph, x));
    node.epsilon = spec.epsilon;
    node.gain_offset = spec.gain_offset;
    node.centered = node.has_bias = spec.centered;
    add_layer(graph, &node, name, (oq_layer){.rows = node.width, .columns = 1});
    return append(graph, &node);
}

static oq_value linear(oq_graph *graph, oq_value x, oq_linear_spec spec, oq_treatment treatment) {
    oq_node node = reading(graph, OQ_NODE_LINEAR, in_float(graph, x, false));
    size_t columns = node.width;
    bool of_experts = oq_graph_find(graph, OQ_NODE_DISPATCH) && !oq_graph_find(graph, OQ_NODE_COMBINE);
    expect(graph, !of_experts || !spec.has_bias, "experts cannot have biases");
    node.has_bias = spec.has_bias;
    node.copies = of_experts ? graph->experts.count : 1;
    node.width = 0;
    for (size_t i = 0; i < OQ_MAX_LAYERS && spec.layers[i].name; node.width += spec.layers[i++].rows) {
        add_layer(graph, &node, spec.layers[i].name,
                  (oq_layer){.rows = spec.layers[i].rows,
                             .columns = columns,
                             .first_row = node.width,
                             .transposed = spec.transposed,
                             .order = spec.order,
                             .is_expert = of_experts,
                             .treatment = treatment});
        if (treatment == OQ_QUANTIZED && json_object_get(graph->ignored, oq_node_layer(&node, i).name))
            node.layers[i].treatment = OQ_IGNORED;
    }
    if (node.layers[0].treatment == OQ_QUANTIZED)
        node.inputs[0] = quantized(graph, node.inputs[0], columns);
    return append(graph, &node);
}

oq_value oq_linear(oq_graph *graph, oq_value x, oq_linear_spec spec) {
    return linear(graph, x, spec, OQ_QUANTIZED);
}

static oq_node reading_heads(oq_graph *graph, oq_node_kind kind, oq_value qkv, oq_heads heads) {
    oq_node node = reading(graph, kind, qkv);
    expect(graph, node.width == oq_qkv_width(heads), "its heads do not match the width of q, k and v");
    node.heads = heads;
    return node;
}

oq_value oq_norm_heads(oq_graph *graph, oq_value qkv, oq_heads heads, const char *query_name, const char *key_name,
                       oq_norm_spec spec) {
    oq_node node = reading_heads(graph, OQ_NODE_HEAD_NORM, qkv, heads);
    expect(graph, !spec.centered, "a norm of heads cannot be centered");
    node.epsilon = spec.epsilon;
    node.gain_offset = spec.gain_offset;
    add_layer(graph, &node, query_name, (oq_layer){.rows = heads.head_size, .columns = 1});
    add_layer(graph, &node, key_name, (oq_layer){.rows = heads.head_size, .columns = 1, .first_row = heads.head_size});
    return append(graph, &node);
}

oq_value oq_rope(oq_graph *graph, oq_value qkv, oq_heads heads, size_t rotary_dim) {
    oq_node node = reading_heads(graph, OQ_NODE_ROPE, qkv, heads);
    node.rotary_dim = rotary_dim;
    return append(graph, &node);
}

oq_value oq_attention(oq_graph *graph, oq_value qkv, oq_heads heads, oq_attention_spec spec) {
    if (graph->activations.qkv)
        qkv = quantized(graph, qkv, heads.head_size);
    oq_node node = reading_heads(graph, OQ_NODE_ATTENTION, qkv, heads);
    node.attention = spec;
    node.width = heads.heads * heads.head_size;
    return append(graph, &node);
}

oq_value oq_activate(oq_graph *graph, oq_value x, oq_activation function, bool gated) {
    oq_node node = reading(graph, OQ_NODE_ACTIVATION, x);
    node.function = function;
    node.gated = gated;
    node.width /= gated ? 2 : 1;
    return append(graph, &node);
}

oq_value oq_add_residual(oq_graph *graph, oq_value stream, oq_value branch) {
    oq_node node = reading(graph, OQ_NODE_RESIDUAL, stream);
    const oq_node *added = &graph->nodes[branch];
    expect(graph, added->width == node.width && added->rows_per_token == 1 && !oq_is_float(added),
           "a branch does not match the residual stream");
    node.inputs[node.n_inputs++] = branch;
    return append(graph, &node);
}

static oq_value append_routed(oq_graph *graph, oq_node_kind kind, oq_value x, size_t rows_per_token) {
    const oq_node *route = oq_graph_find(graph, OQ_NODE_ROUTE);
    oq_node node = reading(graph, kind, x);
    expect(graph, route && !oq_graph_find(graph, kind), "it must dispatch once, and then combine once");
    node.inputs[node.n_inputs++] = route ? (oq_value)(route - graph->nodes) : x;
    node.rows_per_token = rows_per_token;
    return append(graph, &node);
}

oq_value oq_dispatch(oq_graph *graph, oq_value x, const char *router, oq_experts experts) {
    oq_value logits = linear(graph, x, (oq_linear_spec){.layers = {{router, experts.count}}}, OQ_ROUTER);
    oq_node route = reading(graph, OQ_NODE_ROUTE, logits);
    route.width = 0;
    append(graph, &route);
    graph->experts = experts;
    return append_routed(graph, OQ_NODE_DISPATCH, x, experts.top_k);
}

oq_value oq_combine(oq_graph *graph, oq_value x) {
    return append_routed(graph, OQ_NODE_COMBINE, x, 1);
}

static oq_value find_named(oq_graph *graph, const char *name) {
    for (oq_value i = 0; i < graph->count; i++)
        if (graph->nodes[i].n_layers && strcmp(graph->nodes[i].layers[0].name + strlen(graph->prefix), name) == 0)
            return i;
    expect(graph, false, "a LET site names a layer that it does not have");
    return OQ_BLOCK_INPUT;
}

static bool has_ignored(const oq_node *node, size_t first_layer) {
    for (size_t i = first_layer; i < node->n_layers; i++)
        if (node->layers[i].treatment == OQ_IGNORED)
            return true;
    return false;
}

static void attach_site(oq_graph *graph, const oq_site_rule *rule) {
    oq_site site = {.kind = rule->kind, .producer = find_named(graph, rule->producer)};
    const oq_node *producer = &graph->nodes[site.producer];
    bool barred = has_ignored(producer, rule->kind == OQ_SITE_QUERY_KEY ? 0 : producer->n_layers - 1);
    for (; site.n_readers < OQ_MAX_READERS && rule->readers[site.n_readers]; site.n_readers++) {
        site.readers[site.n_readers] = find_named(graph, rule->readers[site.n_readers]);
        barred |= has_ignored(&graph->nodes[site.readers[site.n_readers]], 0);
    }
    if (!barred)
        graph->sites[graph->n_sites++] = site;
}

/* Most backward passes write their input's gradient, and cannot add to one that is already there. */
static void check_shared_values(oq_graph *graph) {
    size_t readers[OQ_MAX_NODES] = {0};
    for (size_t i = 0; i < graph->count; i++)
        for (size_t k = 0; k < graph->nodes[i].n_inputs; k++)
            readers[graph->nodes[i].inputs[k]]++;
    for (const oq_node *node = graph->nodes; node < graph->nodes + graph->count; node++)
        for (size_t k = 0; k < node->n_inputs; k++) {
            const oq_node *input = &graph->nodes[node->inputs[k]];
            bool adds =
                node->kind == OQ_NODE_LINEAR || node->kind == OQ_NODE_QUANTIZE || node->kind == OQ_NODE_DISPATCH;
            expect(graph, adds || oq_is_float(input) || input->kind == OQ_NODE_ROUTE || readers[node->inputs[k]] == 1,
                   "a value with several readers may feed only linear layers");
        }
}

/* Stacked layers share one input, which is quantized or not. */
static oq_status check_stacks(const oq_graph *graph, oq_error *err) {
    for (const oq_node *node = graph->nodes; graph->activations.bits && node < graph->nodes + graph->count; node++)
        for (size_t i = 1; i < node->n_layers; i++)
            if (node->layers[i].treatment != node->layers[0].treatment)
                return OQ_FAIL(
                    err, OQ_ERR_UNSUPPORTED,
                    "%s and %s read one input, so with quantized activations both must be ignored or neither",
                    oq_node_layer(node, 0).name, oq_node_layer(node, i).name);
    return OQ_OK;
}

oq_status oq_graph_finish(oq_graph *graph, oq_site_table sites, oq_error *err) {
    bool reaches_loss[OQ_MAX_NODES] = {false};
    reaches_loss[graph->count - 1] = true;
    for (size_t i = graph->count; i--;)
        for (size_t k = 0; reaches_loss[i] && k < graph->nodes[i].n_inputs; k++)
            reaches_loss[graph->nodes[i].inputs[k]] = true;
    for (size_t i = 0; i < graph->count; i++) {
        if (!reaches_loss[i] && graph->nodes[i].n_layers)
            return OQ_FAIL(err, OQ_ERR_UNSUPPORTED,
                           "%s has trainable parameters but no path to the loss, so they could not learn",
                           graph->nodes[i].layers[0].name);
        expect(graph, reaches_loss[i], "one of its results is never used");
    }
    expect(graph, oq_is_float(&graph->nodes[graph->count - 1]), "it does not end on the residual stream");
    expect(graph, sites.count <= OQ_MAX_SITES, "it has too many LET sites");
    check_shared_values(graph);
    for (size_t i = 0; i < sites.count && !graph->mistake; i++)
        attach_site(graph, &sites.rules[i]);
    if (graph->mistake)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "the block %s* is built wrongly: %s", graph->prefix, graph->mistake);
    return check_stacks(graph, err);
}
