/* The description of one transformer block: a list of nodes in the order they run, and its LET sites. It holds no
 * weights and no device memory. A family builds it (see builder.h); validation, training and export only read it. */
#ifndef OQ_GRAPH_GRAPH_H
#define OQ_GRAPH_GRAPH_H

#include "kernels/ops.h"
#include "lib/io/json.h"
#include "lib/status.h"

#define OQ_MAX_NODES 32
#define OQ_MAX_LAYERS 3
#define OQ_MAX_SITES 8
#define OQ_MAX_READERS 2

/* The result of a node, which is its index. */
typedef size_t oq_value;
#define OQ_BLOCK_INPUT ((oq_value)0)

typedef enum {
    OQ_NODE_INPUT,
    OQ_NODE_NORM,
    OQ_NODE_HEAD_NORM,
    OQ_NODE_LINEAR,
    OQ_NODE_ROPE,
    OQ_NODE_ATTENTION,
    OQ_NODE_ACTIVATION,
    OQ_NODE_RESIDUAL,
    OQ_NODE_NARROW, /* from float to the compute type */
    OQ_NODE_WIDEN,  /* and back */
    OQ_NODE_QUANTIZE,
    OQ_NODE_ROUTE, /* its result is the block's routing, not an array */
    OQ_NODE_DISPATCH,
    OQ_NODE_COMBINE,
} oq_node_kind;

typedef enum {
    OQ_QUANTIZED,
    OQ_ROUTER,  /* stays in float, but takes LET's scales */
    OQ_IGNORED, /* stays exactly as it is */
} oq_treatment;

/* How a file orders a layer's rows, where that is not as the block has them. */
typedef struct {
    enum {
        OQ_BLOCK_ORDER,
        OQ_BY_KV_HEAD,     /* each KV head's queries, its key, its value */
        OQ_BY_ROTARY_PAIR, /* within each head, the two channels of a pair are neighbours */
    } kind;
    oq_heads heads;
} oq_row_order;

/* A module of the checkpoint, whose tensors are NAME.weight and perhaps NAME.bias. */
typedef struct {
    char name[128];
    const char *role; /* the name as the family gave it, the same in every block and expert */
    size_t block, expert;
    size_t rows, columns;          /* outputs and inputs; a norm has one column */
    size_t first_row, first_group; /* within its node */
    bool is_expert;
    oq_treatment treatment;
    oq_grid grid; /* of 0 bits, unless it is to be quantized */

    /* How it is stored. */
    bool transposed; /* as [inputs, outputs] */
    bool stacked;    /* in one tensor with the block's other experts */
    oq_row_order order;
} oq_layer;

/* A `group_size` of 0, or one beyond the layer's inputs, means whole rows. */
static inline size_t oq_layer_group_size(const oq_layer *layer, size_t group_size) {
    return group_size && group_size < layer->columns ? group_size : layer->columns;
}

/* With whole rows spelled out, as the ops need it. */
static inline oq_grid oq_layer_grid(const oq_layer *layer) {
    oq_grid grid = layer->grid;
    grid.group_size = oq_layer_group_size(layer, grid.group_size);
    return grid;
}

/* In each row of a quantized layer. */
static inline size_t oq_layer_groups(const oq_layer *layer) {
    size_t size = layer->grid.group_size;
    return size && size < layer->columns ? 1 + (layer->columns - 1) / size : 1;
}

bool oq_same_grid(oq_grid a, oq_grid b);

/* Where a file has the row that the block has here. */
size_t oq_stored_row(const oq_layer *layer, size_t row);

typedef struct {
    float scale, cap; /* as in oq_attention_op */
    size_t sliding_window;
    bool alibi;
} oq_attention_spec;

