#include "lib/formats/gguf/names.h"

#include <stdio.h>

/* The first family of an architecture is the one that it is read as. */
static const struct {
    const oq_family *family;
    const char *architecture;
} architectures[] = {
    {&oq_family_llama, "llama"},   {&oq_family_mistral, "llama"}, {&oq_family_mixtral, "llama"},
    {&oq_family_qwen2, "qwen2"},   {&oq_family_qwen3, "qwen3"},   {&oq_family_qwen3_moe, "qwen3moe"},
    {&oq_family_gemma, "gemma"},   {&oq_family_gemma2, "gemma2"}, {&oq_family_gemma3_text, "gemma3"},
    {&oq_family_gemma3, "gemma3"}, {&oq_family_phi3, "phi3"},     {&oq_family_gpt2, "gpt2"},
    {&oq_family_falcon, "falcon"},
};

const char *oq_gguf_architecture(const oq_family *family) {
    for (size_t i = 0; i < OQ_COUNT(architectures); i++)
        if (architectures[i].family == family)
            return architectures[i].architecture;
    return NULL;
}

const oq_family *oq_gguf_family(const char *architecture, bool has_experts) {
    for (size_t i = 0; i < OQ_COUNT(architectures); i++)
        if (strcmp(architectures[i].architecture, architecture) == 0 &&
            (architectures[i].family->expert_layers[0] != NULL) == has_experts)
            return architectures[i].family;
    return NULL;
}

static const struct {
    const char *name, *roles[4];
} layers[] = {
    {"token_embd", {"embedding"}},
    {"position_embd", {"positions"}},
    {"output_norm", {"final norm"}},
    {"output", {"head"}},
    {"attn_norm", {"input_layernorm", "ln_1", "ln_mlp"}},
    {"attn_norm_2", {"ln_attn"}},
    {"attn_q", {"self_attn.q_proj"}},
    {"attn_k", {"self_attn.k_proj"}},
    {"attn_v", {"self_attn.v_proj"}},
    {"attn_qkv", {"self_attn.qkv_proj", "attn.c_attn", "self_attention.query_key_value"}},
    {"attn_q_norm", {"self_attn.q_norm"}},
    {"attn_k_norm", {"self_attn.k_norm"}},
    {"attn_output", {"self_attn.o_proj", "attn.c_proj", "self_attention.dense"}},
    {"ffn_norm", {"post_attention_layernorm", "pre_feedforward_layernorm", "ln_2"}},
    {"ffn_gate", {"mlp.gate_proj"}},
    {"ffn_up", {"mlp.up_proj", "mlp.gate_up_proj", "mlp.c_fc", "mlp.dense_h_to_4h"}},
    {"ffn_down", {"mlp.down_proj", "mlp.c_proj", "mlp.dense_4h_to_h"}},
    {"post_ffw_norm", {"post_feedforward_layernorm"}},
    {"ffn_gate_inp", {"mlp.gate", "block_sparse_moe.gate"}},
    {"ffn_gate_exps", {"mlp.experts.#.gate_proj", "block_sparse_moe.experts.#.w1"}},
    {"ffn_up_exps", {"mlp.experts.#.up_proj", "block_sparse_moe.experts.#.w3"}},
    {"ffn_down_exps", {"mlp.experts.#.down_proj", "block_sparse_moe.experts.#.w2"}},
};

static bool is_architecture(const oq_model *model, const char *name) {
    const char *own = oq_gguf_architecture(model->family);
    return own && strcmp(own, name) == 0;
}

const char *oq_gguf_role(const oq_model *model, const oq_layer *layer) {
    if (strcmp(layer->role, "post_attention_layernorm") == 0 &&
        (is_architecture(model, "gemma2") || is_architecture(model, "gemma3")))
        return "post_attention_norm";
    for (size_t i = 0; i < OQ_COUNT(layers); i++)
        for (size_t k = 0; k < OQ_COUNT(layers[i].roles) && layers[i].roles[k]; k++)
            if (strcmp(layer->role, layers[i].roles[k]) == 0)
                return layers[i].name;
    return layer->role;
}

void oq_gguf_as_stored(const oq_model *model, oq_layer *layer) {
    const char *role = oq_gguf_role(model, layer);
    if (layer->block == OQ_NO_BLOCK)
        snprintf(layer->name, sizeof layer->name, "%s", role);
    else
        snprintf(layer->name, sizeof layer->name, "blk.%zu.%s", layer->block, role);
    bool paired = is_architecture(model, "llama") && (strcmp(role, "attn_q") == 0 || strcmp(role, "attn_k") == 0);
    layer->order = (oq_row_order){paired ? OQ_BY_ROTARY_PAIR : OQ_BLOCK_ORDER, model->architecture.heads};
    layer->transposed = false;
    layer->stacked = layer->is_expert;
}
