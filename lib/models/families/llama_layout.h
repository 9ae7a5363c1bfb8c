/* The parts shared by the families that descend from Llama. */
#ifndef OQ_MODELS_FAMILIES_LLAMA_LAYOUT_H
#define OQ_MODELS_FAMILIES_LLAMA_LAYOUT_H

#include "lib/models/family.h"

#define OQ_LLAMA_NAMES                                                                                                 \
    .base = "model.", .blocks = "model.layers", .embedding = "model.embed_tokens", .final_norm = "model.norm",         \
    .head = "lm_head", .buffers = {"rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached"}

/* clang-format off */
#define OQ_LLAMA_ATTENTION_SITES                                                                                       \
    {OQ_SITE_NORM, "input_layernorm", {"self_attn.q_proj"}}, {OQ_SITE_VALUES, "self_attn.q_proj", {"self_attn.o_proj"}}
#define OQ_LLAMA_QUERY_KEY_SITE {OQ_SITE_QUERY_KEY, "self_attn.q_proj", {NULL}}
#define OQ_LLAMA_MLP_SITES(norm)                                                                                       \
    {OQ_SITE_NORM, norm, {"mlp.gate_proj"}}, {OQ_SITE_MLP, "mlp.gate_proj", {"mlp.down_proj"}}
/* clang-format on */

/* Reads the keys that all have. What `model` holds are the defaults; there, 0 stands for as many KV heads as heads, a
 * head size that fills the width, and Llama's epsilon and RoPE base. The activation is the caller's to read. */
void oq_read_llama_layout(oq_config config, oq_architecture *model);

/* Reads sliding_window, where null means none. */
void oq_read_sliding_window(oq_config config, size_t fallback, oq_architecture *model);
void oq_read_layer_types(oq_config config, oq_architecture *model);
void oq_read_experts(oq_config config, oq_experts fallback, oq_architecture *model);

/* From the stacked queries, keys and values to the output projection's result. */
oq_value oq_llama_attend(oq_graph *graph, const oq_architecture *model, size_t index, oq_value qkv);

/* The same, from the block's input. */
oq_value oq_llama_attention(oq_graph *graph, const oq_architecture *model, size_t index);

oq_value oq_llama_mlp(oq_graph *graph, const oq_architecture *model, oq_value x);

typedef struct {
    const char *router, *gate, *up, *down;
} oq_expert_names;

/* Llama's whole block, with experts in place of the MLP. */
void oq_llama_sparse_block(oq_graph *graph, const oq_architecture *model, size_t index, oq_expert_names names);

/* And as it is. */
oq_site_table oq_llama_block(oq_graph *graph, const oq_architecture *model, size_t index);

#endif
