/* Phi-3: Llama with q, k and v in one layer, and gate and up in another. RoPE may turn only a part of each head. */
#include "lib/models/families/llama_layout.h"

static void read_config(oq_config config, oq_architecture *model) {
    *model = (oq_architecture){.width = 3072,
                               .mlp_width = 8192,
                               .n_blocks = 32,
                               .vocabulary = 32064,
                               .max_positions = 4096,
                               .heads.heads = 32,
                               .norm.epsilon = 1e-5F,
                               .rope.as_phi3 = true};
    oq_read_llama_layout(config, model);
    model->activation = oq_config_activation(config, "hidden_act", "silu");
    oq_read_sliding_window(config, 0, model);
}

static const oq_site_rule sites[] = {
    {OQ_SITE_NORM, "input_layernorm", {"self_attn.qkv_proj"}},
    {OQ_SITE_VALUES, "self_attn.qkv_proj", {"self_attn.o_proj"}},
    {OQ_SITE_QUERY_KEY, "self_attn.qkv_proj", {NULL}},
    {OQ_SITE_NORM, "post_attention_layernorm", {"mlp.gate_up_proj"}},
    {OQ_SITE_MLP, "mlp.gate_up_proj", {"mlp.down_proj"}},
};

static oq_value linear(oq_graph *graph, oq_value x, const char *name, size_t outputs) {
    return oq_linear(graph, x, (oq_linear_spec){.layers = {{name, outputs}}});
}

static oq_site_table build_block(oq_graph *graph, const oq_architecture *model, size_t index) {
    oq_value h = oq_norm(graph, OQ_BLOCK_INPUT, "input_layernorm", model->norm);
    h = oq_llama_attend(graph, model, index, linear(graph, h, "self_attn.qkv_proj", oq_qkv_width(model->heads)));
    oq_value stream = oq_add_residual(graph, OQ_BLOCK_INPUT, h);

    h = oq_norm(graph, stream, "post_attention_layernorm", model->norm);
    h = oq_activate(graph, linear(graph, h, "mlp.gate_up_proj", 2 * model->mlp_width), model->activation, true);
    oq_add_residual(graph, stream, linear(graph, h, "mlp.down_proj", model->width));
    return OQ_SITES(sites);
}

const oq_family oq_family_phi3 = {
    .model_type = "phi3",
    .class_stem = "Phi3",
    OQ_LLAMA_NAMES,
    .read_config = read_config,
    .build_block = build_block,
};
