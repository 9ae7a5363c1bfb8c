/* MLX's affine quantization: each row of codes is a bit stream, and w = scale * code + bias. */
#include <stdio.h>
#include <stdlib.h>

#include "lib/formats/arithmetic.h"
#include "lib/formats/bit_stream.h"
#include "lib/formats/context.h"
#include "lib/formats/format.h"
#include "lib/notify.h"

/* ---- config.json ----
 * mlx-lm reads the keys of transformers 4, has defaults of its own for those that are missing, and obeys some that
 * transformers passes over. So everything that it reads is written out. */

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

/* Refuses a model that no config would make mlx-lm compute rightly. The message gives the reason alone. */
static oq_status check_model(const oq_model *model, oq_error *err) {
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
    size_t pairs = model->architecture.rope.rotary_dim / 2;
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
    double size = (double)a->heads.head_size, share = (double)a->rope.rotary_dim / size;
    return (size_t)(size * share) < a->rope.rotary_dim ? nextafter(share, 1) : share;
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
                         oq_sliding_count(model) ? json_integer((json_int_t)a->attention.sliding_window) : no_window);
    if (oq_is_gemma3(model))
        return json_pack("{s:I, s:I}", "sliding_window", (json_int_t)oq_sliding_window(model), "sliding_window_pattern",
                         (json_int_t)oq_sliding_period(model));
    if (family == &oq_family_mixtral)
        return json_pack("{s:I, s:I}", "num_local_experts", (json_int_t)a->experts.count, "num_experts_per_tok",
                         (json_int_t)a->experts.top_k);
    if (family != &oq_family_qwen3_moe)
        return json_object();
    return json_pack("{s:I, s:I, s:I, s:I, s:b, s:o}", "num_experts", (json_int_t)a->experts.count,
                     "num_experts_per_tok", (json_int_t)a->experts.top_k, "moe_intermediate_size",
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

/* Changes a copy of the source's config. False when memory runs out. */
static bool spell_out(const oq_model *model, json_t *config) {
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

/* ---- The tensors ---- */

static void stack_expert(const oq_model *model, oq_layer *layer) {
    static const char *const names[] = {"gate_proj", "up_proj", "down_proj"};
    char *experts = strstr(layer->name, ".experts.");
    for (size_t i = 0; i < OQ_COUNT(names); i++)
        if (strcmp(strrchr(layer->role, '.') + 1, model->family->expert_layers[i]) == 0)
            snprintf(experts, sizeof layer->name - (size_t)(experts - layer->name), ".switch_mlp.%s", names[i]);
    layer->stacked = true;
}

static void as_stored(const oq_model *model, oq_layer *layer) {
    size_t base = strlen(model->family->base);
    if (layer->is_expert)
        stack_expert(model, layer);
    if (model->family != &oq_family_gpt2 || strncmp(layer->name, model->family->base, base) != 0)
        return;
    oq_layer own = *layer;
    snprintf(layer->name, sizeof layer->name, "model.%.100s", own.name + base);
    layer->transposed = false;
}

static oq_status supports_model(const oq_scheme *scheme, oq_error *err) {
    size_t size = scheme->grid.group_size;
    OQ_TRY(check_model(scheme->model, err));
    if (scheme->grid.kind != OQ_OFFSET_GRID || scheme->grid.max_sub_scale || scheme->activations.bits)
        OQ_TRY(oq_require_plain_weights(scheme, err));
    if (size != 32 && size != 64 && size != 128)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "it takes a --group-size of 32, 64 or 128");
    return OQ_OK;
}

static oq_status supports(const oq_scheme *scheme, const oq_layer *layer, oq_error *err) {
    if (scheme->grid.bits == 7)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "it takes %s 2 to 6 or 8, not 7",
                       layer->grid.bits ? "--layer-bits" : "--wbits");
    return oq_require_whole_groups(layer, scheme->grid.group_size, err);
}

