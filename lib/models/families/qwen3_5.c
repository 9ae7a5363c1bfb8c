/* Qwen3.5 and Qwen3-Next: most blocks have a convolution and the gated delta rule in place of attention. The others
 * have Qwen3's attention with a gate on its result. Gains are stored less 1, and the MoE models have a shared expert.
 */
#include "lib/models/families/llama_layout.h"

static void read_delta_rule(oq_config config, oq_architecture *model) {
    oq_delta_heads *heads = &model->delta;
    heads->key_heads = oq_config_size(config, "linear_num_key_heads", 16);
    heads->value_heads = oq_config_size(config, "linear_num_value_heads", 32);
    heads->key_size = oq_config_size(config, "linear_key_head_dim", 128);
    heads->value_size = oq_config_size(config, "linear_value_head_dim", 128);
    model->taps = oq_config_size(config, "linear_conv_kernel_dim", 4);
    oq_config_require_multiple(config, "linear_num_value_heads", heads->value_heads, "linear_num_key_heads",
                               heads->key_heads);
    if (heads->key_size > OQ_WIDEST_DELTA_HEAD || heads->value_size > OQ_WIDEST_DELTA_HEAD)
        oq_config_refuse(config, OQ_ERR_UNSUPPORTED,
                         "omniq handles a linear_key_head_dim and linear_value_head_dim of up to %zu",
                         OQ_WIDEST_DELTA_HEAD);
    const char *gate = oq_config_text(config, "output_gate_type", "silu");
    if ((strcmp(gate, "silu") != 0 && strcmp(gate, "swish") != 0) ||
        oq_config_flag(config, "linear_allow_neg_eigval", false))
        oq_config_refuse(config, OQ_ERR_UNSUPPORTED,
                         "output_gate_type must be silu or swish, and linear_allow_neg_eigval false");
    oq_set_period(model, OQ_RECURRENT, oq_config_size(config, "full_attention_interval", 4));
    oq_read_layer_types(config, "linear_attention", model);
}

static void read_shared(oq_config config, oq_architecture *model) {
    model->norm.gain_offset = 1;
    model->rope.share = 0.25;
    model->qk_norm = OQ_NORMS_EACH_HEAD;
    model->gates_in_queries = true;
    oq_read_llama_layout(config, model);
    oq_read_attention_bias(config, model);
    read_delta_rule(config, model);
}

static void read_sparse(oq_config config, oq_experts experts, oq_architecture *model) {
    read_shared(config, model);
    oq_read_experts(config, experts, model);
    model->expert_width = oq_config_size(config, "moe_intermediate_size", 512);
    model->shared_width = oq_config_size(config, "shared_expert_intermediate_size", 512);
}

static void read_dense(oq_config config, oq_architecture *model) {
    *model = (oq_architecture){.width = 4096,
                               .mlp_width = 12288,
                               .n_blocks = 32,
                               .vocabulary = 248320,
                               .max_positions = 32768,
                               .heads = {.heads = 16, .kv_heads = 4, .head_size = 256}};
    read_shared(config, model);
}

static void read_moe(oq_config config, oq_architecture *model) {
    *model = (oq_architecture){.width = 2048,
                               .mlp_width = 512,
                               .n_blocks = 40,
                               .vocabulary = 248320,
                               .max_positions = 32768,
                               .heads = {.heads = 16, .kv_heads = 2, .head_size = 256}};
    read_sparse(config, (oq_experts){256, 8, .normalize = true}, model);
}

static void read_next(oq_config config, oq_architecture *model) {
    *model = (oq_architecture){.width = 2048,
                               .mlp_width = 5632,
                               .n_blocks = 48,
                               .vocabulary = 151936,
                               .max_positions = 32768,
                               .heads = {.heads = 16, .kv_heads = 2, .head_size = 256}};
    read_sparse(config, (oq_experts){512, 10, .normalize = oq_config_flag(config, "norm_topk_prob", true)}, model);
    oq_read_dense_blocks(config, model);
}

/* ---- The block ---- */

/* For rows or columns that end with `size` for each value head. */
static oq_order value_order(oq_delta_heads heads, size_t first, size_t size) {
    return (oq_order){heads.tiled ? OQ_TILED : OQ_BLOCK_ORDER, heads.key_heads, .first = first, .size = size};
}

