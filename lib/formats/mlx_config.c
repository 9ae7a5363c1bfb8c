/* mlx-lm reads the keys of transformers 4, has defaults of its own for those that are missing, and obeys some that
 * transformers passes over. So everything that it reads is written out. */
#include "lib/formats/mlx_config.h"

#include <stdlib.h>

#include "lib/formats/arithmetic.h"
#include "lib/formats/context.h"

#define TRAINED "original_max_position_embeddings"

/* Dynamic scaling changes nothing within the model's positions. */
static bool is_scaled(oq_rope_summary rope) {
    return !oq_is_rope(rope, "default") && !oq_is_rope(rope, "dynamic");
}

static bool reads_scaling(const oq_model *model) {
    return !model->architecture.experts.count && model->family != &oq_family_gemma &&
           model->family != &oq_family_gemma2;
}

static bool has_usual_attention_factor(oq_rope_summary rope) {
    return fabs(rope.attention_factor - oq_usual_yarn_attention_factor(rope)) < 1e-9;
}

/* LongRoPE has a factor for each pair, and so can stand for any scaling. Phi-3 has no other. */
static bool goes_as_longrope(const oq_model *model, oq_rope_summary rope) {
    if (oq_is_rope(rope, "yarn"))
        return !rope.truncates || (rope.factor <= 1 && !has_usual_attention_factor(rope));
    return oq_is_rope(rope, "longrope") || (model->family == &oq_family_phi3 && is_scaled(rope));
}

oq_status oq_mlx_check_model(const oq_model *model, oq_error *err) {
    const oq_architecture *a = &model->architecture;
    const oq_family *family = model->family;
    if (family == &oq_family_opt || family == &oq_family_falcon)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "mlx-lm does not run %s models", family->model_type);
    oq_rope_summary rope = oq_model_rope(model, false, 0, NULL);
    bool derives_head_dim = family == &oq_family_mixtral || family == &oq_family_qwen2 || family == &oq_family_phi3;
    const oq_unapplied settings[] = {
        {is_scaled(rope) && !reads_scaling(model), "this rope_scaling"},
        {goes_as_longrope(model, rope) && rope.attention_factor < 1,
         "an attention_factor below 1 with this rope_scaling"},
        {family == &oq_family_gpt2 && a->mlp_width != 4 * a->width, "this n_inner"},
        {family == &oq_family_gpt2 && !a->tied, "a head that is not tied"},
        {oq_is_gemma3(model) && a->logit_cap != 0, "final_logit_softcapping"},
        {derives_head_dim && a->heads.heads * a->heads.head_size != a->width, "this head_dim"},
    };
    OQ_TRY(oq_refuse_unapplied(model, "mlx-lm", settings, OQ_COUNT(settings), err));
    OQ_TRY(oq_require_usual_arithmetic(model, "mlx-lm", err));
    return oq_require_useful_context(OQ_MLX, model, err);
}

/* transformers, through which mlx-lm loads the tokenizer, wants lengths to be integers. */
static json_t *length_of(double tokens) {
    return tokens < 1e15 && fabs(tokens - round(tokens)) < 1e-6 ? json_integer(llround(tokens)) : json_real(tokens);
}

static json_t *list_short_factors(const oq_model *model) {
    size_t pairs = model->architecture.rope.turned / 2;
    float *freq_factors = calloc(pairs, sizeof *freq_factors);
    json_t *list = freq_factors ? json_array() : NULL;
    oq_model_rope(model, false, 0, freq_factors);
    for (size_t i = 0; list && i < pairs; i++)
        json_array_append_new(list, json_real(freq_factors[i]));
    free(freq_factors);
    return list;
}

/* mlx-lm always takes the long factors, and its attention factor is the root of log(context) / log(trained length).
 * With both lists alike the trained length means nothing else, so it is chosen to give the attention factor. Phi-3's
 * must be whole, which moves a real model's attention factor by about a ten-thousandth. */
