/* Mistral is Llama with a sliding window, which Ministral has in only some blocks. Ministral 3 scales the queries of
 * far positions. Mixtral has experts in place of the MLP. */
#include "lib/models/families/llama_layout.h"

static const oq_architecture defaults = {.width = 4096,
                                         .mlp_width = 14336,
                                         .n_blocks = 32,
                                         .vocabulary = 32000,
                                         .max_positions = 131072,
                                         .heads = {.heads = 32, .kv_heads = 8}};

static void read_mistral(oq_config config, oq_architecture *model) {
    *model = defaults;
    oq_read_llama_layout(config, model);
    oq_read_sliding_window(config, 4096, 0, model);
    oq_read_layer_types(config, NULL, model);
}

/* mlx-lm runs it as its Llama, which reads layer_types. */
static json_t *mistral_keys(const oq_facts *facts) {
    const oq_architecture *a = facts->model;
    return json_pack("{s:o?}", "sliding_window",
                     oq_count_blocks(a, OQ_SLIDES) ? oq_json_size(a->attention.sliding_window) : NULL);
}

#define IN_LLAMA_CPP(all_limits)                                                                                       \
    "llama", .rules.limits = (all_limits), .pairs_neighbours = true, .rope_factors = OQ_ANY_FACTORS

const oq_family oq_family_mistral = {
    .model_type = "mistral",
    .class_stem = "Mistral",
    OQ_LLAMA_NAMES,
    .read_config = read_mistral,
    .build_block = oq_llama_block,
    .llama_cpp = {IN_LLAMA_CPP(OQ_AS_MISTRAL), .is_alias = true},
    .mlx_lm = {true, {OQ_AS_MISTRAL, .windows = OQ_MIXED_WINDOWS}, .keys = mistral_keys},
    .pytorch.vllm.limits = OQ_ONLY_SILU,
    .tokenizer = {.overrules = true},
};

const oq_family oq_family_ministral = {
    .model_type = "ministral",
    .class_stem = "Ministral",
    OQ_LLAMA_NAMES,
    .read_config = read_mistral,
    .build_block = oq_llama_block,
    .llama_cpp = {IN_LLAMA_CPP(OQ_AS_MISTRAL), .is_alias = true},
    .pytorch.gaps = OQ_NOT_IN_GPTQMODEL,
    .tokenizer = {.overrules = true},
};

static void read_ministral3(oq_config config, oq_architecture *model) {
    *model = (oq_architecture){.width = 4096,
                               .mlp_width = 14336,
                               .n_blocks = 34,
                               .vocabulary = 131072,
                               .max_positions = 262144,
                               .heads = {.heads = 32, .kv_heads = 8, .head_size = 128},
                               .norm.epsilon = 1e-5F,
                               .rope.scales_queries = true};
    if (!oq_config_has(config, "rope_scaling"))
        oq_config_supply(config, "rope_parameters",
                         json_pack("{s:s, s:f, s:f, s:i, s:f, s:f, s:f}", "rope_type", "yarn", "rope_theta", 1e6,
                                   "factor", 16.0, "original_max_position_embeddings", 16384, "mscale", 1.0,
                                   "mscale_all_dim", 1.0, "llama_4_scaling_beta", 0.1));
    oq_read_llama_layout(config, model);
    oq_read_sliding_window(config, 0, 0, model);
}

static int describe_ministral3(const oq_facts *facts, json_t *keys) {
    return json_object_update_new(keys, json_pack("{s:f, s:I}", "attention.temperature_scale",
                                                  oq_rope_setting(facts->rope, "llama_4_scaling_beta", 0),
                                                  "rope.scaling.original_context_length",
                                                  (json_int_t)facts->rope.trained_positions));
}

/* llama.cpp's converter cancels YaRN's attention factor with this multiplier. */
static int restore_ministral3(oq_gguf_contents file, json_t *config) {
    double multiplier = oq_gguf_number(file, "rope.scaling.yarn_log_multiplier");
    int failed = json_is_null(json_object_get(config, "rope_scaling")) &&
                 json_object_set_new(config, "rope_scaling", json_object());
    json_t *scaling = json_object_get(config, "rope_scaling");
    double growth = 0.1 * log(fmax(json_number_value(json_object_get(scaling, "factor")), 1));
    if (multiplier != 0)
        failed |= json_object_set_new(scaling, "attention_factor", json_real((1 + growth) / (1 + multiplier * growth)));
    return failed | json_object_set_new(scaling, "llama_4_scaling_beta",
                                        json_real(oq_gguf_number(file, "attention.temperature_scale")));
}

static int complete_ministral3(const oq_facts *facts, json_t *config) {
    return json_object_set_new(config, "llama_4_scaling",
                               json_pack("{s:f, s:I}", "beta", oq_rope_setting(facts->rope, "llama_4_scaling_beta", 0),
                                         "original_max_position_embeddings",
                                         (json_int_t)facts->rope.trained_positions));
}

const oq_family oq_family_ministral3 = {
    .model_type = "ministral3",
    .class_stem = "Ministral3",
    OQ_LLAMA_NAMES,
    .read_config = read_ministral3,
    .build_block = oq_llama_block,
    .llama_cpp = {"mistral3", .rules.limits = OQ_AS_MISTRAL, .pairs_neighbours = true, .rope_factors = OQ_ANY_FACTORS,
                  .describe = describe_ministral3, .restore = restore_ministral3},
    .mlx_lm = {true, .rules.limits = OQ_AS_MISTRAL, .rope = OQ_ROPE_PARAMETERS_AS_GIVEN},
    .pytorch = {.vllm.limits = OQ_ONLY_SILU, .gaps = OQ_NOT_IN_GPTQMODEL, .complete = complete_ministral3},
    .tokenizer = {.overrules = true},
};

const oq_wrapper oq_wrapper_mistral3 = {
    .model_type = "mistral3",
    .class_stem = "Mistral3",
    .texts = {&oq_family_mistral, &oq_family_ministral3, &oq_family_ministral},
    OQ_LLAVA_NAMES,
    .tied = true,
    .runs_in_mlx_lm = true,
};

static void read_mixtral(oq_config config, oq_architecture *model) {
    *model = defaults;
    model->norm.epsilon = 1e-5F;
    model->rope.theta = 1e6;
    oq_read_llama_layout(config, model);
    oq_read_sliding_window(config, 0, 0, model);
    oq_read_experts(config, (oq_experts){.count = 8, .top_k = 2, .normalize = true}, model);
    model->expert_width = model->mlp_width;
}

static void build_mixtral(oq_graph *graph, const oq_architecture *model) {
    oq_build_block(graph, model, &(oq_layout){OQ_MIXTRAL_LAYOUT});
}

const oq_family oq_family_mixtral = {
    .model_type = "mixtral",
    .class_stem = "Mixtral",
    OQ_MIXTRAL_NAMES,
    .read_config = read_mixtral,
    .build_block = build_mixtral,
    .llama_cpp = {IN_LLAMA_CPP(OQ_AS_MISTRAL)},
    .mlx_lm = {true, .rules.limits = OQ_AS_MISTRAL | OQ_NO_ROPE_SCALING | OQ_HEADS_FILL_WIDTH, .packs_routers = true},
    .pytorch = {.vllm.limits = OQ_ONLY_SILU, .gaps = OQ_NOT_IN_GPTQMODEL},
    .tokenizer = {.overrules = true},
};
