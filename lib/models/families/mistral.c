/* Mistral is Llama with a sliding window. Mixtral has experts in place of its MLP. */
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
    model->activation = oq_config_activation(config, "hidden_act", "silu");
    oq_read_sliding_window(config, 4096, model);
    oq_read_layer_types(config, model);
}

const oq_family oq_family_mistral = {
    .model_type = "mistral",
    .class_stem = "Mistral",
    OQ_LLAMA_NAMES,
    .read_config = read_mistral,
    .build_block = oq_llama_block,
};

static void read_mixtral(oq_config config, oq_architecture *model) {
    *model = defaults;
    model->norm.epsilon = 1e-5F;
    model->rope.theta = 1e6;
    oq_read_llama_layout(config, model);
    model->activation = oq_config_activation(config, "hidden_act", "silu");
    oq_read_sliding_window(config, 0, model);
    oq_read_experts(config, (oq_experts){.count = 8, .top_k = 2, .normalize = true}, model);
    model->expert_width = model->mlp_width;
}

#define ROUTER "block_sparse_moe.gate"
#define EXPERT "block_sparse_moe.experts.#."

static const oq_site_rule sites[] = {
    OQ_LLAMA_ATTENTION_SITES,
    OQ_LLAMA_QUERY_KEY_SITE,
    {OQ_SITE_NORM, "post_attention_layernorm", {EXPERT "w1", ROUTER}},
    {OQ_SITE_MLP, EXPERT "w1", {EXPERT "w2"}},
};

static oq_site_table build_mixtral(oq_graph *graph, const oq_architecture *model, size_t index) {
    oq_llama_sparse_block(graph, model, index, (oq_expert_names){ROUTER, EXPERT "w1", EXPERT "w3", EXPERT "w2"});
    return OQ_SITES(sites);
}

const oq_family oq_family_mixtral = {
    .model_type = "mixtral",
    .class_stem = "Mixtral",
    OQ_LLAMA_NAMES,
    .renamings = {{".mlp.", ".block_sparse_moe."}},
    .expert_layers = {"w1", "w3", "w2"},
    .read_config = read_mixtral,
    .build_block = build_mixtral,
};