/* A symmetric grid's bias is a power of two times its scale, and so exact already. The tables are packed as mlx-lm
 * packs them, but a budget, which is for the blocks, does not take them below 4 bits. */
static void settle(oq_scheme *scheme) {
    oq_grid own = {scheme->grid.bits, scheme->grid.group_size, false, scheme->model_type, OQ_OFFSET_GRID, 0};
    if (!scheme->grid.symmetric)
        scheme->grid = own;
    scheme->table_grid = own;
    scheme->table_grid.bits = scheme->budgeted && own.bits < 4 ? 4 : own.bits;
    scheme->quantizes_tables = scheme->model->architecture.width % own.group_size == 0;
}

static oq_shape codes_shape(const oq_layer *layer) {
    return OQ_MATRIX(layer->rows, oq_stream_words(layer->columns, layer->grid.bits));
}

static oq_shape scales_shape(const oq_layer *layer) {
    return OQ_MATRIX(layer->rows, oq_layer_groups(layer));
}

static void declare(oq_tensor_writer *writer, const oq_scheme *scheme, const oq_layer *layer) {
    oq_declare_part(writer, scheme, layer, ".weight", "U32", codes_shape(layer));
    oq_declare_part(writer, scheme, layer, ".scales", oq_dtype_name(scheme->model_type), scales_shape(layer));
    oq_declare_part(writer, scheme, layer, ".biases", oq_dtype_name(scheme->model_type), scales_shape(layer));
}

static oq_status pack(oq_tensor_writer *writer, const oq_scheme *scheme, const oq_quantized *quantized, uint32_t *codes,
                      float *scales, oq_error *err) {
    const oq_layer *layer = quantized->layer;
    size_t words = codes_shape(layer).sizes[1], groups = oq_shape_count(scales_shape(layer));
#pragma omp parallel for schedule(static)
    for (size_t row = 0; row < layer->rows; row++)
        oq_stream_pack(codes + row * words, quantized->codes + row * layer->columns, layer->columns, layer->grid.bits);
    float *biases = scales + groups;
    for (size_t i = 0; i < groups; i++) {
        oq_store_float(scales, scheme->model_type, i, quantized->grids[i].scale);
        oq_store_float(biases, scheme->model_type, i, -quantized->grids[i].zero * quantized->grids[i].scale);
    }
    size_t first_row = layer->stacked ? layer->expert * layer->rows : quantized->first_row;
    OQ_TRY(oq_writer_put_rows(writer, layer->name, ".weight", first_row, layer->rows, codes, err));
    OQ_TRY(oq_writer_put_rows(writer, layer->name, ".scales", first_row, layer->rows, scales, err));
    return oq_writer_put_rows(writer, layer->name, ".biases", first_row, layer->rows, biases, err);
}

static oq_status write_layer(oq_tensor_writer *writer, const oq_scheme *scheme, const oq_quantized *quantized,
                             oq_error *err) {
    uint32_t *codes = calloc(oq_shape_count(codes_shape(quantized->layer)), sizeof *codes);
    float *values = calloc(2 * oq_shape_count(scales_shape(quantized->layer)), sizeof *values);
    oq_status status = codes && values ? pack(writer, scheme, quantized, codes, values, err) : OQ_NO_MEMORY(err);
    free(codes);
    free(values);
    return status;
}

static json_t *describe_grid(oq_grid grid) {
    return json_pack("{s:i, s:i, s:s}", "group_size", (int)grid.group_size, "bits", grid.bits, "mode", "affine");
}

typedef struct {
    const oq_scheme *scheme;
    json_t *config;
} description;

static oq_status describe_exception(void *context, const oq_node *node, const oq_layer *layer, oq_error *err) {
    (void)node;
    const description *d = context;
    oq_layer stored = *layer;
    as_stored(d->scheme->model, &stored);
    return layer->grid.bits == d->scheme->grid.bits ||
                   json_object_set_new(d->config, stored.name, describe_grid(layer->grid)) == 0
               ? OQ_OK
               : OQ_NO_MEMORY(err);
}

