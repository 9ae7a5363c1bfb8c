/* Gemma is Llama with gains stored less 1 and a scaled embedding. Gemma 2 adds a norm after each sublayer, soft caps
 * and sliding windows; Gemma 3 has norms on its heads instead of the cap on scores, and a second RoPE for the windows.
 */
#include "lib/models/families/llama_layout.h"

static void read_shared(oq_config config, oq_architecture *model) {
    model->heads.head_size = 256;
    model->norm.gain_offset = 1;
    model->tied = true;
    oq_read_sizes(config, model);
    oq_read_rope(config, model->heads.head_size, model->max_positions, &model->rope);
    oq_read_attention_bias(config, model);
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
    model->activation.function = is_gelu ? OQ_GELU_TANH : oq_config_activation(config, "hidden_act", "gelu");
}

static void read_later(oq_config config, size_t period, oq_architecture *model) {
    read_shared(config, model);
    model->activation.function = oq_config_activation(config, "hidden_activation", "gelu_pytorch_tanh");
    model->attention.scale = (float)(1 / sqrt(oq_config_number(config, "query_pre_attn_scalar", 256)));
    oq_read_sliding_window(config, 4096, period, model);
    oq_read_layer_types(config, NULL, model);
}

static void read_gemma2(oq_config config, oq_architecture *model) {
    *model = (oq_architecture){.width = 2304,
                               .mlp_width = 9216,
                               .n_blocks = 26,
                               .vocabulary = 256000,
                               .max_positions = 8192,
                               .heads = {.heads = 8, .kv_heads = 4}};
    read_later(config, 2, model);
    model->attention.cap = (float)oq_config_optional_number(config, "attn_logit_softcapping", 50);
    model->logit_cap = (float)oq_config_optional_number(config, "final_logit_softcapping", 30);
}

static void read_gemma3(oq_config config, oq_architecture *model) {
    *model = (oq_architecture){.width = 2304,
                               .mlp_width = 9216,
                               .n_blocks = 26,
                               .vocabulary = 262208,
                               .max_positions = 131072,
                               .heads = {.heads = 8, .kv_heads = 4},
                               .qk_norm = OQ_NORMS_EACH_HEAD,
                               .rope = {.theta = 1e6, .local_theta = 1e4}};
    read_later(config, oq_config_size(config, "sliding_window_pattern", 6), model);
    model->logit_cap = (float)oq_config_optional_number(config, "final_logit_softcapping", 0);
}

static void build_later(oq_graph *graph, const oq_architecture *model) {
    oq_build_block(graph, model, &(oq_layout){OQ_SANDWICH_NORMS});
}

/* ---- Engines ---- */

static const char *gemma2_unapplied(const oq_facts *facts) {
    return facts->model->attention.cap == 0 || facts->model->logit_cap == 0 ? "a missing soft cap" : NULL;
}

static const char *gemma3_unapplied(const oq_facts *facts) {
    if (!oq_is_rope(facts->local, "default"))
        return "RoPE scaling in the sliding blocks";
    return oq_period_of(facts->model, OQ_SLIDES) > facts->model->n_blocks ? "layer_types without any full_attention"
                                                                          : NULL;
}

/* llama.cpp has no key for it, and knows the two 27B models by their depth. */
enum { GEMMA2_27B = 46, GEMMA3_27B = 62 };

static double score_divisor(bool is_27b, double width, double heads, double head_size) {
    return is_27b ? width / heads : head_size;
}

static bool has_usual_scale(const oq_architecture *a, size_t blocks_of_27b) {
    double divisor = score_divisor(a->n_blocks == blocks_of_27b, (double)a->width, (double)a->heads.heads,
                                   (double)a->heads.head_size);
    return fabs(a->attention.scale * sqrt(divisor) - 1) <= 1e-5;
}

static const char *gemma2_in_llama_cpp(const oq_facts *facts) {
    if (gemma2_unapplied(facts))
        return gemma2_unapplied(facts);
    if (!has_usual_scale(facts->model, GEMMA2_27B))
        return "this query_pre_attn_scalar";
    return facts->model->n_blocks < 2 ? "a num_hidden_layers of 1" : NULL;
}

static const char *gemma3_in_llama_cpp(const oq_facts *facts) {
    return gemma3_unapplied(facts) || has_usual_scale(facts->model, GEMMA3_27B) ? gemma3_unapplied(facts)
                                                                                : "this query_pre_attn_scalar";
}

static const char *gemma3_in_mlx_lm(const oq_facts *facts) {
    return facts->model->logit_cap != 0 ? "final_logit_softcapping" : gemma3_unapplied(facts);
}

static const char *gemma2_in_vllm(const oq_facts *facts) {
    return facts->model->activation.function != OQ_GELU_TANH ? "this activation function" : NULL;
}

/* llama.cpp aborts unless Gemma 2 has a window, and blocks of both kinds. Where that is not the model's own pattern,
 * the window covers the whole context. */