static json_t *as_longrope(const oq_model *model, oq_rope_summary rope, size_t context) {
    double trained = fmax(pow((double)context, 1 / (rope.attention_factor * rope.attention_factor)), 2);
    json_t *factors = list_short_factors(model);
    return json_pack("{s:s, s:O, s:o, s:o}", "type", "longrope", "short_factor", factors, "long_factor", factors,
                     TRAINED, length_of(model->family == &oq_family_phi3 ? round(trained) : trained));
}

/* mlx-lm does not read attention_factor, but an mscale can give any value of it. */
static json_t *as_yarn(oq_rope_summary rope) {
    bool own = !has_usual_attention_factor(rope);
    return json_pack("{s:s, s:f, s:o, s:f, s:f, s:o*, s:o*}", "type", "yarn", "factor", rope.factor, TRAINED,
                     length_of(rope.trained_positions), "beta_fast", oq_rope_setting(rope, "beta_fast", 32),
                     "beta_slow", oq_rope_setting(rope, "beta_slow", 1), "attention_factor",
                     own ? json_real(rope.attention_factor) : NULL, "mscale",
                     own ? json_real((rope.attention_factor - 1) / (oq_usual_yarn_attention_factor(rope) - 1)) : NULL);
}

static json_t *describe_scaling(const oq_model *model, size_t context) {
    oq_rope_summary rope = oq_model_rope(model, false, 0, NULL);
    bool keeps_dynamic = oq_is_rope(rope, "dynamic") && reads_scaling(model) && model->family != &oq_family_phi3 &&
                         context == model->architecture.max_positions;
    if (!is_scaled(rope) && !keeps_dynamic)
        return json_null();
    if (goes_as_longrope(model, rope))
        return as_longrope(model, rope, context);
    if (oq_is_rope(rope, "yarn"))
        return as_yarn(rope);
    if (!oq_is_rope(rope, "llama3"))
        return json_pack("{s:s, s:f}", "type", rope.type, "factor", rope.factor);
    return json_pack("{s:s, s:f, s:o, s:f, s:f}", "type", rope.type, "factor", rope.factor, TRAINED,
                     length_of(rope.trained_positions), "low_freq_factor", oq_rope_setting(rope, "low_freq_factor", 1),
                     "high_freq_factor", oq_rope_setting(rope, "high_freq_factor", 4));
}

/* Readers multiply the head's size by it, and round down. */
static double partial_rotary_factor(const oq_architecture *a) {
    double size = (double)a->heads.head_size, share = (double)a->rope.turned / size;
    return (size_t)(size * share) < a->rope.turned ? nextafter(share, 1) : share;
}

static json_t *rope_keys(const oq_model *model) {
    const oq_architecture *a = &model->architecture;
    size_t context = oq_declared_context(OQ_MLX, model).tokens;
    json_t *scaling = describe_scaling(model, context);
    if (json_is_object(scaling))
        json_object_set(scaling, "rope_type", json_object_get(scaling, "type"));
    return json_pack(
        "{s:I, s:f, s:O*, s:o, s:o*, s:o*}", "max_position_embeddings", (json_int_t)context, "rope_theta",
        oq_model_rope(model, false, 0, NULL).theta, TRAINED, a->rope.as_phi3 ? json_object_get(scaling, TRAINED) : NULL,
        "rope_scaling", scaling, "partial_rotary_factor", a->rope.as_phi3 ? json_real(partial_rotary_factor(a)) : NULL,
        "rope_local_base_freq", oq_is_gemma3(model) ? json_real(oq_model_rope(model, true, 0, NULL).theta) : NULL);
}

static json_t *size_keys(const oq_architecture *a) {
    return json_pack("{s:I, s:I, s:I, s:I, s:I, s:I, s:I, s:b}", "vocab_size", (json_int_t)a->vocabulary, "hidden_size",
                     (json_int_t)a->width, "intermediate_size", (json_int_t)a->mlp_width, "num_hidden_layers",
                     (json_int_t)a->n_blocks, "num_attention_heads", (json_int_t)a->heads.heads, "num_key_value_heads",
                     (json_int_t)a->heads.kv_heads, "head_dim", (json_int_t)a->heads.head_size, "tie_word_embeddings",
                     a->tied);
}