static oq_status describe_router(void *context, const oq_node *node, const oq_layer *layer, oq_error *err) {
    oq_layer router = oq_scheme_router(((const description *)context)->scheme, layer);
    return router.grid.bits ? describe_exception(context, node, &router, err) : OQ_OK;
}

static bool describe(const oq_scheme *scheme, json_t *config) {
    json_t *own = describe_grid(scheme->grid);
    oq_error no_memory;
    return json_object_set_new(config, "quantization", own) == 0 &&
           oq_each_quantized(scheme, describe_exception, &(description){scheme, own}, &no_memory) == OQ_OK &&
           oq_model_each_layer(scheme->model, describe_router, &(description){scheme, own}, &no_memory) == OQ_OK &&
           spell_out(scheme->model, config);
}

static void warn(const oq_scheme *scheme, const oq_progress *progress) {
    oq_layer misfit = {0};
    for (oq_layer_walk w = {.model = scheme->model}; oq_next_layer(&w);)
        if (w.node->kind == OQ_NODE_LINEAR && w.layer.treatment == OQ_IGNORED && w.layer.columns % OQ_SMALLEST_RUN)
            misfit = w.layer;
    if (misfit.rows)
        oq_note(progress, "note: no group of MLX's divides the %zu inputs of %s, so such layers stay in float",
                misfit.columns, misfit.role);
    oq_note_text_limits(OQ_MLX, scheme->model, progress);
}

/* A layer may have a width and groups of its own, which its tensors show. */
static oq_status inspect(const oq_model *model, oq_packed *p, oq_error *err) {
    oq_layer *layer = &p->layer;
    const oq_tensor *codes = oq_model_find(model, layer->name, ".weight"),
                    *scales = oq_model_find(model, layer->name, ".scales");
    size_t bits = codes ? codes->shape.sizes[1 + layer->stacked] * 32 / layer->columns : 4,
           groups = scales->shape.sizes[1 + layer->stacked];
    if (!oq_model_find(model, layer->name, ".biases") || bits < 2 || bits > 8 || !groups || layer->columns % groups)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED,
                       "%s: %s is not in MLX's affine mode with 2 to 8 bits, which is what omniq reads", scales->file,
                       layer->name);
    layer->grid = (oq_grid){.bits = (int)bits, .group_size = layer->columns / groups, .kind = OQ_OFFSET_GRID};
    OQ_TRY(oq_model_require(model, layer, ".weight", "U32", codes_shape(layer), &p->codes, err));
    OQ_TRY(oq_model_require(model, layer, ".scales", NULL, scales_shape(layer), &p->scales, err));
    return oq_model_require(model, layer, ".biases", NULL, scales_shape(layer), &p->zeros, err);
}

static void unpack_row(const oq_packed *p, size_t row, uint8_t *codes, oq_group_grid *grids) {
    size_t groups = oq_layer_groups(&p->layer), size = p->layer.grid.group_size;
    oq_float_type scale_type = oq_tensor_type(&p->scales), bias_type = oq_tensor_type(&p->zeros);
    oq_stream_unpack(codes, p->codes.data + row * p->codes.shape.sizes[1] * sizeof(uint32_t), p->layer.columns,
                     p->layer.grid.bits);
    for (size_t g = 0; g < groups; g++)
        grids[g] = oq_affine_grid(oq_load_float(p->scales.data, scale_type, row * groups + g),
                                  oq_load_float(p->zeros.data, bias_type, row * groups + g), codes + g * size, size);
}

const oq_format oq_format_mlx = {
    .name = "mlx",
    .kind = OQ_MLX,
    .packs_head = true,
    .packs_embedding = true,
    .as_stored = as_stored,
    .supports_model = supports_model,
    .supports = supports,
    .settle = settle,
    .declare = declare,
    .write = write_layer,
    .describe = describe,
    .warn = warn,
    .endings = {".scales", ".weight", ".biases"},
    .inspect = inspect,
    .unpack_row = unpack_row,
};