/* `inputs` gives q, k, v and the output's gate, and `gates` those for beta and alpha. */
static oq_value delta_rule(oq_graph *graph, const oq_architecture *model, oq_value x, oq_linear_spec inputs,
                           oq_linear_spec gates) {
    oq_delta_heads heads = model->delta;
    size_t mixed = oq_delta_width(heads), values = heads.value_heads * heads.value_size;
    oq_convolution_spec convolution = {"linear_attn.conv1d", NULL, model->taps,
                                       value_order(heads, mixed - values, heads.value_size)};
    oq_delta_spec rule = {heads, "linear_attn.A_log", "linear_attn.dt_bias", value_order(heads, 0, 1)};
    oq_value all = oq_linear(graph, x, inputs);
    oq_value h =
        oq_activate(graph, oq_convolve(graph, oq_slice(graph, all, 0, mixed), convolution), model->activation, false);
    h = oq_delta_rule(graph, h, oq_linear(graph, x, gates), rule);
    h = oq_norm(graph, h, "linear_attn.norm", (oq_norm_spec){.epsilon = model->norm.epsilon, .span = heads.value_size});
    h = oq_gate(graph, h, oq_slice(graph, all, mixed, values), OQ_SILU_GATE);
    return oq_linear(graph, h,
                     (oq_linear_spec){.layers = {{"linear_attn.out_proj", model->width}},
                                      .column_order = value_order(heads, 0, heads.value_size)});
}

static oq_value with_four_inputs(oq_graph *graph, const oq_architecture *model, oq_value x) {
    oq_delta_heads heads = model->delta;
    size_t mixed = oq_delta_width(heads), values = heads.value_heads * heads.value_size;
    oq_linear_spec inputs = {
        .layers = {{"linear_attn.in_proj_qkv", mixed}, {"linear_attn.in_proj_z", values}},
        .orders = {value_order(heads, mixed - values, heads.value_size), value_order(heads, 0, heads.value_size)}};
    oq_linear_spec gates = {
        .layers = {{"linear_attn.in_proj_b", heads.value_heads}, {"linear_attn.in_proj_a", heads.value_heads}},
        .orders = {value_order(heads, 0, 1), value_order(heads, 0, 1)},
        .in_float = true};
    return delta_rule(graph, model, x, inputs, gates);
}

/* Qwen3-Next joins them, key head by key head. */
static oq_value with_two_inputs(oq_graph *graph, const oq_architecture *model, oq_value x) {
    oq_delta_heads heads = model->delta;
    size_t each = heads.value_heads / heads.key_heads, values = each * heads.value_size;
    oq_linear_spec inputs = {
        .layers = {{"linear_attn.in_proj_qkvz", 2 * heads.key_heads * (heads.key_size + values)}},
        .orders = {{OQ_GROUPED, heads.key_heads, .parts = {heads.key_size, heads.key_size, values, values}}}};
    oq_linear_spec gates = {.layers = {{"linear_attn.in_proj_ba", 2 * heads.value_heads}},
                            .orders = {{OQ_GROUPED, heads.key_heads, .parts = {each, each}}},
                            .in_float = true};
    return delta_rule(graph, model, x, inputs, gates);
}

static void build_qwen3_5(oq_graph *graph, const oq_architecture *model) {
    oq_build_block(graph, model, &(oq_layout){OQ_QWEN_SHARED_EXPERT, .mixer = with_four_inputs});
}

static void build_next(oq_graph *graph, const oq_architecture *model) {
    oq_build_block(graph, model, &(oq_layout){OQ_QWEN_SHARED_EXPERT, .mixer = with_two_inputs});
}

/* ---- Engines ---- */

static const oq_renaming gguf_names[] = {
    {"post_attention_layernorm", "post_attention_norm"},
    {"linear_attn.in_proj_qkv", "attn_qkv"},
    {"linear_attn.in_proj_z", "attn_gate"},
    {"linear_attn.in_proj_b", "ssm_beta"},
    {"linear_attn.in_proj_a", "ssm_alpha"},
    {"linear_attn.in_proj_qkvz", "ssm_in"},
    {"linear_attn.in_proj_ba", "ssm_ba"},
    {"linear_attn.conv1d", "ssm_conv1d"},
    {"linear_attn.A_log", "ssm_a"},
    {"linear_attn.dt_bias", "ssm_dt.bias"},
    {"linear_attn.norm", "ssm_norm"},
    {"linear_attn.out_proj", "ssm_out"},
    {0},
};

static const char *unapplied_by_llama_cpp(const oq_facts *facts) {
    oq_delta_heads heads = facts->model->delta;
    return heads.key_size != heads.value_size ? "a linear_value_head_dim other than linear_key_head_dim" : NULL;
}

static int describe_next(const oq_facts *facts, json_t *keys) {
    oq_delta_heads heads = facts->model->delta;
    return json_object_update_new(
        keys, json_pack("{s:o, s:o, s:o, s:o, s:o, s:o}", "ssm.conv_kernel", oq_json_size(facts->model->taps),
                        "ssm.state_size", oq_json_size(heads.key_size), "ssm.group_count",
                        oq_json_size(heads.key_heads), "ssm.time_step_rank", oq_json_size(heads.value_heads),
                        "ssm.inner_size", oq_json_size(heads.value_heads * heads.value_size), "full_attention_interval",
                        oq_json_size(oq_period_of(facts->model, OQ_RECURRENT))));
}