static json_t *gpt2_keys(const oq_architecture *a) {
    return json_pack("{s:I, s:I, s:I, s:I, s:I, s:I}", "n_ctx", (json_int_t)a->max_positions, "n_positions",
                     (json_int_t)a->max_positions, "n_embd", (json_int_t)a->width, "n_head", (json_int_t)a->heads.heads,
                     "n_layer", (json_int_t)a->n_blocks, "vocab_size", (json_int_t)a->vocabulary);
}

static json_t *family_keys(const oq_model *model) {
    const oq_architecture *a = &model->architecture;
    const oq_family *family = model->family;
    json_t *no_window = family == &oq_family_mistral ? json_null() : NULL;
    if (family == &oq_family_llama || family == &oq_family_mistral)
        return json_pack("{s:b, s:b, s:o*}", "attention_bias", a->qkv_bias, "mlp_bias", a->mlp_bias, "sliding_window",
                         oq_sliding_count(model) ? json_integer((json_int_t)a->attention.reach) : no_window);
    if (oq_is_gemma3(model))
        return json_pack("{s:I, s:I}", "sliding_window", (json_int_t)oq_sliding_window(model), "sliding_window_pattern",
                         (json_int_t)oq_sliding_period(model));
    if (family == &oq_family_mixtral)
        return json_pack("{s:I, s:I}", "num_local_experts", (json_int_t)a->experts.count, "num_experts_per_tok",
                         (json_int_t)a->experts.picks);
    if (family != &oq_family_qwen3_moe)
        return json_object();
    return json_pack("{s:I, s:I, s:I, s:I, s:b, s:o}", "num_experts", (json_int_t)a->experts.count,
                     "num_experts_per_tok", (json_int_t)a->experts.picks, "moe_intermediate_size",
                     (json_int_t)a->expert_width, "decoder_sparse_step", (json_int_t)a->sparse_step, "norm_topk_prob",
                     a->experts.normalize, "mlp_only_layers",
                     json_is_array(a->dense_blocks) ? json_deep_copy(a->dense_blocks) : json_array());
}

/* A number that is there keeps its digits. */
static int supply(json_t *config, const char *key, double value) {
    return json_is_number(json_object_get(config, key)) ? 0 : json_object_set_new(config, key, json_real(value));
}

static int spell_out_blocks(const oq_model *model, json_t *config) {
    const oq_architecture *a = &model->architecture;
    bool runs_as_llama = model->family == &oq_family_llama || model->family == &oq_family_mistral;
    if (runs_as_llama && !oq_applies_window(OQ_MLX, model))
        json_object_del(config, "layer_types");
    json_object_del(config, "rope_parameters");
    json_object_del(config, "rope_traditional");
    json_object_del(config, TRAINED);
    int failed = supply(config, "rms_norm_eps", a->norm.epsilon);
    if (model->family == &oq_family_gemma2 || oq_is_gemma3(model))
        failed |= supply(config, "query_pre_attn_scalar", round(pow(a->attention.scale, -2)));
    return failed | json_object_update_new(config, size_keys(a)) | json_object_update_new(config, family_keys(model)) |
           json_object_update_new(config, rope_keys(model));
}

bool oq_mlx_spell_out(const oq_model *model, json_t *config) {
    const oq_architecture *a = &model->architecture;
    const char *inner = model->family->text_config;
    json_object_del(config, "model_file"); /* it names code that is not copied */
    json_object_del(config, "quantize_activations");
    if (model->family == &oq_family_gpt2) {
        json_object_del(config, "num_key_value_heads");
        return (supply(config, "layer_norm_epsilon", a->norm.epsilon) | json_object_update_new(config, gpt2_keys(a))) ==
               0;
    }
    if (!inner)
        return spell_out_blocks(model, config) == 0;
    /* mlx-lm takes the vocabulary's size from outside. */
    json_t *text = json_object_get(config, inner);
    return (json_object_update_missing_new(text, json_pack("{s:s}", "model_type", oq_family_gemma3_text.model_type)) |
            spell_out_blocks(model, text) |
            json_object_set_new(config, "vocab_size", json_integer((json_int_t)a->vocabulary))) == 0;
}
