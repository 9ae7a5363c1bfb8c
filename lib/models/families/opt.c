/* OPT: LayerNorm, learned positions and ReLU. The 350M model has its norms after the residual sums, and a narrower
 * embedding. */
#include "lib/models/families/list.h"

static void read_config(oq_config config, oq_architecture *model) {
    size_t width = oq_config_size(config, "hidden_size", 768),
           heads = oq_config_size(config, "num_attention_heads", 12);
    oq_config_require_multiple(config, "hidden_size", width, "num_attention_heads", heads);
    model->width = width;
    model->heads = (oq_heads){heads, heads, width / heads};
    model->attention.scale = 1 / sqrtf((float)model->heads.head_size);
    model->mlp_width = oq_config_size(config, "ffn_dim", 3072);
    model->n_blocks = oq_config_blocks(config, oq_config_size(config, "num_hidden_layers", 12));
    model->vocabulary = oq_config_size(config, "vocab_size", 50272);
    model->max_positions = oq_config_size(config, "max_position_embeddings", 2048);
    model->first_position = 2;
    model->embedding_width = oq_config_size(config, "word_embed_proj_dim", width);
    model->norm = (oq_norm_spec){.centered = true, .has_bias = true, .epsilon = 1e-5F};
    model->activation.function = oq_config_activation(config, "activation_function", "relu");
    model->qkv_bias = model->out_bias = model->mlp_bias = oq_config_flag(config, "enable_bias", true);
    model->tied = oq_config_flag(config, "tie_word_embeddings", true);
    model->post_norm = !oq_config_flag(config, "do_layer_norm_before", true);
    model->lacks_final_norm = model->post_norm || oq_config_flag(config, "_remove_final_layer_norm", false);
    if (!oq_config_flag(config, "layer_norm_elementwise_affine", true))
        oq_config_refuse(config, OQ_ERR_UNSUPPORTED,
                         "layer_norm_elementwise_affine is false, but omniq handles only norms that have weights");
}

static oq_value attention(oq_graph *graph, const oq_architecture *model, oq_value x) {
    size_t width = model->width;
    oq_linear_spec qkv = {
        .layers = {{"self_attn.q_proj", width}, {"self_attn.k_proj", width}, {"self_attn.v_proj", width}},
        .has_bias = model->qkv_bias};
    oq_linear_spec out = {.layers = {{"self_attn.out_proj", width}}, .has_bias = model->out_bias};
    return oq_linear(graph, oq_attention(graph, oq_linear(graph, x, qkv), model->heads, model->attention), out);
}

static oq_value mlp(oq_graph *graph, const oq_architecture *model, oq_value x) {
    oq_linear_spec up = {.layers = {{"fc1", model->mlp_width}}, .has_bias = model->mlp_bias};
    oq_linear_spec down = {.layers = {{"fc2", model->width}}, .has_bias = model->mlp_bias};
    return oq_linear(graph, oq_activate(graph, oq_linear(graph, x, up), model->activation, false), down);
}

typedef oq_value sublayer(oq_graph *, const oq_architecture *, oq_value x);

static oq_value add_sublayer(oq_graph *graph, const oq_architecture *model, oq_value stream, const char *norm,
                             sublayer *build) {
    if (!model->post_norm)
        return oq_add_residual(graph, stream, build(graph, model, oq_norm(graph, stream, norm, model->norm)));
    stream = oq_add_residual(graph, stream, build(graph, model, stream));
    return oq_widen(graph, oq_norm(graph, stream, norm, model->norm));
}

static void build_block(oq_graph *graph, const oq_architecture *model) {
    oq_value stream = add_sublayer(graph, model, OQ_BLOCK_INPUT, "self_attn_layer_norm", attention);
    add_sublayer(graph, model, stream, "final_layer_norm", mlp);
}

const oq_family oq_family_opt = {
    .model_type = "opt",
    .class_stem = "OPT",
    .names = {.base = "model.",
              .blocks = "model.decoder.layers",
              .embedding = "model.decoder.embed_tokens",
              .final_norm = "model.decoder.final_layer_norm",
              .head = "lm_head"},
    .positions = "model.decoder.embed_positions",
    .projection_in = "model.decoder.project_in",
    .projection_out = "model.decoder.project_out",
    .read_config = read_config,
    .build_block = build_block,
    .pytorch = {.vllm.limits = OQ_NO_PACKED_HEAD, .gaps = OQ_NO_KV_SCALES_IN_TRANSFORMERS},
    .tokenizer = {.class = "GPT2Tokenizer"},
};
