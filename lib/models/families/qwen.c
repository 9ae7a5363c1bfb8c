/* Qwen2 is Llama with biases on q, k and v. Qwen3 has norms on its query and key heads instead. Their MoE models have
 * experts in some or all blocks, and Qwen2's a shared one too. On text, the VL models are the same. */
#include "lib/models/families/llama_layout.h"

static const oq_architecture defaults = {.width = 4096,
                                         .mlp_width = 22016,
                                         .n_blocks = 32,
                                         .vocabulary = 151936,
                                         .max_positions = 32768,
                                         .heads = {.heads = 32, .kv_heads = 32}};

static void read_shared(oq_config config, oq_architecture *model) {
    oq_read_llama_layout(config, model);
    if (oq_config_flag(config, "use_sliding_window", false))
        oq_read_sliding_window(config, 4096, 0, model);
}

static void read_dense(oq_config config, size_t full_blocks, oq_architecture *model) {
    read_shared(config, model);
    full_blocks = oq_config_count(config, "max_window_layers", full_blocks);
    for (size_t i = 0; i < full_blocks && i < model->n_blocks; i++)
        model->blocks[i] = 0;
    oq_read_layer_types(config, NULL, model);
}

/* ---- Qwen2 ---- */

static void read_qwen2(oq_config config, oq_architecture *model) {
    *model = defaults;
    read_dense(config, 28, model);
    model->qkv_bias = true;
}

#define QWEN2_LIMITS (OQ_ONLY_SILU | OQ_HEADS_FILL_WIDTH)

const oq_family oq_family_qwen2 = {
    .model_type = "qwen2",
    .class_stem = "Qwen2",
    OQ_LLAMA_NAMES,
    .answering_base = "transformer.",
    .read_config = read_qwen2,
    .build_block = oq_llama_block,
    .llama_cpp = {"qwen2", .rules.limits = QWEN2_LIMITS},
    .mlx_lm = {true, .rules.limits = QWEN2_LIMITS},
    .tokenizer = {.class = "Qwen2Tokenizer", .overrules = true},
};

static void read_qwen2_moe(oq_config config, oq_architecture *model) {
    *model = (oq_architecture){.width = 2048,
                               .mlp_width = 5632,
                               .n_blocks = 24,
                               .vocabulary = 151936,
                               .max_positions = 32768,
                               .heads = {.heads = 16, .kv_heads = 16}};
    read_shared(config, model);
    for (size_t i = 0, end = oq_config_count(config, "max_window_layers", 28); i < model->n_blocks; i++)
        model->blocks[i] = i % 2 == 0 && i < end ? model->blocks[i] : 0;
    oq_read_layer_types(config, NULL, model);
    model->qkv_bias = oq_config_flag(config, "qkv_bias", true);
    oq_read_experts(config, (oq_experts){60, 4, .normalize = oq_config_flag(config, "norm_topk_prob", false)}, model);
    model->expert_width = oq_config_size(config, "moe_intermediate_size", 1408);
    model->shared_width = oq_config_size(config, "shared_expert_intermediate_size", 5632);
    oq_read_dense_blocks(config, model);
}

static void build_qwen2_moe(oq_graph *graph, const oq_architecture *model) {
    oq_build_block(graph, model, &(oq_layout){OQ_QWEN_SHARED_EXPERT});
}

static const char *qwen2_moe_unapplied(const oq_facts *facts) {
    return facts->model->experts.normalize ? "norm_topk_prob: true" : facts->model->qkv_bias ? NULL : "qkv_bias: false";
}

static int restore_qwen2_moe(oq_gguf_contents file, json_t *config) {
    (void)file;
    return json_object_set_new(config, "norm_topk_prob", json_false());
}

#define QWEN2_MOE_LIMITS (QWEN2_LIMITS | OQ_ONLY_SPARSE | OQ_ONLY_UNTIED)

const oq_family oq_family_qwen2_moe = {
    .model_type = "qwen2_moe",
    .class_stem = "Qwen2Moe",
    OQ_LLAMA_NAMES,
    OQ_USUAL_EXPERTS,
    .read_config = read_qwen2_moe,
    .build_block = build_qwen2_moe,
    .llama_cpp = {"qwen2moe", .rules = {QWEN2_MOE_LIMITS, .unapplied = qwen2_moe_unapplied},
                  .restore = restore_qwen2_moe},
    .mlx_lm = {true,
               {QWEN2_MOE_LIMITS | OQ_NO_ROPE_SCALING, .unapplied = qwen2_moe_unapplied},
               .packs_routers = true,
               .keys = oq_qwen_expert_keys},
    .pytorch.vllm.limits = OQ_ONLY_SILU,
    .tokenizer = {.class = "Qwen2Tokenizer"},
};