typedef struct {
    oq_node_kind kind;
    oq_value inputs[2];
    size_t n_inputs;
    size_t width;          /* of the result */
    size_t rows_per_token; /* more than 1 between a dispatch and its combine */

    /* Linear layers that read the same input are stacked into one node, and so into one matrix product. A node of
     * experts holds that stack once for each, and these are then patterns: see oq_node_layer. */
    oq_layer layers[OQ_MAX_LAYERS];
    size_t n_layers;
    size_t copies;
    bool has_bias;

    bool centered; /* norms */
    float epsilon;
    float gain_offset; /* the checkpoint holds each gain less this */
    oq_heads heads;    /* head norm, RoPE, attention */
    size_t rotary_dim; /* RoPE */
    oq_attention_spec attention;
    oq_activation function; /* activation */
    bool gated;
    size_t span; /* quantize: how many channels share a grid */
} oq_node;

static inline bool oq_is_quantized(const oq_node *node, const oq_layer *layer) {
    return node->kind == OQ_NODE_LINEAR && layer->treatment == OQ_QUANTIZED;
}

static inline bool oq_has_gain(const oq_node *node) {
    return node->kind == OQ_NODE_NORM || node->kind == OQ_NODE_HEAD_NORM;
}

/* The residual stream and what leads into a norm are kept in float; every other value is in the compute type. */
static inline bool oq_is_stream(const oq_node *node) {
    return node->kind == OQ_NODE_INPUT || node->kind == OQ_NODE_RESIDUAL;
}

static inline bool oq_is_float(const oq_node *node) {
    return oq_is_stream(node) || node->kind == OQ_NODE_WIDEN;
}

/* These count all of a node's experts. */
size_t oq_node_layers(const oq_node *node);
size_t oq_node_rows(const oq_node *node);
size_t oq_node_weights(const oq_node *node);
size_t oq_node_groups(const oq_node *node);
oq_layer oq_node_layer(const oq_node *node, size_t index);

/* Neighbouring layers of one expert that are treated alike, so that one op can take them. */
typedef struct {
    size_t copy, first_row, rows, first_group;
    oq_grid grid; /* as the ops need it */
    oq_treatment treatment;
    size_t next_layer;
} oq_row_slice;

/* Start from {0}. False after the last. */
bool oq_next_slice(const oq_node *node, oq_row_slice *slice);

/* How the channels that a site's producer writes correspond to those that its readers read. */
typedef enum {
    OQ_SITE_NORM,      /* a norm and the linears after it: channel for channel */
    OQ_SITE_VALUES,    /* value rows and the output projection: query heads take their KV head's scales */
    OQ_SITE_QUERY_KEY, /* query rows against key rows, with no reader: as above, and a rotary pair shares a scale */
    OQ_SITE_MLP, /* the rows of `up`, or of the layer before a ReLU, and the down projection; one for each expert */
} oq_site_kind;

typedef struct {
    oq_site_kind kind;
    oq_value producer, readers[OQ_MAX_READERS];
    size_t n_readers;
} oq_site;

/* How the inputs of quantized layers are rounded, afresh for each token. */
typedef struct {
    int bits; /* 0 leaves them in floating point */
    bool symmetric;
    bool qkv; /* queries, keys and values too, head by head */
} oq_activation_grid;

/* As --abits spells it. */
static inline int oq_abits(oq_activation_grid grid) {
    return grid.bits ? grid.bits : 16;
}

typedef struct {
    size_t count, top_k; /* 0 in a block without experts */
    bool normalize;
} oq_experts;

typedef struct {
    size_t index;
    char prefix[64];
    oq_activation_grid activations;
    const json_t *ignored; /* optional: an object whose keys name the layers to leave in float */

    oq_node nodes[OQ_MAX_NODES];
    size_t count; /* the last node's result is the block's output */
    oq_site sites[OQ_MAX_SITES];
    size_t n_sites;
    oq_experts experts;
    bool local_rope;     /* takes the model's second table of angles */
    const char *mistake; /* the first misuse of a builder function, which oq_graph_finish reports */
} oq_graph;

/* Gives each layer that is to be quantized its grid, which must be the same for all of a block's experts. */
typedef struct {
    oq_grid (*choose)(const void *context, const oq_layer *layer);
    const void *context;
} oq_grid_rule;
void oq_graph_set_grids(oq_graph *graph, oq_grid_rule rule);

/* The first node of this kind, or NULL. */
const oq_node *oq_graph_find(const oq_graph *graph, oq_node_kind kind);

#endif
