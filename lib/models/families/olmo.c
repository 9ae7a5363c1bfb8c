/* OLMo 2 has its norms after the sublayers, and others across all query heads and all key heads. OLMo 3 adds sliding
 * windows, in which RoPE is not scaled. */
#include "lib/models/families/llama_layout.h"

static const oq_architecture defaults = {.width = 4096,
                                         .mlp_width = 11008,
                                         .n_blocks = 32,
                                         .vocabulary = 50304,
                                         .max_positions = 2048,
                                         .heads = {.heads = 32},
                                         .norm.epsilon = 1e-5F,
                                         .qk_norm = OQ_NORMS_ALL_HEADS};

static void read_olmo2(oq_config config, oq_architecture *model) {
    *model = defaults;
    oq_read_llama_layout(config, model);
    oq_read_attention_bias(config, model);
}

static void read_olmo3(oq_config config, oq_architecture *model) {
    *model = defaults;
    model->rope = (oq_rope_spec){.theta = 5e5, .local_theta = 5e5};
    oq_read_llama_layout(config, model);
    oq_read_attention_bias(config, model);
    oq_read_sliding_window(config, 4096, 4, model);
    oq_read_layer_types(config, NULL, model);
}

static void build_block(oq_graph *graph, const oq_architecture *model) {
    static const oq_layout layout = {.attention_norm = "",
                                     .mlp_norm = "",
                                     .attention_post_norm = "post_attention_layernorm",
                                     .mlp_post_norm = "post_feedforward_layernorm"};
    oq_build_block(graph, model, &layout);
}

static const char *olmo3_unapplied(const oq_facts *facts) {
    bool is_usual = oq_is_rope(facts->local, "default") && facts->local.theta == facts->rope.theta;
    if (oq_period_of(facts->model, OQ_SLIDES) > facts->model->n_blocks)
        return "layer_types without any full_attention";
    return is_usual ? NULL : "RoPE of their own in the sliding blocks";
}

static int restore(oq_gguf_contents file, json_t *config) {
    return oq_restore_window(file, 4, config) |
           json_object_set(config, "rope_local_base_freq", json_object_get(config, "rope_theta"));
}

static json_t *olmo3_keys(const oq_facts *facts) {
    const oq_architecture *a = facts->model;
    return json_pack("{s:o, s:o}", "sliding_window",
                     oq_json_size(a->attention.sliding_window ? a->attention.sliding_window : a->max_positions),
                     "layer_types", oq_layer_types(a, NULL));
}

#define IN_LLAMA_CPP (OQ_AS_MISTRAL | OQ_ONLY_UNTIED | OQ_HEADS_FILL_WIDTH)

const oq_family oq_family_olmo2 = {
    .model_type = "olmo2",
    .class_stem = "Olmo2",
    OQ_LLAMA_NAMES,
    .read_config = read_olmo2,
    .build_block = build_block,
    .llama_cpp = {"olmo2", true, .rules.limits = IN_LLAMA_CPP, .names = oq_sandwich_names},
    .mlx_lm = {true, .rules.limits = OQ_ONLY_SILU},
    .pytorch.gaps = OQ_NOT_IN_GPTQMODEL,
    .tokenizer = {.overrules = true},
};

const oq_family oq_family_olmo3 = {
    .model_type = "olmo3",
    .class_stem = "Olmo3",
    OQ_LLAMA_NAMES,
    .read_config = read_olmo3,
    .build_block = build_block,
    .llama_cpp = {"olmo2", .rules = {IN_LLAMA_CPP | OQ_IN_PERIODS, olmo3_unapplied, OQ_ANY_WINDOWS},
                  .names = oq_sandwich_names, .scales_global_blocks = true, .describe = oq_describe_window,
                  .restore = restore},
    .mlx_lm = {true, {OQ_ONLY_SILU, olmo3_unapplied, OQ_ANY_WINDOWS}, .keys = olmo3_keys},
    .pytorch.gaps = OQ_NOT_IN_GPTQMODEL,
    .tokenizer = {.overrules = true},
};
