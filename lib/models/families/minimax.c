/* MiniMax-M2: Mixtral with norms across all query heads and all key heads, and a router with sigmoids. */
#include "lib/models/families/llama_layout.h"

static void read_config(oq_config config, oq_architecture *model) {
    *model = (oq_architecture){.width = 3072,
                               .mlp_width = 1536,
                               .n_blocks = 62,
                               .vocabulary = 200064,
                               .max_positions = 196608,
                               .heads = {.heads = 48, .kv_heads = 8, .head_size = 128},
                               .qk_norm = OQ_NORMS_ALL_HEADS,
                               .rope.theta = 5e6};
    double size = (double)oq_config_size(config, "head_dim", 128);
    model->rope.share = nextafter(oq_config_number(config, "rotary_dim", size) / size, 1);
    oq_read_llama_layout(config, model);
    oq_read_experts(config, (oq_experts){256, 8, true, .scoring.sigmoid = true}, model);
    model->expert_width = model->mlp_width;
}

static void build_block(oq_graph *graph, const oq_architecture *model) {
    oq_build_block(graph, model,
                   &(oq_layout){OQ_MIXTRAL_LAYOUT, .router.choice_bias = "block_sparse_moe.e_score_correction_bias"});
}

static int describe(const oq_facts *facts, json_t *keys) {
    (void)facts;
    return json_object_set_new(keys, "expert_gating_func", json_integer(OQ_GGUF_SIGMOID));
}

static json_t *mlx_keys(const oq_facts *facts) {
    return json_pack("{s:o, s:i}", "rotary_dim", oq_json_size(facts->model->rope.rotary_dim),
                     "shared_intermediate_size", 0);
}

static int complete(const oq_facts *facts, json_t *config) {
    return json_object_update_new(config, json_pack("{s:s, s:b, s:o}", "scoring_func", "sigmoid", "use_routing_bias",
                                                    true, "rotary_dim", oq_json_size(facts->model->rope.rotary_dim)));
}

const oq_family oq_family_minimax_m2 = {
    .model_type = "minimax_m2",
    .class_stem = "MiniMaxM2",
    OQ_MIXTRAL_NAMES,
    .read_config = read_config,
    .build_block = build_block,
    .llama_cpp = {"minimax-m2", .rules.limits = OQ_ONLY_SILU | OQ_ONLY_UNTIED, .describe = describe},
    .mlx_lm = {true, .rules.limits = OQ_ONLY_SILU | OQ_NO_ROPE_SCALING, .packs_routers = true, .keys = mlx_keys},
    .pytorch = {.vllm.limits = OQ_ONLY_SILU,
                .gaps = OQ_NOT_IN_GPTQMODEL,
                .complete = complete,
                .aliases = {{".block_sparse_moe.", ".mlp."}}},
    .tokenizer = {.overrules = true},
};
