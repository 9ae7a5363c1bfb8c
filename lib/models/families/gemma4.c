/* Gemma 4 is Gemma 3 with gains stored whole, a norm on the values, wider heads in the blocks that do not slide, and a
 * factor on each block's output. One model has experts beside its dense MLP. */
#include <stdlib.h>

#include "lib/models/families/llama_layout.h"

static void refuse_extensions(oq_config config, size_t usual_inputs) {
    const char *direction = oq_config_text(config, "use_bidirectional_attention", "vision");
    if (oq_config_count(config, "num_kv_shared_layers", 0) ||
        oq_config_count(config, "hidden_size_per_layer_input", usual_inputs))
        oq_config_refuse(config, OQ_ERR_UNSUPPORTED,
                         "num_kv_shared_layers or hidden_size_per_layer_input is set, as in Gemma 4 E2B and E4B, whose "
                         "blocks omniq does not run");
    if (strcmp(direction, "vision") != 0)
        oq_config_refuse(config, OQ_ERR_UNSUPPORTED,
                         "use_bidirectional_attention is set, but omniq handles only causal attention");
}

static oq_heads read_overrides(oq_config own, oq_heads heads) {
    size_t known = (size_t)oq_config_has(own, "head_dim") + oq_config_has(own, "num_key_value_heads");
    if (json_object_size(own.object) != known)
        oq_config_refuse(own, OQ_ERR_UNSUPPORTED, "per_layer_config may set only head_dim and num_key_value_heads");
    return (oq_heads){heads.heads, oq_config_size(own, "num_key_value_heads", heads.kv_heads),
                      oq_config_size(own, "head_dim", heads.head_size)};
}

static oq_heads heads_of_block(oq_config config, const oq_architecture *model, size_t index) {
    json_t *all = json_object_get(config.object, "per_layer_config"), *own;
    const char *key;
    json_object_foreach(all, key, own) {
        if (strtoul(key, NULL, 10) == index)
            return read_overrides(oq_config_within(config, own), model->heads);
    }
    return model->heads;
}

static void read_global_heads(oq_config config, oq_architecture *model) {
    oq_heads *global = &model->global_heads;
    *global = (oq_heads){model->heads.heads, model->heads.kv_heads, oq_config_size(config, "global_head_dim", 512)};
    if (model->global_keys_are_values)
        global->kv_heads = oq_config_size(config, "num_global_key_value_heads", global->kv_heads);
    for (size_t i = model->n_blocks; json_object_get(config.object, "per_layer_config") && i--;) {
        oq_heads own = heads_of_block(config, model, i);
        *global = i + 1 == model->n_blocks ? own : *global;
        if (memcmp(&own, oq_block_is(model, i, OQ_SLIDES) ? &model->heads : global, sizeof own) != 0)
            oq_config_refuse(config, OQ_ERR_UNSUPPORTED,
                             "per_layer_config must be the same for all layers of one type");
    }
    oq_config_require_multiple(config, "num_attention_heads", global->heads, "num_global_key_value_heads",
                               global->kv_heads);
}

static void read_shared(oq_config config, size_t positions, size_t window, oq_architecture *model) {
    *model = (oq_architecture){.width = 2304,
                               .mlp_width = 9216,
                               .n_blocks = 30,
                               .vocabulary = 262144,
                               .max_positions = positions,
                               .heads = {.heads = 8, .kv_heads = 4, .head_size = 256},
                               .qk_norm = OQ_NORMS_EACH_HEAD,
                               .norms_values = true,
                               .rope = {.theta = 1e6, .local_theta = 1e4},
                               .tied = true};
    oq_read_sizes(config, model);
    oq_read_attention_bias(config, model);
    model->activation.function = oq_config_activation(config, "hidden_activation", "gelu_pytorch_tanh");
    model->attention.scale = 1;
    model->embedding_scale = (float)sqrt((double)model->width);
    model->logit_cap = (float)oq_config_optional_number(config, "final_logit_softcapping", 0);
    model->global_keys_are_values = oq_config_flag(config, "attention_k_eq_v", false);
    oq_read_sliding_window(config, window, 6, model);
    oq_read_layer_types(config, NULL, model);
    model->blocks[model->n_blocks - 1] = 0; /* as transformers insists */
    read_global_heads(config, model);
    oq_config_supply(config, "rope_parameters",
                     json_pack("{s:{s:s, s:f}, s:{s:s, s:f, s:f}}", "sliding_attention", "rope_type", "default",
                               "rope_theta", 1e4, "full_attention", "rope_type", "proportional",
                               "partial_rotary_factor", 0.25, "rope_theta", 1e6));
    model->rope.local_head_size = model->heads.head_size;
    oq_read_rope(config, model->global_heads.head_size, model->max_positions, &model->rope);
}

static void read_gemma4(oq_config config, oq_architecture *model) {
    refuse_extensions(config, 256);
    read_shared(config, 131072, 512, model);
    if (!oq_config_flag(config, "enable_moe_block", false))
        return;
    oq_read_experts(config, (oq_experts){OQ_REQUIRED, OQ_REQUIRED, .normalize = true}, model);
    model->expert_width = oq_config_size(config, "moe_intermediate_size", OQ_REQUIRED);
}