static void read_qwen2_vl(oq_config config, oq_architecture *model) {
    *model = (oq_architecture){.width = 8192,
                               .mlp_width = 29568,
                               .n_blocks = 80,
                               .vocabulary = 152064,
                               .max_positions = 32768,
                               .heads = {.heads = 64, .kv_heads = 8},
                               .norm.epsilon = 1e-5F,
                               .rope.theta = 1e6};
    read_dense(config, 80, model);
    model->qkv_bias = true;
}

static int describe_qwen2_vl(const oq_facts *facts, json_t *keys) {
    return oq_describe_sections(facts, (size_t[]){16, 24, 24}, keys);
}

const oq_family oq_family_qwen2_5_vl_text = {
    .model_type = "qwen2_5_vl_text",
    .is_part = true,
    OQ_LLAMA_NAMES,
    .read_config = read_qwen2_vl,
    .build_block = oq_llama_block,
    .llama_cpp = {"qwen2vl", .rules.limits = QWEN2_LIMITS, .describe = describe_qwen2_vl},
    .mlx_lm.rules.limits = QWEN2_LIMITS,
    .tokenizer = {.class = "Qwen2Tokenizer"},
};

const oq_wrapper oq_wrapper_qwen2_5_vl = {
    .model_type = "qwen2_5_vl",
    .class_stem = "Qwen2_5_VL",
    .texts = {&oq_family_qwen2_5_vl_text},
    .names = {OQ_LLAMA_OUTER, .final_norm = "model.norm",
              .renamings = {{"model.language_model.", "model."}, {"model.visual.", "visual."}}},
    .towers = {"visual"},
    .ties_by_text = true,
    .may_be_flat = true,
    .runs_in_mlx_lm = true,
};

/* ---- Qwen3 ---- */

static void read_qwen3(oq_config config, oq_architecture *model) {
    *model = defaults;
    model->heads.head_size = 128;
    model->qk_norm = OQ_NORMS_EACH_HEAD;
    read_dense(config, 28, model);
    oq_read_attention_bias(config, model);
}

const oq_family oq_family_qwen3 = {
    .model_type = "qwen3",
    .class_stem = "Qwen3",
    OQ_LLAMA_NAMES,
    .answering_base = "transformer.",
    .read_config = read_qwen3,
    .build_block = oq_llama_block,
    .llama_cpp = {"qwen3", .rules.limits = OQ_AS_MISTRAL},
    .mlx_lm = {true, .rules.limits = OQ_AS_MISTRAL},
    .pytorch.vllm.limits = OQ_ONLY_SILU,
    .tokenizer = {.class = "Qwen2Tokenizer"},
};

static void read_sparse(oq_config config, oq_experts experts, size_t expert_width, oq_architecture *model) {
    model->qk_norm = OQ_NORMS_EACH_HEAD;
    oq_read_attention_bias(config, model);
    oq_read_experts(config, experts, model);
    model->expert_width = oq_config_size(config, "moe_intermediate_size", expert_width);
    oq_read_dense_blocks(config, model);
}

static void read_qwen3_moe(oq_config config, oq_architecture *model) {
    *model = (oq_architecture){.width = 2048,
                               .mlp_width = 6144,
                               .n_blocks = 24,
                               .vocabulary = 151936,
                               .max_positions = 32768,
                               .heads = {.heads = 32, .kv_heads = 4}};
    read_shared(config, model);
    read_sparse(config, (oq_experts){128, 8, .normalize = oq_config_flag(config, "norm_topk_prob", false)}, 768, model);
}

#define SPARSE_LIMITS (OQ_AS_MISTRAL | OQ_ONLY_NORMALIZED | OQ_ONLY_SPARSE)
#define SPARSE_IN_MLX_LM                                                                                               \
    .rules.limits = OQ_AS_MISTRAL | OQ_NO_ROPE_SCALING, .packs_routers = true, .keys = oq_qwen_expert_keys

