/* Falcon: LayerNorm, and q, k and v interleaved in one layer. Attention and the MLP run side by side on one norm (7B)
 * or on two (40B), or one after the other (RW, which also has ALiBi in place of RoPE). */
#include "lib/models/family.h"

static void read_layout(oq_config config, oq_architecture *model) {
    bool is_new = oq_config_flag(config, "new_decoder_architecture", false);
    size_t heads = oq_config_size(config, "num_attention_heads", 71);
    size_t norms = oq_config_size(config, "num_ln_in_parallel_attn", is_new ? 2 : 1);
    size_t kv_heads =
        !is_new && oq_config_flag(config, "multi_query", true) ? 1 : oq_config_size(config, "num_kv_heads", heads);
    model->heads = (oq_heads){heads, kv_heads, model->width / heads};
    model->parallel = oq_config_flag(config, "parallel_attn", true);
    model->shared_norm = model->parallel && norms == 1;
    oq_config_require_multiple(config, "hidden_size", model->width, "num_attention_heads", heads);
    oq_config_require_multiple(config, "num_attention_heads", heads, "num_kv_heads", kv_heads);
    if (is_new && !model->parallel)
        oq_config_refuse(config, OQ_ERR_INPUT, "new_decoder_architecture needs parallel_attn");
    if (model->parallel && norms > (is_new ? 2U : 1U))
        oq_config_refuse(config, OQ_ERR_INPUT, "num_ln_in_parallel_attn must be 1, or 2 with new_decoder_architecture");
    if (!is_new && kv_heads != heads && !oq_config_flag(config, "multi_query", true))
        oq_config_refuse(config, OQ_ERR_INPUT,
                         "num_kv_heads must equal num_attention_heads without multi_query or new_decoder_architecture");
}

static void read_config(oq_config config, oq_architecture *model) {
    model->width = oq_config_size(config, "n_embed", oq_config_size(config, "hidden_size", 4544));
    model->mlp_width = oq_config_size(config, "ffn_hidden_size", 4 * model->width);
    model->n_blocks = oq_config_size(config, "num_hidden_layers", 32);
    model->vocabulary = oq_config_size(config, "vocab_size", 65024);
    model->max_positions = oq_config_size(config, "max_position_embeddings", 2048);
    model->norm =
        (oq_norm_spec){.centered = true, .epsilon = (float)oq_config_number(config, "layer_norm_epsilon", 1e-5)};
    model->activation = oq_config_activation(config, "activation", "gelu");
    model->qkv_bias = model->out_bias = model->mlp_bias = oq_config_flag(config, "bias", false);
    model->tied = oq_config_flag(config, "tie_word_embeddings", true);
    read_layout(config, model);
    model->attention.scale = 1 / sqrtf((float)model->heads.head_size);
    model->attention.alibi = oq_config_flag(config, "alibi", false);
    if (!model->attention.alibi)
        oq_read_rope(config, model->heads.head_size, model->max_positions, &model->rope);
}

#define QKV "self_attention.query_key_value"
#define OUT "self_attention.dense"
#define UP "mlp.dense_h_to_4h"

static oq_value attention(oq_graph *graph, const oq_architecture *model, oq_value x) {
    oq_linear_spec qkv = {.layers = {{QKV, oq_qkv_width(model->heads)}},
                          .has_bias = model->qkv_bias,
                          .order = {OQ_BY_KV_HEAD, model->heads}};
    oq_value h = oq_linear(graph, x, qkv);
    if (!model->attention.alibi)
        h = oq_rope(graph, h, model->heads, model->rope.rotary_dim);
    h = oq_attention(graph, h, model->heads, model->attention);
    return oq_linear(graph, h, (oq_linear_spec){.layers = {{OUT, model->width}}, .has_bias = model->out_bias});
}

static oq_value mlp(oq_graph *graph, const oq_architecture *model, oq_value x) {
    oq_linear_spec up = {.layers = {{UP, model->mlp_width}}, .has_bias = model->mlp_bias};
    oq_linear_spec down = {.layers = {{"mlp.dense_4h_to_h", model->width}}, .has_bias = model->mlp_bias};
    return oq_linear(graph, oq_activate(graph, oq_linear(graph, x, up), model->activation, false), down);
}

/* No scale passes through GELU, so there is no site within the MLP. */
static const oq_site_rule shared_norm_sites[] = {
    {OQ_SITE_NORM, "input_layernorm", {QKV, UP}},
    {OQ_SITE_VALUES, QKV, {OUT}},
    {OQ_SITE_QUERY_KEY, QKV, {NULL}},
};
static const oq_site_rule two_norm_sites[] = {
    {OQ_SITE_NORM, "ln_attn", {QKV}},
    {OQ_SITE_VALUES, QKV, {OUT}},
    {OQ_SITE_QUERY_KEY, QKV, {NULL}},
    {OQ_SITE_NORM, "ln_mlp", {UP}},
};
static const oq_site_rule sequential_sites[] = {
    {OQ_SITE_NORM, "input_layernorm", {QKV}},
    {OQ_SITE_VALUES, QKV, {OUT}},
    {OQ_SITE_QUERY_KEY, QKV, {NULL}},
    {OQ_SITE_NORM, "post_attention_layernorm", {UP}},
};

static oq_site_table build_block(oq_graph *graph, const oq_architecture *model, size_t index) {
    (void)index;
    bool two_norms = model->parallel && !model->shared_norm;
    oq_value normed = oq_norm(graph, OQ_BLOCK_INPUT, two_norms ? "ln_attn" : "input_layernorm", model->norm);
    oq_value stream = oq_add_residual(graph, OQ_BLOCK_INPUT, attention(graph, model, normed));
    if (two_norms)
        normed = oq_norm(graph, OQ_BLOCK_INPUT, "ln_mlp", model->norm);
    else if (!model->parallel)
        normed = oq_norm(graph, stream, "post_attention_layernorm", model->norm);
    oq_add_residual(graph, stream, mlp(graph, model, normed));
    if (two_norms)
        return OQ_SITES(two_norm_sites);
    return model->parallel ? OQ_SITES(shared_norm_sites) : OQ_SITES(sequential_sites);
}

const oq_family oq_family_falcon = {
    .model_type = "falcon",
    .class_stem = "Falcon",
    .base = "transformer.",
    .blocks = "transformer.h",
    .embedding = "transformer.word_embeddings",
    .final_norm = "transformer.ln_f",
    .head = "lm_head",
    .buffers = {"inv_freq"},
    .read_config = read_config,
    .build_block = build_block,
};