static void read_unified(oq_config config, oq_architecture *model) {
    refuse_extensions(config, 0);
    read_shared(config, 262144, 1024, model);
}

/* ---- The block ---- */

static const oq_layout layout = {OQ_SANDWICH_NORMS, .experts = OQ_MLP_NAMES("experts.#")};

static oq_value experts(oq_graph *graph, const oq_architecture *model, oq_value stream) {
    oq_router_spec router = {"router.proj", .logit_scale = 1 / sqrtf((float)model->width),
                             .expert_scale = "router.per_expert_scale"};
    oq_norm_spec of_router = {.epsilon = model->norm.epsilon, .is_bare = true};
    oq_route(graph, oq_norm(graph, stream, "router.scale", of_router), router, model->experts);
    oq_value h =
        oq_llama_experts(graph, model, &layout, oq_norm(graph, stream, "pre_feedforward_layernorm_2", model->norm));
    return oq_norm(graph, h, "post_feedforward_layernorm_2", model->norm);
}

/* The dense MLP comes last, so that it can make up for the experts' errors. */
static void build_block(oq_graph *graph, const oq_architecture *model) {
    oq_value stream = oq_add_attention(graph, model, &layout);
    oq_value sparse = model->experts.count ? experts(graph, model, stream) : OQ_BLOCK_INPUT;
    oq_value h = oq_llama_mlp(graph, model, &layout, oq_norm(graph, stream, layout.mlp_norm, model->norm));
    if (sparse)
        h = oq_sum(graph, sparse, oq_norm(graph, h, "post_feedforward_layernorm_1", model->norm));
    oq_add_scaled(graph, stream, oq_norm(graph, h, layout.mlp_post_norm, model->norm), 0, "layer_scalar");
}

/* ---- Engines ---- */

static const oq_renaming gguf_names[] = {
    {"post_attention_layernorm", "post_attention_norm"},
    {"layer_scalar", "layer_output_scale.weight"},
    {"router.scale", "ffn_gate_inp.scale"},
    {"router.proj", "ffn_gate_inp"},
    {"router.per_expert_scale", "ffn_down_exps.scale"},
    {"pre_feedforward_layernorm_2", "pre_ffw_norm_2"},
    {"post_feedforward_layernorm_1", "post_ffw_norm_1"},
    {"post_feedforward_layernorm_2", "post_ffw_norm_2"},
    {"experts.#.gate_proj", "ffn_gate_exps"},
    {"experts.#.up_proj", "ffn_up_exps"},
    {"experts.#.down_proj", "ffn_down_exps"},
    {0},
};

static const char *unapplied(const oq_facts *facts) {
    if (!oq_count_blocks(facts->model, OQ_SLIDES))
        return "layer_types without any sliding_attention";
    bool is_usual = oq_is_rope(facts->local, "default") && oq_is_rope(facts->rope, "proportional") &&
                    oq_rope_setting(facts->rope, "factor", 1) == 1;
    return is_usual ? NULL : "these rope_parameters";
}

static int describe(const oq_facts *facts, json_t *keys) {
    const oq_architecture *a = facts->model;
    json_t *kv_heads = json_array();
    int failed = oq_describe_windows_by_block(facts, keys);
    for (size_t i = 0; i < a->n_blocks; i++)
        failed |= json_array_append_new(
            kv_heads, oq_json_size((oq_block_is(a, i, OQ_SLIDES) ? a->heads : a->global_heads).kv_heads));
    json_int_t local = (json_int_t)a->heads.head_size, global = (json_int_t)a->global_heads.head_size;
    return failed | json_object_update_new(
                        keys, json_pack("{s:o, s:I, s:I, s:I, s:I, s:I, s:i, s:i}", "attention.head_count_kv", kv_heads,
                                        "attention.key_length", global, "attention.value_length", global,
                                        "attention.key_length_swa", local, "attention.value_length_swa", local,
                                        "rope.dimension_count_swa", local, "attention.shared_kv_layers", 0,
                                        "embedding_length_per_layer_input", 0));
}

/* The file has a factor for each pair, which is huge for those that do not turn. */
static json_t *restore_rope(oq_gguf_contents file, const json_t *config) {
    const json_t *factors = json_object_get(json_object_get(config, "rope_scaling"), "short_factor");
    double turned = 0, pairs = fmax((double)json_array_size(factors), 1);
    for (size_t i = 0; i < json_array_size(factors); i++)
        turned += json_number_value(json_array_get(factors, i)) < 1e20;
    return json_pack("{s:{s:f}, s:{s:s, s:f, s:f}}", "sliding_attention", "rope_theta",
                     oq_gguf_number(file, "rope.freq_base_swa"), "full_attention", "rope_type", "proportional",
                     "partial_rotary_factor", fmin((turned + 0.5) / pairs, 1), "rope_theta",
                     oq_gguf_number(file, "rope.freq_base"));
}