const oq_family oq_family_qwen3_moe = {
    .model_type = "qwen3_moe",
    .class_stem = "Qwen3Moe",
    OQ_LLAMA_NAMES,
    .answering_base = "transformer.",
    OQ_USUAL_EXPERTS,
    .read_config = read_qwen3_moe,
    .build_block = oq_llama_block,
    .llama_cpp = {"qwen3moe", .rules.limits = SPARSE_LIMITS},
    .mlx_lm = {true, SPARSE_IN_MLX_LM},
    .pytorch.vllm.limits = OQ_ONLY_SILU,
    .tokenizer = {.class = "Qwen2Tokenizer"},
};

static void read_qwen3_vl(oq_config config, oq_architecture *model) {
    *model = (oq_architecture){.width = 4096,
                               .mlp_width = 22016,
                               .n_blocks = 32,
                               .vocabulary = 151936,
                               .max_positions = 128000,
                               .heads = {.heads = 32, .kv_heads = 32, .head_size = 128},
                               .rope.theta = 5e5,
                               .qk_norm = OQ_NORMS_EACH_HEAD};
    oq_read_llama_layout(config, model);
    oq_read_attention_bias(config, model);
}

static void read_qwen3_vl_moe(oq_config config, oq_architecture *model) {
    *model = (oq_architecture){.width = 2048,
                               .mlp_width = 5632,
                               .n_blocks = 24,
                               .vocabulary = 151936,
                               .max_positions = 128000,
                               .heads = {.heads = 16, .kv_heads = 16},
                               .rope.theta = 5e5};
    oq_read_llama_layout(config, model);
    read_sparse(config, (oq_experts){60, 4, .normalize = true}, 1408, model);
}

/* llama.cpp makes room for the image features that enter the first blocks. */
static int describe_qwen3_vl(const oq_facts *facts, json_t *keys) {
    const json_t *taps = json_object_get(json_object_get(facts->config, "vision_config"), "deepstack_visual_indexes");
    return oq_describe_sections(facts, (size_t[]){24, 20, 20}, keys) |
           json_object_set_new(keys, "n_deepstack_layers", oq_json_size(taps ? json_array_size(taps) : 3));
}

const oq_family oq_family_qwen3_vl_text = {
    .model_type = "qwen3_vl_text",
    .is_part = true,
    OQ_LLAMA_NAMES,
    .read_config = read_qwen3_vl,
    .build_block = oq_llama_block,
    .llama_cpp = {"qwen3vl", .rules.limits = OQ_AS_MISTRAL, .describe = describe_qwen3_vl},
    .mlx_lm.rules.limits = OQ_AS_MISTRAL,
    .pytorch.vllm.limits = OQ_ONLY_SILU,
    .tokenizer = {.class = "Qwen2Tokenizer"},
};

static int complete_qwen3_vl_moe(const oq_facts *facts, json_t *config) {
    (void)facts;
    return json_object_set_new(config, "norm_topk_prob", json_true());
}

const oq_family oq_family_qwen3_vl_moe_text = {
    .model_type = "qwen3_vl_moe_text",
    .is_part = true,
    OQ_LLAMA_NAMES,
    OQ_USUAL_EXPERTS,
    .experts_stored = OQ_TRANSPOSED,
    .read_config = read_qwen3_vl_moe,
    .build_block = oq_llama_block,
    .llama_cpp = {"qwen3vlmoe", .rules.limits = SPARSE_LIMITS, .describe = describe_qwen3_vl},
    .mlx_lm = {SPARSE_IN_MLX_LM},
    .pytorch = {.vllm.limits = OQ_ONLY_SILU, .complete = complete_qwen3_vl_moe},
    .tokenizer = {.class = "Qwen2Tokenizer"},
};

const oq_wrapper oq_wrapper_qwen3_vl = {
    .model_type = "qwen3_vl",
    .class_stem = "Qwen3VL",
    .texts = {&oq_family_qwen3_vl_text},
    OQ_NESTED_NAMES,
    .towers = {"visual"},
    .runs_in_mlx_lm = true,
};

const oq_wrapper oq_wrapper_qwen3_vl_moe = {
    .model_type = "qwen3_vl_moe",
    .class_stem = "Qwen3VLMoe",
    .texts = {&oq_family_qwen3_vl_moe_text},
    OQ_NESTED_NAMES,
    .towers = {"visual"},
    .runs_in_mlx_lm = true,
};
