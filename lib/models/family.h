/* A model family is a few tensor names, a reader for its config, a builder for its block and a table of LET sites.
 * docs/families.md shows how to add one. */
#ifndef OQ_MODELS_FAMILY_H
#define OQ_MODELS_FAMILY_H

#include "lib/graph/builder.h"
#include "lib/models/rope.h"

/* The blocks whose attention has a sliding window. */
typedef struct {
    const json_t *types; /* optional: the config's layer_types, which overrule the rest */
    size_t first;
    size_t period; /* unless 0, every period-th block sees everything */
} oq_sliding_blocks;

typedef struct {
    size_t width, mlp_width, n_blocks, vocabulary, max_positions;
    oq_norm_spec norm;
    oq_activation activation;
    bool qkv_bias, out_bias, mlp_bias;

    oq_heads heads;
    oq_attention_spec attention;
    oq_sliding_blocks sliding;
    oq_rope_spec rope;

    oq_experts experts;
    size_t expert_width;

    /* Outside the blocks. */
    bool tied; /* the head is the embedding */
    bool lacks_final_norm;
    size_t embedding_width; /* left at 0, it becomes `width`; any other needs the family's projections */
    size_t first_position;  /* the row of the learned positions that position 0 reads */
    float embedding_scale;  /* left at 0, it becomes 1 */
    float logit_cap;

    /* Only a family's own builder reads these. */
    bool scale_by_depth, norms_heads, post_norm, parallel, shared_norm;
    const json_t *dense_blocks;
    size_t sparse_step;
} oq_architecture;

/* An older or newer spelling in a tensor's name. One that starts with a dot is found anywhere, others at the start. */
typedef struct {
    const char *from, *to;
} oq_renaming;

typedef struct {
    const char *model_type;
    const char *class_stem;     /* what transformers puts before ForSequenceClassification */
    const char *base;           /* a prefix that some checkpoints leave off every name */
    const char *answering_base; /* what its class for question answering has in place of that, if it differs */
    const char *blocks, *embedding, *final_norm, *head;
    const char *positions;                      /* the learned position embedding, if there is one */
    const char *projection_in, *projection_out; /* between the embedding's width and the blocks' */
    const char *buffers[3];                     /* endings of tensors that are not weights, and are skipped */
    oq_renaming renamings[4];
    const char *expert_layers[3]; /* gate, up and down, for splitting experts that are stored as one tensor */

    /* In a model that also takes images: the key of the language model's config, and a regex for the other layers. */
    const char *text_config, *other_linears;

    void (*read_config)(oq_config, oq_architecture *);
    oq_site_table (*build_block)(oq_graph *, const oq_architecture *, size_t index);
} oq_family;

extern const oq_family oq_family_falcon, oq_family_gemma, oq_family_gemma2, oq_family_gemma3, oq_family_gemma3_text,
    oq_family_gpt2, oq_family_llama, oq_family_mistral, oq_family_mixtral, oq_family_opt, oq_family_phi3,
    oq_family_qwen2, oq_family_qwen3, oq_family_qwen3_moe;

#endif
