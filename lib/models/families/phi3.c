/* Phi-3: Llama with q, k and v in one layer, and gate and up in another. RoPE may turn only a part of each head. */
#include "lib/models/families/llama_layout.h"

static void read_config(oq_config config, oq_architecture *model) {
    *model = (oq_architecture){.width = 3072,
                               .mlp_width = 8192,
                               .n_blocks = 32,
                               .vocabulary = 32064,
                               .max_positions = 4096,
                               .heads = {.heads = 32},
                               .norm.epsilon = 1e-5F,
                               .rope = {.share = 1, .as_phi3 = true}};
    oq_read_llama_layout(config, model);
    oq_read_sliding_window(config, 0, 0, model);
}

static void build_block(oq_graph *graph, const oq_architecture *model) {
    oq_build_block(graph, model,
                   &(oq_layout){.fused_qkv = "self_attn.qkv_proj", .mlp = {"mlp.gate_up_proj", NULL, "mlp.down_proj"}});
}

const oq_family oq_family_phi3 = {
    .model_type = "phi3",
    .class_stem = "Phi3",
    OQ_LLAMA_NAMES,
    .read_config = read_config,
    .build_block = build_block,
    .llama_cpp = {"phi3", .rules.limits = OQ_AS_MISTRAL | OQ_HEADS_FILL_WIDTH, .rope_factors = OQ_LONGROPE_FACTORS,
                  .strips_spaces = true},
    .mlx_lm = {true, .rules.limits = OQ_AS_MISTRAL | OQ_HEADS_FILL_WIDTH},
    .pytorch.gaps = OQ_NOT_IN_GPTQMODEL,
    .tokenizer = {.overrules = true},
};
