/* GLM-4 has a norm after each sublayer, gate and up in one layer, and RoPE on neighbours in half of each head. GLM-4.5,
 * the MoE, has Llama's block with DeepSeek's experts. */
#include "lib/models/families/llama_layout.h"

static void read_glm4(oq_config config, oq_architecture *model) {
    *model = (oq_architecture){.width = 4096,
                               .mlp_width = 13696,
                               .n_blocks = 40,
                               .vocabulary = 151552,
                               .max_positions = 131072,
                               .heads = {.heads = 32, .kv_heads = 2, .head_size = 128},
                               .norm.epsilon = 1.5625e-7F,
                               .rope.share = 0.5,
                               .pairs_neighbours = true};
    oq_read_llama_layout(config, model);
    model->qkv_bias = oq_config_flag(config, "attention_bias", true);
}

static void build_glm4(oq_graph *graph, const oq_architecture *model) {
    static const oq_layout layout = {.attention_post_norm = "post_self_attn_layernorm",
                                     .mlp_post_norm = "post_mlp_layernorm",
                                     .mlp = {"mlp.gate_up_proj", NULL, "mlp.down_proj"}};
    oq_build_block(graph, model, &layout);
}

static const oq_renaming glm4_names[] = {
    {"post_self_attn_layernorm", "post_attention_norm"}, {"post_mlp_layernorm", "post_ffw_norm"}, {0}};

const oq_family oq_family_glm4 = {
    .model_type = "glm4",
    .class_stem = "Glm4",
    OQ_LLAMA_NAMES,
    .read_config = read_glm4,
    .build_block = build_glm4,
    .llama_cpp = {"glm4", .rules.limits = OQ_ONLY_SILU, .names = glm4_names},
    .mlx_lm = {true, .rules.limits = OQ_ONLY_SILU | OQ_ONLY_UNTIED | OQ_NO_ROPE_SCALING},
    .pytorch = {.vllm.limits = OQ_ONLY_SILU,
                .gaps = OQ_NOT_IN_GPTQMODEL,
                .aliases = {{".gate_up_proj", ".gate_proj"}, {".gate_up_proj", ".up_proj"}}},
    .tokenizer = {.overrules = true},
};

static void read_moe(oq_config config, oq_architecture *model) {
    *model = (oq_architecture){.width = 4096,
                               .mlp_width = 10944,
                               .n_blocks = 46,
                               .vocabulary = 151552,
                               .max_positions = 131072,
                               .heads = {.heads = 96, .kv_heads = 8},
                               .norm.epsilon = 1e-5F,
                               .rope.share = 0.5,
                               .experts = {128, 8, .scoring = {true, 1, 1, 1}},
                               .expert_width = 1408};
    oq_read_llama_layout(config, model);
    model->qkv_bias = oq_config_flag(config, "attention_bias", false);
    model->qk_norm = oq_config_flag(config, "use_qk_norm", false) ? OQ_NORMS_EACH_HEAD : OQ_NO_QK_NORM;
    oq_read_deepseek_experts(config, 1, model);
}

static void build_moe(oq_graph *graph, const oq_architecture *model) {
    oq_build_block(graph, model, &(oq_layout){OQ_DEEPSEEK_LAYOUT});
}

static int restore_moe(oq_gguf_contents file, json_t *config) {
    return oq_restore_deepseek_experts(file, config) |
           json_object_set_new(config, "use_qk_norm",
                               json_boolean(oq_tensor_set_find(file.tensors, "blk.0.attn_q_norm.weight")));
}

static json_t *moe_keys(const oq_facts *facts) {
    json_t *keys = oq_deepseek_expert_keys(facts);
    return oq_json_unless(json_object_set_new(keys, "use_qk_norm", json_boolean(facts->model->qk_norm)), keys);
}

const oq_family oq_family_glm4_moe = {
    .model_type = "glm4_moe",
    .class_stem = "Glm4Moe",
    OQ_LLAMA_NAMES,
    OQ_USUAL_EXPERTS,
    .read_config = read_moe,
    .build_block = build_moe,
    .llama_cpp = {"glm4moe", .rules.limits = OQ_ONLY_SILU, .names = oq_sandwich_names,
                  .describe = oq_describe_deepseek_experts, .restore = restore_moe},
    .mlx_lm = {true, .rules.limits = OQ_ONLY_SILU | OQ_ONLY_UNTIED | OQ_NO_ROPE_SCALING, .keys = moe_keys},
    .pytorch = {.vllm.limits = OQ_ONLY_SILU, .gaps = OQ_NOT_IN_GPTQMODEL},
    .tokenizer = {.overrules = true},
};
