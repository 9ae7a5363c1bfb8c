#include "lib/models/families/llama_layout.h"

static void read_heads(oq_config config, oq_architecture *model) {
    oq_heads *heads = &model->heads;
    heads->heads = oq_config_size(config, "num_attention_heads", heads->heads);
    heads->kv_heads = oq_config_optional_size(config, "num_key_value_heads", heads->kv_heads);
    heads->kv_heads = heads->kv_heads ? heads->kv_heads : heads->heads;
    heads->head_size =
        oq_config_size(config, "head_dim", heads->head_size ? heads->head_size : model->width / heads->heads);
    oq_config_require_multiple(config, "num_attention_heads", heads->heads, "num_key_value_heads", heads->kv_heads);
    model->attention.scale = 1 / sqrtf((float)heads->head_size);
}

void oq_read_llama_layout(oq_config config, oq_architecture *model) {
    model->width = oq_config_size(config, "hidden_size", model->width);
    model->mlp_width = oq_config_size(config, "intermediate_size", model->mlp_width);
    model->n_blocks = oq_config_size(config, "num_hidden_layers", model->n_blocks);
    model->vocabulary = oq_config_size(config, "vocab_size", model->vocabulary);
    model->max_positions = oq_config_size(config, "max_position_embeddings", model->max_positions);
    model->norm.epsilon =
        (float)oq_config_number(config, "rms_norm_eps", model->norm.epsilon > 0 ? model->norm.epsilon : 1e-6);
    model->tied = oq_config_flag(config, "tie_word_embeddings", model->tied);
    read_heads(config, model);
    oq_read_rope(config, model->heads.head_size, model->max_positions, &model->rope);
}

void oq_read_sliding_window(oq_config config, size_t fallback, oq_architecture *model) {
    model->attention.sliding_window = oq_config_optional_size(config, "sliding_window", fallback);
}

static bool is_type(const json_t *types, size_t index, const char *wanted) {
    const char *type = json_string_value(json_array_get(types, index));
    return type && strcmp(type, wanted) == 0;
}

void oq_read_layer_types(oq_config config, oq_architecture *model) {
    if (!oq_config_has(config, "layer_types"))
        return;
    const json_t *types = model->sliding.types = json_object_get(config.object, "layer_types");
    if (json_array_size(types) != model->n_blocks)
        oq_config_refuse(config, OQ_ERR_INPUT, "layer_types must be a list with an entry for each of the %zu layers",
                         model->n_blocks);
    for (size_t i = 0; i < json_array_size(types); i++)
        if (!is_type(types, i, "full_attention") && !is_type(types, i, "sliding_attention"))
            oq_config_refuse(config, OQ_ERR_UNSUPPORTED,
                             "entry %zu of layer_types is neither full_attention nor sliding_attention, the two that "
                             "omniq knows",
                             i);
}

void oq_read_experts(oq_config config, oq_experts fallback, oq_architecture *model) {
    oq_experts *experts = &model->experts;
    experts->count = oq_config_size(config, "num_local_experts", oq_config_size(config, "num_experts", fallback.count));
    experts->top_k = oq_config_size(config, "num_experts_per_tok", fallback.top_k);
    experts->normalize = fallback.normalize;
    if (experts->count > OQ_MAX_EXPERTS)
        oq_config_refuse(config, OQ_ERR_UNSUPPORTED, "num_local_experts is %zu; omniq handles up to %zu",
                         experts->count, OQ_MAX_EXPERTS);
    if (experts->top_k > experts->count)
        oq_config_refuse(config, OQ_ERR_INPUT, "num_experts_per_tok is %zu, but there are only %zu experts",
                         experts->top_k, experts->count);
}

static bool slides(oq_sliding_blocks sliding, size_t index) {
    if (sliding.types)
        return is_type(sliding.types, index, "sliding_attention");
    return index >= sliding.first && (!sliding.period || (index + 1) % sliding.period);
}

oq_value oq_llama_attend(oq_graph *graph, const oq_architecture *model, size_t index, oq_value qkv) {
    oq_attention_spec attention = model->attention;
    if (slides(model->sliding, index))
        graph->local_rope = model->rope.local_theta > 0;
    else
        attention.sliding_window = 0;
    if (model->norms_heads)
        qkv = oq_norm_heads(graph, qkv, model->heads, "self_attn.q_norm", "self_attn.k_norm", model->norm);
    qkv = oq_rope(graph, qkv, model->heads, model->rope.rotary_dim);
    oq_linear_spec out = {.layers = {{"self_attn.o_proj", model->width}}, .has_bias = model->out_bias};
    return oq_linear(graph, oq_attention(graph, qkv, model->heads, attention), out);
}

oq_value oq_llama_attention(oq_graph *graph, const oq_architecture *model, size_t index) {
    oq_heads heads = model->heads;
    size_t queries = heads.heads * heads.head_size, keys = heads.kv_heads * heads.head_size;
    oq_linear_spec qkv = {
        .layers = {{"self_attn.q_proj", queries}, {"self_attn.k_proj", keys}, {"self_attn.v_proj", keys}},
        .has_bias = model->qkv_bias};
    oq_value normed = oq_norm(graph, OQ_BLOCK_INPUT, "input_layernorm", model->norm);
    return oq_llama_attend(graph, model, index, oq_linear(graph, normed, qkv));
}

static oq_value gated_mlp(oq_graph *graph, const oq_architecture *model, oq_value x, oq_expert_names names,
                          size_t width) {
    oq_linear_spec gate_up = {.layers = {{names.gate, width}, {names.up, width}}, .has_bias = model->mlp_bias};
    oq_linear_spec down = {.layers = {{names.down, model->width}}, .has_bias = model->mlp_bias};
    return oq_linear(graph, oq_activate(graph, oq_linear(graph, x, gate_up), model->activation, true), down);
}

oq_value oq_llama_mlp(oq_graph *graph, const oq_architecture *model, oq_value x) {
    oq_expert_names names = {.gate = "mlp.gate_proj", .up = "mlp.up_proj", .down = "mlp.down_proj"};
    return gated_mlp(graph, model, x, names, model->mlp_width);
}

void oq_llama_sparse_block(oq_graph *graph, const oq_architecture *model, size_t index, oq_expert_names names) {
    oq_value stream = oq_add_residual(graph, OQ_BLOCK_INPUT, oq_llama_attention(graph, model, index));
    oq_value h = oq_norm(graph, stream, "post_attention_layernorm", model->norm);
    h = gated_mlp(graph, model, oq_dispatch(graph, h, names.router, model->experts), names, model->expert_width);
    oq_add_residual(graph, stream, oq_combine(graph, h));
}

static const oq_site_rule sites[] = {OQ_LLAMA_ATTENTION_SITES, OQ_LLAMA_QUERY_KEY_SITE,
                                     OQ_LLAMA_MLP_SITES("post_attention_layernorm")};

/* No scale passes through a norm of the heads. */
static const oq_site_rule sites_with_head_norms[] = {OQ_LLAMA_ATTENTION_SITES,
                                                     OQ_LLAMA_MLP_SITES("post_attention_layernorm")};

oq_site_table oq_llama_block(oq_graph *graph, const oq_architecture *model, size_t index) {
    oq_value stream = oq_add_residual(graph, OQ_BLOCK_INPUT, oq_llama_attention(graph, model, index));
    oq_value normed = oq_norm(graph, stream, "post_attention_layernorm", model->norm);
    oq_add_residual(graph, stream, oq_llama_mlp(graph, model, normed));
    return model->norms_heads ? OQ_SITES(sites_with_head_norms) : OQ_SITES(sites);
}
