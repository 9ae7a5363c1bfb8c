#include "lib/formats/arithmetic.h"

#include "lib/models/task.h"

bool oq_is_gemma3(const oq_model *model) {
    return model->architecture.rope.local_theta > 0;
}

oq_status oq_refuse_unapplied(const oq_model *model, const char *engine, const oq_unapplied *settings, size_t count,
                              oq_error *err) {
    for (size_t i = 0; i < count; i++)
        if (settings[i].is_set)
            return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "%s does not apply %s in a %s model", engine, settings[i].name,
                           model->family->model_type);
    return OQ_OK;
}

oq_status oq_require_usual_arithmetic(const oq_model *model, const char *engine, oq_error *err) {
    const oq_architecture *a = &model->architecture;
    const oq_family *family = model->family;
    if (!oq_model_has_lm_head(model))
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "%s would run a %.60s as a language model, without its own head",
                       engine, model->headless_class);
    bool gemma = a->embedding_scale != 1, gemma3 = oq_is_gemma3(model);
    bool has_gelu = a->activation == OQ_GELU || a->activation == OQ_GELU_TANH;
    bool may_have_biases = family == &oq_family_llama || family == &oq_family_qwen2 || family == &oq_family_gpt2;
    bool usual_scale = a->attention.scale == 1 / sqrtf((float)a->heads.head_size) && !a->scale_by_depth;
    const oq_unapplied settings[] = {
        {gemma || a->norm.centered ? !has_gelu : a->activation != OQ_SILU, "this activation function"},
        {(a->qkv_bias || a->out_bias || a->mlp_bias) && !may_have_biases, "biases"},
        {family == &oq_family_gpt2 && !usual_scale, "scale_attn_weights or scale_attn_by_inverse_layer_idx"},
        {gemma3 && !oq_is_rope(oq_model_rope(model, true, 0, NULL), "default"), "RoPE scaling in the sliding blocks"},
        {gemma3 && oq_sliding_period(model) > a->n_blocks, "layer_types without any full_attention"},
        {gemma3 && !oq_sliding_period(model), "these layer_types"},
        {gemma && !gemma3 && !a->tied, "a head that is not tied"},
        {family == &oq_family_gemma2 && (a->attention.cap == 0 || a->logit_cap == 0), "a missing soft cap"},
    };
    return oq_refuse_unapplied(model, engine, settings, OQ_COUNT(settings), err);
}

static bool slides(const oq_model *model, size_t index) {
    oq_graph graph;
    oq_error unused;
    return oq_model_block(model, index, &graph, &unused) == OQ_OK &&
           (graph.local_rope || oq_graph_find(&graph, OQ_NODE_ATTENTION)->attention.sliding_window);
}

size_t oq_sliding_count(const oq_model *model) {
    size_t count = 0;
    for (size_t i = 0; model->architecture.attention.sliding_window && i < model->architecture.n_blocks; i++)
        count += slides(model, i);
    return count;
}

size_t oq_sliding_period(const oq_model *model) {
    size_t period = 1, blocks = model->architecture.n_blocks;
    while (period <= blocks && slides(model, period - 1))
        period++;
    for (size_t i = period; i < blocks; i++)
        if (slides(model, i) != ((i + 1) % period != 0))
            return 0;
    return period;
}

size_t oq_sliding_window(const oq_model *model) {
    const oq_architecture *a = &model->architecture;
    return a->attention.sliding_window ? a->attention.sliding_window : a->max_positions;
}

oq_rope_summary oq_model_rope(const oq_model *model, bool local, size_t length, float *freq_factors) {
    oq_status status = OQ_OK; /* the config has been checked already */
    oq_error unused;
    if (!model->architecture.rope.rotary_dim)
        return (oq_rope_summary){.type = "default"};
    return oq_summarize_rope((oq_config){oq_model_text_config(model), &status, &unused}, &model->architecture.rope,
                             local, length, freq_factors);
}

double oq_rope_setting(oq_rope_summary rope, const char *key, double fallback) {
    double value = json_number_value(json_object_get(rope.settings, key));
    return value != 0 ? value : fallback;
}

double oq_usual_yarn_attention_factor(oq_rope_summary rope) {
    return 1 + 0.1 * log(fmax(rope.factor, 1));
}
