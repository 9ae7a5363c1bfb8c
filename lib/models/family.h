/* A model family is a few tensor names, a reader for its config, a builder for its block, and what engines make of it.
 * docs/dev/architecture.md shows how to add one. */
#ifndef OQ_MODELS_FAMILY_H
#define OQ_MODELS_FAMILY_H

#include "lib/models/engines.h"
#include "lib/tokenizer/source.h"

typedef struct {
    const char *base; /* a prefix that some checkpoints leave off every name */
    const char *blocks, *embedding, *final_norm, *head;
    oq_renaming renamings[4];
} oq_outer_names;

/* In a model that also takes images or sound. All but the language model is carried over as it is. */
typedef struct oq_wrapper oq_wrapper;

typedef struct {
    const char *model_type;
    const char *class_stem; /* what transformers puts before ForSequenceClassification */
    bool is_unknown;        /* see unknown.h */
    bool is_part;           /* only ever within a wrapper */
    oq_outer_names names;
    const char *answering_base; /* what its class for question answering has in place of the base, if that differs */
    const char *positions;      /* the learned position embedding, if there is one */
    const char *projection_in, *projection_out; /* between the embedding's width and the blocks' */
    const char *buffers[3];                     /* endings of tensors that are not weights, and are skipped */
    bool has_conv1d;                            /* its blocks' linears are of that class, and stored transposed */

    /* transformers holds a block's experts in two tensors. For most families it also loads them one by one. */
    const char *expert_layers[3]; /* gate, up and down */
    enum {
        OQ_FUSED_OR_NOT,
        OQ_ONLY_FUSED,
        OQ_TRANSPOSED,  /* and as [experts, inputs, outputs]; transformers goes by the shape, and so not if it is square
                         */
        OQ_INTERLEAVED, /* and always so, with gate and up in turn */
    } experts_stored;

    void (*read_config)(oq_config, oq_architecture *);
    void (*build_block)(oq_graph *, const oq_architecture *);

    oq_llama_cpp_traits llama_cpp;
    oq_mlx_lm_traits mlx_lm;
    oq_pytorch_traits pytorch;
    oq_tokenizer_traits tokenizer;

    const oq_wrapper *wrapper; /* set in the copy that a wrapped model gets, with the wrapper's names */
} oq_family;

struct oq_wrapper {
    const char *model_type, *class_stem;
    const oq_family *texts[3]; /* that its text_config may name; the first is the usual one */
    oq_outer_names names;
    const char *towers[6]; /* the other modules, by a part of their names */
    bool tied;             /* unless the config says */
    bool ties_by_text;     /* also if its text_config says so, as transformers 4 saved it */
    bool may_be_flat;      /* older configs have no text_config */
    bool lacks_logit_cap;  /* whatever its text_config says */
    bool runs_in_mlx_lm;
};

#endif