static int describe_gemma2(const oq_facts *facts, json_t *keys) {
    size_t period = oq_period_of(facts->model, OQ_SLIDES);
    if (period > 1 && period <= facts->model->n_blocks)
        return oq_describe_window(facts, keys);
    return json_object_update_new(keys, json_pack("{s:O, s:i}", "attention.sliding_window",
                                                  json_object_get(keys, "context_length"),
                                                  "attention.sliding_window_pattern", 2));
}

static int restore_scale(oq_gguf_contents file, double blocks_of_27b, json_t *config) {
    double width = oq_gguf_number(file, "embedding_length"),
           heads = fmax(oq_gguf_number(file, "attention.head_count"), 1);
    double size = oq_gguf_number(file, "attention.key_length");
    double divisor = score_divisor(oq_gguf_number(file, "block_count") == blocks_of_27b, width, heads,
                                   size > 0 ? size : width / heads);
    return json_object_set_new(config, "query_pre_attn_scalar", json_real(divisor));
}

static int restore_gemma2(oq_gguf_contents file, json_t *config) {
    int failed = restore_scale(file, GEMMA2_27B, config);
    if (oq_gguf_number(file, "attention.sliding_window") > 0)
        return failed | oq_restore_window(file, 2, config);
    return failed | json_object_set_new(config, "sliding_window", json_integer(4096));
}

static int restore_gemma3(oq_gguf_contents file, json_t *config) {
    return restore_scale(file, GEMMA3_27B, config) | oq_restore_window(file, 6, config);
}

static json_t *gemma2_keys(const oq_facts *facts) {
    const json_t *text = json_object_get(facts->config, "text_config");
    json_t *given = json_object_get(text ? text : facts->config, "query_pre_attn_scalar");
    return json_pack("{s:o}", "query_pre_attn_scalar", json_is_number(given) ? json_copy(given) : json_real(256));
}

static json_t *gemma3_keys(const oq_facts *facts) {
    const oq_architecture *a = facts->model;
    json_t *keys = json_pack("{s:o, s:o}", "sliding_window",
                             oq_json_size(a->attention.sliding_window ? a->attention.sliding_window : a->max_positions),
                             "sliding_window_pattern", oq_json_size(oq_period_of(a, OQ_SLIDES)));
    return oq_json_unless(json_object_update_new(keys, gemma2_keys(facts)), keys);
}

#define LIMITS (OQ_ONLY_GELU | OQ_NO_BIASES)

const oq_family oq_family_gemma = {
    .model_type = "gemma",
    .class_stem = "Gemma",
    OQ_LLAMA_NAMES,
    .read_config = read_gemma,
    .build_block = oq_llama_block,
    .llama_cpp = {"gemma", .rules.limits = LIMITS | OQ_ONLY_TIED},
    .mlx_lm = {true, .rules.limits = LIMITS | OQ_ONLY_TIED | OQ_NO_ROPE_SCALING},
    .tokenizer = {.class = "GemmaTokenizer", .needed_bos = "<bos>"},
};

const oq_family oq_family_gemma2 = {
    .model_type = "gemma2",
    .class_stem = "Gemma2",
    OQ_LLAMA_NAMES,
    .read_config = read_gemma2,
    .build_block = build_later,
    .llama_cpp = {"gemma2", .rules = {LIMITS | OQ_ONLY_TIED, gemma2_in_llama_cpp, OQ_PERIODIC_WINDOWS},
                  .names = oq_sandwich_names, .describe = describe_gemma2, .restore = restore_gemma2},
    .mlx_lm = {true, {LIMITS | OQ_ONLY_TIED | OQ_NO_ROPE_SCALING, .unapplied = gemma2_unapplied}, .keys = gemma2_keys},
    .pytorch.vllm = {OQ_ONLY_TIED | OQ_NO_PACKED_HEAD, .unapplied = gemma2_in_vllm},
    .tokenizer = {.class = "GemmaTokenizer", .needed_bos = "<bos>"},
};

const oq_family oq_family_gemma3_text = {
    .model_type = "gemma3_text",
    .class_stem = "Gemma3Text",
    OQ_LLAMA_NAMES,
    .read_config = read_gemma3,
    .build_block = build_later,
    .llama_cpp = {"gemma3", .rules = {LIMITS | OQ_IN_PERIODS, gemma3_in_llama_cpp, OQ_ANY_WINDOWS},
                  .names = oq_sandwich_names, .describe = oq_describe_window, .restore = restore_gemma3},
    .mlx_lm = {true, {LIMITS | OQ_IN_PERIODS, gemma3_in_mlx_lm, OQ_ANY_WINDOWS}, .keys = gemma3_keys},
    .tokenizer = {.class = "GemmaTokenizer", .needed_bos = "<bos>"},
};

const oq_wrapper oq_wrapper_gemma3 = {
    .model_type = "gemma3",
    .class_stem = "Gemma3",
    .texts = {&oq_family_gemma3_text},
    OQ_LLAVA_NAMES,
    .tied = true,
    .lacks_logit_cap = true,
    .runs_in_mlx_lm = true,
};
