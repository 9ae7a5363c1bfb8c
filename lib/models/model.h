/* A Hugging Face model directory: its config, its family and its mapped tensors. */
#ifndef OQ_MODELS_MODEL_H
#define OQ_MODELS_MODEL_H

#include "lib/io/tensor_set.h"
#include "lib/models/family.h"

typedef struct oq_adapter oq_adapter;

/* The grids of a block's quantized layers, by role. */
typedef struct {
    const char *roles[OQ_MAX_NODES];
    oq_grid grids[OQ_MAX_NODES];
    size_t count;
} oq_block_grids;

/* Start from {0}, and free it after a failure too. */
typedef struct {
    bool takes_unknown;          /* the caller may set it; see unknown.h */
    bool is_source;              /* likewise: only its weights count, whatever it says of activations */
    bool is_gguf;                /* it came from such a file, and its tensors have GGUF's names */
    oq_path directory;           /* as it was named */
    oq_path base_directory;      /* of the config and the weights: the same, unless that holds an adapter alone */
    oq_path tokenizer_directory; /* one of those two */
    json_t *config;
    const char *config_name; /* for messages */
    const oq_family *family;
    oq_family *own_family; /* optional: the same, to be freed */
    oq_architecture architecture;
    oq_tensor_set tensors;
    oq_encoding *encodings;     /* optional: what some of those point to */
    oq_adapter *adapter;        /* optional */
    const char *headless_class; /* transformers' name for it, if it has no language-model head; see task.h */
    bool predicts_nothing;      /* nor is it tied, so that no class of transformers could give it one */
    const char *backbone;       /* optional: what its modules' names begin with, in place of the family's base */

    /* What the blocks are built with. */
    oq_activation_grid activations;
    json_t *ignored; /* optional: an object whose keys name the layers that stay as they are */
    bool ignores_embedding, ignores_head;
    json_t *widths; /* optional: the bits of the layers that have their own, by name; experts go by their pattern */
    oq_block_grids *grids; /* optional: for each block; see oq_model_set_grids */

    /* Of an unknown architecture: from its plain layers' tensors' names to their indices; their grid, and experts'. */
    json_t *plain_layers;
    oq_grid plain_grids[2];
} oq_model;

/* Reads the configs alone, so that a model can be refused before its weights are fetched. */
oq_status oq_model_read_config(oq_model *model, const char *directory, oq_error *err);
/* The same from a config in memory, which it takes. A `family` overrules its model_type. `source` is for messages. */
oq_status oq_model_take_config(oq_model *model, json_t *config, const oq_family *family, const char *source,
                               oq_error *err);
/* Maps the weights that the config names, or else the usual ones. The config loses that name, which is no part of the
 * model. */
oq_status oq_model_open_weights(oq_model *model, oq_error *err);
void oq_model_free(oq_model *model);

/* Where a side file of this name is read: an adapter's folder overrules its base model's, and the tokenizer's files all
 * come from one of them. */
const char *oq_model_directory_of(const oq_model *model, const char *name);

oq_tokenizer_source oq_model_tokenizer(const oq_model *model);

/* The names of the side files of both, sorted. Release them after a failure too. */
oq_status oq_model_side_files(const oq_model *model, json_t **names, oq_error *err);

/* One of the family's names, such as its `blocks`, as this model's class spells it. */
typedef struct {
    char text[128];
} oq_module_name;
oq_module_name oq_model_spell(const oq_model *model, const char *name);

/* The part of the config that describes the language model. */
const json_t *oq_model_text_config(const oq_model *model);

/* Holds a scheme that engines must not take for theirs. */
#define OQ_OWN_CONFIG_KEY "omniq_quantization"

/* The config's record of an earlier quantization, or NULL. Weights that are decoded as they are read have none. */
const json_t *oq_model_quantization(const oq_model *model);

/* Asks the rule now for each quantized layer's grid, and keeps the answers for oq_model_block. */
oq_status oq_model_set_grids(oq_model *model, oq_grid_rule rule, oq_error *err);

oq_status oq_model_block(const oq_model *model, size_t index, oq_graph *graph, oq_error *err);

/* The tensor named `stem` followed by `ending`, with or without the family's base prefix; NULL if there is none. */
const oq_tensor *oq_model_find(const oq_model *model, const char *stem, const char *ending);

/* As above, for one of a layer's tensors, which must exist and have this shape and dtype. A NULL dtype stands for F32,
 * F16 or BF16. Of stacked experts, `tensor` gets the layer's own share. It may be NULL. */
oq_status oq_model_require(const oq_model *model, const oq_layer *layer, const char *ending, const char *dtype,
                           oq_shape shape, oq_tensor *tensor, oq_error *err);

/* The shape of the whole tensor, if a layer's share has this one. */
oq_shape oq_stacked_shape(const oq_model *model, const oq_layer *layer, oq_shape shape);

/* What lies outside the blocks. */
typedef enum {
    OQ_EMBEDDING,
    OQ_HEAD,
    OQ_POSITIONS,
    OQ_PROJECTION_IN,
    OQ_PROJECTION_OUT,
    OQ_FINAL_NORM,
    OQ_OUTER_LAYERS
} oq_outer;

/* Its `rows` are 0 if the model lacks it, and its `block` is OQ_NO_BLOCK. */
#define OQ_NO_BLOCK SIZE_MAX
oq_layer oq_model_outer(const oq_model *model, oq_outer which);

/* The shape of a layer's float weight in the checkpoint. */
oq_shape oq_stored_shape(const oq_layer *layer);

/* Goes through each norm and linear layer of each block and expert, in order. Start from {.model = model}. */
typedef struct {
    const oq_model *model;
    const oq_node *node;
    oq_layer layer;

    oq_status status; /* of a block that cannot be built, which ends the walk; opening a checkpoint rules that out */
    oq_error err;
    size_t next_block, next_layer;
    void *plain_layer;
    oq_graph graph;
} oq_layer_walk;

bool oq_next_layer(oq_layer_walk *walk);

/* Calls `visit` for each of them, until it or the walk fails. */
typedef oq_status oq_layer_visitor(void *context, const oq_node *node, const oq_layer *layer, oq_error *err);
oq_status oq_model_each_layer(const oq_model *model, oq_layer_visitor *visit, void *context, oq_error *err);

/* Whether a tensor belongs to the layers that draft tokens for speculative decoding. They count as outside the blocks.
 */
bool oq_is_draft(const oq_model *model, const char *tensor);

typedef enum { OQ_IN_BLOCK, OQ_OUTSIDE_BLOCKS, OQ_BUFFER } oq_tensor_place;
oq_tensor_place oq_model_place_of(const oq_model *model, const oq_tensor *tensor);

#endif
