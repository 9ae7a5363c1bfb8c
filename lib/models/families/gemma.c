/* Gemma is Llama with gains stored less 1 and a scaled embedding. Gemma 2 adds a norm after each sublayer, soft caps
 * and sliding windows; Gemma 3 has norms on its heads instead of the cap on scores, and a second RoPE for the windows.
 */
#include "lib/models/families/llama_layout.h"

static void read_shared(oq_config config, oq_architecture *model) {
    model->heads.head_size = 256;
    model->norm.gain_offset = 1;
    model->tied = true;
    oq_read_llama_layout(config, model);
    model->qkv_bias = model->out_bias = oq_config_flag(config, "attention_bias", false);
    model->embedding_scale = (float)sqrt((double)model->width);
    if (oq_config_flag(config, "use_bidirectional_attention", false))
        oq_config_refuse(config, OQ_ERR_UNSUPPORTED,
                         "use_bidirectional_attention is set, but omniq handles only causal attention");
}

/* The first releases say "gelu" but mean its tanh form, and engines read it so. */
static void read_gemma(oq_config config, oq_architecture *model) {
    *model = (oq_architecture){.width = 3072,
                               .mlp_width = 24576,
                               .n_blocks = 28,
                               .vocabulary = 256000,
                               .max_positions = 8192,
                               .heads = {.heads = 16, .kv_heads = 16}};
    read_shared(config, model);
    bool is_gelu = strcmp(oq_config_text(config, "hidden_act", "gelu"), "gelu") == 0;
    model->activation = is_gelu ? OQ_GELU_TANH : oq_config_activation(config, "hidden_act", "gelu");
}

static const oq_architecture later_defaults = {
    .width = 2304, .mlp_width = 9216, .n_blocks = 26, .heads = {.heads = 8, .kv_heads = 4}};

static void read_later(oq_config config, oq_architecture *model) {
    read_shared(config, model);
    model->activation = oq_config_activation(config, "hidden_activation", "gelu_pytorch_tanh");
    model->attention.scale = (float)(1 / sqrt(oq_config_number(config, "query_pre_attn_scalar", 256)));
    oq_read_sliding_window(config, 4096, model);
    oq_read_layer_types(config, model);
}

static void read_gemma2(oq_config config, oq_architecture *model) {
    *model = later_defaults;
    model->vocabulary = 256000;
    model->max_positions = 8192;
    model->sliding.period = 2;
    read_later(config, model);
    model->attention.cap = (float)oq_config_optional_number(config, "attn_logit_softcapping", 50);
    model->logit_cap = (float)oq_config_optional_number(config, "final_logit_softcapping", 30);
}

static void read_gemma3(oq_config config, oq_architecture *model) {
    *model = later_defaults;
    model->vocabulary = 262208;
    model->max_positions = 131072;
    model->sliding.period = oq_config_size(config, "sliding_window_pattern", 6);
    model->rope = (oq_rope_spec){.theta = 1e6, .local_theta = 1e4};
    model->norms_heads = true;
    read_later(config, model);
}

/* transformers applies this cap to a model of text alone. */
static void read_gemma3_text(oq_config config, oq_architecture *model) {
    read_gemma3(config, model);
    model->logit_cap = (float)oq_config_optional_number(config, "final_logit_softcapping", 0);
}

static const oq_site_rule gemma2_sites[] = {OQ_LLAMA_ATTENTION_SITES, OQ_LLAMA_QUERY_KEY_SITE,
                                            OQ_LLAMA_MLP_SITES("pre_feedforward_layernorm")};
static const oq_site_rule gemma3_sites[] = {OQ_LLAMA_ATTENTION_SITES, OQ_LLAMA_MLP_SITES("pre_feedforward_layernorm")};

static oq_site_table build_later(oq_graph *graph, const oq_architecture *model, size_t index) {
    oq_value h = oq_norm(graph, oq_llama_attention(graph, model, index), "post_attention_layernorm", model->norm);
    oq_value stream = oq_add_residual(graph, OQ_BLOCK_INPUT, h);
    h = oq_llama_mlp(graph, model, oq_norm(graph, stream, "pre_feedforward_layernorm", model->norm));
    oq_add_residual(graph, stream, oq_norm(graph, h, "post_feedforward_layernorm", model->norm));
    return model->norms_heads ? OQ_SITES(gemma3_sites) : OQ_SITES(gemma2_sites);
}

const oq_family oq_family_gemma = {
    .model_type = "gemma",
    .class_stem = "Gemma",
    OQ_LLAMA_NAMES,
    .read_config = read_gemma,
    .build_block = oq_llama_block,
};

const oq_family oq_family_gemma2 = {
    .model_type = "gemma2",
    .class_stem = "Gemma2",
    OQ_LLAMA_NAMES,
    .read_config = read_gemma2,
    .build_block = build_later,
};

const oq_family oq_family_gemma3_text = {
    .model_type = "gemma3_text",
    .class_stem = "Gemma3Text",
    OQ_LLAMA_NAMES,
    .read_config = read_gemma3_text,
    .build_block = build_later,
};

/* With a vision tower, which is carried over as it is. */
const oq_family oq_family_gemma3 = {
    .model_type = "gemma3",
    .class_stem = "Gemma3",
    .base = "language_model.",
    .blocks = "language_model.model.layers",
    .embedding = "language_model.model.embed_tokens",
    .final_norm = "language_model.model.norm",
    .head = "language_model.lm_head",
    .renamings = {{"model.language_model.", "language_model.model."},
                  {"lm_head.", "language_model.lm_head."},
                  {"model.vision_tower.", "vision_tower."},
                  {"model.multi_modal_projector.", "multi_modal_projector."}},
    .text_config = "text_config",
    .other_linears = ".*(vision_tower|multi_modal_projector)",
    .read_config = read_gemma3,
    .build_block = build_later,
};
