/* Qwen2 is Llama with biases on q, k and v. Qwen3 has norms on its query and key heads instead, and Qwen3-MoE experts
 * in some or all blocks. */
#include "lib/models/families/llama_layout.h"

static const oq_architecture defaults = {.width = 4096,
                                         .mlp_width = 22016,
                                         .n_blocks = 32,
                                         .vocabulary = 151936,
                                         .max_positions = 32768,
                                         .heads = {.heads = 32, .kv_heads = 32}};

static void read_shared(oq_config config, oq_architecture *model) {
    oq_read_llama_layout(config, model);
    model->activation = oq_config_activation(config, "hidden_act", "silu");
    if (oq_config_flag(config, "use_sliding_window", false))
        oq_read_sliding_window(config, 4096, model);
}

static void read_dense(oq_config config, oq_architecture *model) {
    read_shared(config, model);
    model->sliding.first = oq_config_count(config, "max_window_layers", 28);
    oq_read_layer_types(config, model);
}

static void read_qwen2(oq_config config, oq_architecture *model) {
    *model = defaults;
    read_dense(config, model);
    model->qkv_bias = true;
}

static void read_qwen3(oq_config config, oq_architecture *model) {
    *model = defaults;
    model->heads.head_size = 128;
    read_dense(config, model);
    model->norms_heads = true;
    model->qkv_bias = model->out_bias = oq_config_flag(config, "attention_bias", false);
}

static void read_dense_blocks(oq_config config, oq_architecture *model) {
    const json_t *list = model->dense_blocks = json_object_get(config.object, "mlp_only_layers");
    bool valid = !oq_config_has(config, "mlp_only_layers") || json_is_array(list);
    for (size_t i = 0; i < json_array_size(list); i++)
        valid &= json_is_integer(json_array_get(list, i));
    if (!valid)
        oq_config_refuse(config, OQ_ERR_INPUT, "mlp_only_layers must be a list of layer numbers");
    model->sparse_step = oq_config_size(config, "decoder_sparse_step", 1);
}

static void read_qwen3_moe(oq_config config, oq_architecture *model) {
    *model = defaults;
    model->width = 2048;
    model->mlp_width = 6144;
    model->n_blocks = 24;
    model->heads.kv_heads = 4;
    read_shared(config, model);
    model->norms_heads = true;
    model->qkv_bias = model->out_bias = oq_config_flag(config, "attention_bias", false);
    oq_read_experts(config, (oq_experts){128, 8, oq_config_flag(config, "norm_topk_prob", false)}, model);
    model->expert_width = oq_config_size(config, "moe_intermediate_size", 768);
    read_dense_blocks(config, model);
}

static bool is_dense(const oq_architecture *model, size_t index) {
    for (size_t i = 0; i < json_array_size(model->dense_blocks); i++)
        if (json_integer_value(json_array_get(model->dense_blocks, i)) == (json_int_t)index)
            return true;
    return (index + 1) % model->sparse_step != 0;
}

#define EXPERT "mlp.experts.#."

static const oq_site_rule sparse_sites[] = {
    OQ_LLAMA_ATTENTION_SITES,
    {OQ_SITE_NORM, "post_attention_layernorm", {EXPERT "gate_proj", "mlp.gate"}},
    {OQ_SITE_MLP, EXPERT "gate_proj", {EXPERT "down_proj"}},
};

static oq_site_table build_qwen3_moe(oq_graph *graph, const oq_architecture *model, size_t index) {
    if (is_dense(model, index))
        return oq_llama_block(graph, model, index);
    oq_expert_names names = {"mlp.gate", EXPERT "gate_proj", EXPERT "up_proj", EXPERT "down_proj"};
    oq_llama_sparse_block(graph, model, index, names);
    return OQ_SITES(sparse_sites);
}

const oq_family oq_family_qwen2 = {
    .model_type = "qwen2",
    .class_stem = "Qwen2",
    OQ_LLAMA_NAMES,
    .answering_base = "transformer.",
    .read_config = read_qwen2,
    .build_block = oq_llama_block,
};

const oq_family oq_family_qwen3 = {
    .model_type = "qwen3",
    .class_stem = "Qwen3",
    OQ_LLAMA_NAMES,
    .answering_base = "transformer.",
    .read_config = read_qwen3,
    .build_block = oq_llama_block,
};

const oq_family oq_family_qwen3_moe = {
    .model_type = "qwen3_moe",
    .class_stem = "Qwen3Moe",
    OQ_LLAMA_NAMES,
    .answering_base = "transformer.",
    .expert_layers = {"gate_proj", "up_proj", "down_proj"},
    .read_config = read_qwen3_moe,
    .build_block = build_qwen3_moe,
};
