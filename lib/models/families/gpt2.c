/* GPT-2: pre-norm blocks with LayerNorm, learned positions, and Conv1D layers, which are linears stored transposed. */
#include "lib/models/family.h"

/* transformers takes both GPT-2's own key and the usual one. */
static size_t size_by_either(oq_config config, const char *own, const char *usual, size_t fallback) {
    return oq_config_size(config, usual, oq_config_size(config, own, fallback));
}

static void read_config(oq_config config, oq_architecture *model) {
    model->width = size_by_either(config, "n_embd", "hidden_size", 768);
    model->n_blocks = size_by_either(config, "n_layer", "num_hidden_layers", 12);
    model->max_positions = size_by_either(config, "n_positions", "max_position_embeddings", 1024);
    size_t heads = size_by_either(config, "n_head", "num_attention_heads", 12);
    model->heads = (oq_heads){heads, heads, model->width / heads};
    model->mlp_width = oq_config_size(config, "n_inner", 4 * model->width);
    model->vocabulary = oq_config_size(config, "vocab_size", 50257);
    model->norm =
        (oq_norm_spec){.centered = true, .epsilon = (float)oq_config_number(config, "layer_norm_epsilon", 1e-5)};
    model->activation = oq_config_activation(config, "activation_function", "gelu_new");
    model->tied = oq_config_flag(config, "tie_word_embeddings", true);
    model->attention.scale =
        oq_config_flag(config, "scale_attn_weights", true) ? 1 / sqrtf((float)model->heads.head_size) : 1;
    model->scale_by_depth = oq_config_flag(config, "scale_attn_by_inverse_layer_idx", false);
    oq_config_require_multiple(config, "n_embd", model->width, "n_head", heads);
    if (oq_config_flag(config, "add_cross_attention", false))
        oq_config_refuse(config, OQ_ERR_UNSUPPORTED,
                         "add_cross_attention is set, but omniq handles decoder-only models");
}

static oq_value conv1d(oq_graph *graph, oq_value x, const char *name, size_t outputs) {
    return oq_linear(graph, x, (oq_linear_spec){.layers = {{name, outputs}}, .has_bias = true, .transposed = true});
}

/* No scale passes through GELU, so there is no site before mlp.c_proj. */
static const oq_site_rule sites[] = {
    {OQ_SITE_NORM, "ln_1", {"attn.c_attn"}},
    {OQ_SITE_VALUES, "attn.c_attn", {"attn.c_proj"}},
    {OQ_SITE_QUERY_KEY, "attn.c_attn", {NULL}},
    {OQ_SITE_NORM, "ln_2", {"mlp.c_fc"}},
};

static oq_site_table build_block(oq_graph *graph, const oq_architecture *model, size_t index) {
    oq_attention_spec attention = {.scale = model->attention.scale / (model->scale_by_depth ? (float)(index + 1) : 1)};
    oq_value h = oq_norm(graph, OQ_BLOCK_INPUT, "ln_1", model->norm);
    h = oq_attention(graph, conv1d(graph, h, "attn.c_attn", 3 * model->width), model->heads, attention);
    oq_value stream = oq_add_residual(graph, OQ_BLOCK_INPUT, conv1d(graph, h, "attn.c_proj", model->width));

    h = oq_norm(graph, stream, "ln_2", model->norm);
    h = oq_activate(graph, conv1d(graph, h, "mlp.c_fc", model->mlp_width), model->activation, false);
    oq_add_residual(graph, stream, conv1d(graph, h, "mlp.c_proj", model->width));
    return OQ_SITES(sites);
}

const oq_family oq_family_gpt2 = {
    .model_type = "gpt2",
    .class_stem = "GPT2",
    .base = "transformer.",
    .blocks = "transformer.h",
    .embedding = "transformer.wte",
    .positions = "transformer.wpe",
    .final_norm = "transformer.ln_f",
    .head = "lm_head",
    .buffers = {".attn.bias", ".attn.masked_bias"},
    .read_config = read_config,
    .build_block = build_block,
};