static int describe_qwen3_5(const oq_facts *facts, json_t *keys) {
    return describe_next(facts, keys) | oq_describe_sections(facts, (size_t[]){11, 11, 10}, keys);
}

static int restore(oq_gguf_contents file, json_t *config) {
    static const oq_renaming keys[] = {
        {"ssm.conv_kernel", "linear_conv_kernel_dim"},    {"ssm.state_size", "linear_key_head_dim"},
        {"ssm.state_size", "linear_value_head_dim"},      {"ssm.group_count", "linear_num_key_heads"},
        {"ssm.time_step_rank", "linear_num_value_heads"}, {"full_attention_interval", "full_attention_interval"}};
    return oq_restore_keys(file, keys, OQ_COUNT(keys), config);
}

static json_t *mlx_keys(const oq_facts *facts) {
    const oq_architecture *a = facts->model;
    json_t *keys = json_pack("{s:o, s:o, s:o, s:o, s:o, s:o}", "linear_num_key_heads", oq_json_size(a->delta.key_heads),
                             "linear_num_value_heads", oq_json_size(a->delta.value_heads), "linear_key_head_dim",
                             oq_json_size(a->delta.key_size), "linear_value_head_dim",
                             oq_json_size(a->delta.value_size), "linear_conv_kernel_dim", oq_json_size(a->taps),
                             "full_attention_interval", oq_json_size(oq_period_of(a, OQ_RECURRENT)));
    return oq_json_unless(a->experts.count && json_object_update_new(keys, oq_qwen_expert_keys(facts)), keys);
}

#define LIMITS (OQ_AS_MISTRAL | OQ_IN_PERIODS)
#define IN_LLAMA_CPP                                                                                                   \
    .rules = {LIMITS | OQ_ONLY_NORMALIZED | OQ_ONLY_SPARSE, .unapplied = unapplied_by_llama_cpp}, .names = gguf_names, \
    .restore = restore
#define IN_MLX_LM .rules.limits = LIMITS, .packs_routers = true, .whole_gains = true, .keys = mlx_keys
#define IN_PYTORCH .pytorch = {.vllm.limits = OQ_ONLY_SILU}
#define TEXT_NAMES                                                                                                     \
    .names = {OQ_LLAMA_OUTER, .final_norm = "model.norm", .renamings = {{"model.language_model.", "model."}}}

const oq_family oq_family_qwen3_5_text = {
    .model_type = "qwen3_5_text",
    .class_stem = "Qwen3_5Text",
    TEXT_NAMES,
    .read_config = read_dense,
    .build_block = build_qwen3_5,
    .llama_cpp = {"qwen35", IN_LLAMA_CPP, .tiles_value_heads = true, .describe = describe_qwen3_5},
    .mlx_lm = {IN_MLX_LM, .rope = OQ_ROPE_PARAMETERS_AS_GIVEN},
    IN_PYTORCH,
    .tokenizer = {.class = "Qwen3_5Tokenizer", .overrules = true},
};

const oq_family oq_family_qwen3_5_moe_text = {
    .model_type = "qwen3_5_moe_text",
    .class_stem = "Qwen3_5MoeText",
    TEXT_NAMES,
    OQ_USUAL_EXPERTS,
    .read_config = read_moe,
    .build_block = build_qwen3_5,
    .llama_cpp = {"qwen35moe", IN_LLAMA_CPP, .tiles_value_heads = true, .describe = describe_qwen3_5},
    .mlx_lm = {IN_MLX_LM, .rope = OQ_ROPE_PARAMETERS_AS_GIVEN},
    IN_PYTORCH,
    .tokenizer = {.class = "Qwen3_5Tokenizer", .overrules = true},
};

const oq_family oq_family_qwen3_next = {
    .model_type = "qwen3_next",
    .class_stem = "Qwen3Next",
    OQ_LLAMA_NAMES,
    OQ_USUAL_EXPERTS,
    .read_config = read_next,
    .build_block = build_next,
    .llama_cpp = {"qwen3next", IN_LLAMA_CPP, .describe = describe_next},
    .mlx_lm = {true, IN_MLX_LM},
    .pytorch.vllm.limits = OQ_ONLY_SILU | OQ_NO_PACKED_HEAD,
    .tokenizer = {.class = "Qwen2Tokenizer"},
};

const oq_wrapper oq_wrapper_qwen3_5 = {
    .model_type = "qwen3_5",
    .class_stem = "Qwen3_5",
    .texts = {&oq_family_qwen3_5_text},
    OQ_NESTED_NAMES,
    .towers = {"visual"},
    .runs_in_mlx_lm = true,
};

const oq_wrapper oq_wrapper_qwen3_5_moe = {
    .model_type = "qwen3_5_moe",
    .class_stem = "Qwen3_5Moe",
    .texts = {&oq_family_qwen3_5_moe_text},
    OQ_NESTED_NAMES,
    .towers = {"visual"},
    .runs_in_mlx_lm = true,
};
