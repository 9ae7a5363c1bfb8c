/* GPT-2: pre-norm blocks with LayerNorm, learned positions, and Conv1D layers, which are linears stored transposed. */
#include "lib/models/families/llama_layout.h"

/* transformers takes both the usual keys and GPT-2's own. */
static void read_config(oq_config config, oq_architecture *model) {
    model->width = oq_config_either(config, "hidden_size", "n_embd", 768);
    model->n_blocks = oq_config_blocks(config, oq_config_either(config, "num_hidden_layers", "n_layer", 12));
    model->max_positions = oq_config_either(config, "max_position_embeddings", "n_positions", 1024);
    size_t heads = oq_config_either(config, "num_attention_heads", "n_head", 12);
    model->heads = (oq_heads){heads, heads, model->width / heads};
    model->mlp_width = oq_config_size(config, "n_inner", 4 * model->width);
    model->vocabulary = oq_config_size(config, "vocab_size", 50257);
    model->norm = (oq_norm_spec){
        .centered = true, .has_bias = true, .epsilon = (float)oq_config_number(config, "layer_norm_epsilon", 1e-5)};
    model->activation.function = oq_config_activation(config, "activation_function", "gelu_new");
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

static void build_block(oq_graph *graph, const oq_architecture *model) {
    oq_attention_spec attention = {.scale = model->attention.scale /
                                            (model->scale_by_depth ? (float)(graph->index + 1) : 1)};
    oq_value h = oq_norm(graph, OQ_BLOCK_INPUT, "ln_1", model->norm);
    h = oq_attention(graph, conv1d(graph, h, "attn.c_attn", 3 * model->width), model->heads, attention);
    oq_value stream = oq_add_residual(graph, OQ_BLOCK_INPUT, conv1d(graph, h, "attn.c_proj", model->width));

    h = oq_norm(graph, stream, "ln_2", model->norm);
    h = oq_activate(graph, conv1d(graph, h, "mlp.c_fc", model->mlp_width), model->activation, false);
    oq_add_residual(graph, stream, conv1d(graph, h, "mlp.c_proj", model->width));
}

static const oq_renaming gguf_names[] = {
    {"ln_1", "attn_norm"},
    {"attn.c_attn", "attn_qkv"},
    {"attn.c_proj", "attn_output"},
    {"ln_2", "ffn_norm"},
    {"mlp.c_fc", "ffn_up"},
    {"mlp.c_proj", "ffn_down"},
    {0},
};

static const char *unapplied(const oq_facts *facts) {
    const oq_architecture *a = facts->model;
    bool is_usual = a->attention.scale == 1 / sqrtf((float)a->heads.head_size) && !a->scale_by_depth;
    return is_usual ? NULL : "scale_attn_weights or scale_attn_by_inverse_layer_idx";
}

static const char *unapplied_by_mlx_lm(const oq_facts *facts) {
    return facts->model->mlp_width != 4 * facts->model->width ? "this n_inner" : unapplied(facts);
}

static const char *unapplied_by_vllm(const oq_facts *facts) {
    return json_is_true(json_object_get(facts->config, "reorder_and_upcast_attn")) ? "reorder_and_upcast_attn"
                                                                                   : unapplied(facts);
}

static json_t *mlx_keys(const oq_facts *facts) {
    const oq_architecture *a = facts->model;
    json_t *epsilon = json_object_get(facts->config, "layer_norm_epsilon");
    return json_pack("{s:o, s:o, s:o, s:o, s:o, s:o, s:o}", "n_ctx", oq_json_size(a->max_positions), "n_positions",
                     oq_json_size(a->max_positions), "n_embd", oq_json_size(a->width), "n_head",
                     oq_json_size(a->heads.heads), "n_layer", oq_json_size(a->n_blocks), "vocab_size",
                     oq_json_size(a->vocabulary), "layer_norm_epsilon",
                     json_is_number(epsilon) ? json_copy(epsilon) : json_real(1e-5));
}

const oq_family oq_family_gpt2 = {
    .model_type = "gpt2",
    .class_stem = "GPT2",
    .names = {.base = "transformer.",
              .blocks = "transformer.h",
              .embedding = "transformer.wte",
              .final_norm = "transformer.ln_f",
              .head = "lm_head"},
    .positions = "transformer.wpe",
    .buffers = {".attn.bias", ".attn.masked_bias"},
    .has_conv1d = true,
    .read_config = read_config,
    .build_block = build_block,
    .llama_cpp = {"gpt2", .rules = {OQ_ONLY_GELU, .unapplied = unapplied}, .names = gguf_names},
    .mlx_lm = {true,
               {OQ_ONLY_GELU | OQ_ONLY_TIED, .unapplied = unapplied_by_mlx_lm},
               {"transformer.", "model."},
               .keys = mlx_keys},
    .pytorch = {.vllm.unapplied = unapplied_by_vllm, .gaps = OQ_DEQUANTIZED | OQ_NO_GPTQ_IN_TRANSFORMERS},
    .tokenizer = {.class = "GPT2Tokenizer"},
};
