/* What a family builds its block with. Each function adds a node, and with it any conversion or quantizer that its
 * input needs. A misuse is kept for oq_graph_finish to report. */
#ifndef OQ_GRAPH_BUILDER_H
#define OQ_GRAPH_BUILDER_H

#include "lib/graph/graph.h"

typedef struct {
    bool centered; /* LayerNorm, with a bias; otherwise RMSNorm */
    float epsilon;
    float gain_offset;
} oq_norm_spec;

typedef struct {
    struct {
        const char *name; /* after a dispatch, # stands for the expert's number */
        size_t rows;
    } layers[OQ_MAX_LAYERS];
    bool has_bias, transposed;
    oq_row_order order;
} oq_linear_spec;

/* Nodes are named by their first layer, without the block's prefix. */
typedef struct {
    oq_site_kind kind;
    const char *producer, *readers[OQ_MAX_READERS];
} oq_site_rule;

typedef struct {
    const oq_site_rule *rules;
    size_t count;
} oq_site_table;

#define OQ_SITES(rules) ((oq_site_table){(rules), OQ_COUNT(rules)})

/* The block's tensors are named `blocks`.`index`.NAME. Set the graph's `activations` and `ignored` next, if at all. */
void oq_graph_start(oq_graph *graph, const char *blocks, size_t index, size_t width);

oq_value oq_norm(oq_graph *graph, oq_value x, const char *name, oq_norm_spec spec);
oq_value oq_linear(oq_graph *graph, oq_value x, oq_linear_spec spec);
oq_value oq_norm_heads(oq_graph *graph, oq_value qkv, oq_heads heads, const char *query_name, const char *key_name,
                       oq_norm_spec spec);
oq_value oq_rope(oq_graph *graph, oq_value qkv, oq_heads heads, size_t rotary_dim);
oq_value oq_attention(oq_graph *graph, oq_value qkv, oq_heads heads, oq_attention_spec spec);
oq_value oq_activate(oq_graph *graph, oq_value x, oq_activation function, bool gated);
oq_value oq_add_residual(oq_graph *graph, oq_value stream, oq_value branch);

/* Makes a value the residual stream, as a post-norm block does with its norms' results. */
oq_value oq_widen(oq_graph *graph, oq_value x);

/* Sends each token to the experts that the router picks for it. Linears are the experts' until oq_combine. */
oq_value oq_dispatch(oq_graph *graph, oq_value x, const char *router, oq_experts experts);
oq_value oq_combine(oq_graph *graph, oq_value x);

/* Attaches the LET sites that would change no ignored layer, and checks the whole. Fails, naming the layer, if one has
 * no path to the loss. */
oq_status oq_graph_finish(oq_graph *graph, oq_site_table sites, oq_error *err);

#endif