static int restore(oq_gguf_contents file, json_t *config) {
    static const oq_renaming keys[] = {{"attention.key_length", "global_head_dim"},
                                       {"attention.key_length_swa", "head_dim"},
                                       {"attention.shared_kv_layers", "num_kv_shared_layers"},
                                       {"embedding_length_per_layer_input", "hidden_size_per_layer_input"}};
    json_t *kv_heads = json_object_get(file.keys, "attention.head_count_kv");
    const json_t *slides = json_object_get(file.keys, "attention.sliding_window_pattern");
    int failed = oq_restore_keys(file, keys, OQ_COUNT(keys), config) | oq_restore_window(file, 6, config);
    for (size_t i = 0; i < json_array_size(kv_heads); i++)
        failed |= json_object_set(
            config, json_is_true(json_array_get(slides, i)) ? "num_key_value_heads" : "num_global_key_value_heads",
            json_array_get(kv_heads, i));
    json_t *last = json_sprintf("blk.%.0f.attn_v.weight", oq_gguf_number(file, "block_count") - 1);
    failed |=
        !last || json_object_update_new(config, json_pack("{s:b, s:b, s:o, s:n, s:n}", "attention_k_eq_v",
                                                          !oq_tensor_set_find(file.tensors, json_string_value(last)),
                                                          "enable_moe_block", oq_gguf_number(file, "expert_count") > 0,
                                                          "rope_parameters", restore_rope(file, config), "rope_scaling",
                                                          "partial_rotary_factor"));
    json_decref(last);
    return failed;
}

static json_t *mlx_keys(const oq_facts *facts) {
    const oq_architecture *a = facts->model;
    return json_pack("{s:o, s:o, s:o, s:o, s:i, s:i, s:o?}", "global_head_dim", oq_json_size(a->global_heads.head_size),
                     "num_global_key_value_heads", oq_json_size(a->global_heads.kv_heads), "sliding_window",
                     oq_json_size(a->attention.sliding_window ? a->attention.sliding_window : a->max_positions),
                     "layer_types", oq_layer_types(a, NULL), "num_kv_shared_layers", 0, "hidden_size_per_layer_input",
                     0, "final_logit_softcapping", a->logit_cap != 0 ? json_real(a->logit_cap) : NULL);
}

#define RULES .rules = {OQ_ONLY_GELU | OQ_NO_BIASES, unapplied, OQ_ANY_WINDOWS}
#define IN_LLAMA_CPP                                                                                                   \
    "gemma4", RULES, .names = gguf_names, .rope_factors = OQ_ANY_FACTORS, .describe = describe, .restore = restore
#define IN_MLX_LM                                                                                                      \
    RULES, .experts = ".experts.switch_glu.", .packs_routers = true, .rope = OQ_ROPE_PARAMETERS_AS_GIVEN,              \
           .keys = mlx_keys
#define IN_PYTORCH                                                                                                     \
    .pytorch = {.gaps = OQ_NOT_IN_GPTQMODEL | OQ_NO_KV_SCALES_IN_TRANSFORMERS, .aliases = {{".k_proj", ".v_proj"}}}

const oq_family oq_family_gemma4_text = {
    .model_type = "gemma4_text",
    .class_stem = "Gemma4Text",
    OQ_LLAMA_NAMES,
    OQ_USUAL_EXPERTS,
    .experts_stored = OQ_ONLY_FUSED,
    .read_config = read_gemma4,
    .build_block = build_block,
    .llama_cpp = {IN_LLAMA_CPP},
    .mlx_lm = {true, IN_MLX_LM},
    IN_PYTORCH,
    .tokenizer = {.splits_lines = true, .needed_bos = "<bos>"},
};

const oq_family oq_family_gemma4_unified_text = {
    .model_type = "gemma4_unified_text",
    .class_stem = "Gemma4UnifiedText",
    OQ_LLAMA_NAMES,
    .read_config = read_unified,
    .build_block = build_block,
    .llama_cpp = {IN_LLAMA_CPP, .is_alias = true},
    .mlx_lm = {IN_MLX_LM},
    IN_PYTORCH,
    .tokenizer = {.splits_lines = true, .needed_bos = "<bos>"},
};

const oq_wrapper oq_wrapper_gemma4 = {
    .model_type = "gemma4",
    .class_stem = "Gemma4",
    .texts = {&oq_family_gemma4_text},
    OQ_NESTED_NAMES,
    .towers = {"vision_tower", "audio_tower", "embed_vision", "embed_audio"},
    .tied = true,
    .runs_in_mlx_lm = true,
};

const oq_wrapper oq_wrapper_gemma4_unified = {
    .model_type = "gemma4_unified",
    .class_stem = "Gemma4Unified",
    .texts = {&oq_family_gemma4_unified_text},
    OQ_NESTED_NAMES,
    .towers = {"vision_embedder", "embed_vision", "embed_audio"},
    .tied = true,
    .runs_in_mlx_lm = true,
};
