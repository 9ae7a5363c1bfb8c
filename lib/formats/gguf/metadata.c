#include "lib/formats/gguf/metadata.h"

#include <stdio.h>

#include "lib/formats/arithmetic.h"
#include "lib/formats/context.h"
#include "lib/formats/gguf/config.h"
#include "lib/formats/gguf/names.h"
#include "lib/formats/gguf/recipes.h"
#include "lib/formats/gguf/rope.h"
#include "lib/io/gguf.h"
#include "lib/tokenizer/to_gguf.h"

static bool all_blocks_have_experts(const oq_architecture *a) {
    return !json_array_size(a->dense_blocks) && a->sparse_step <= 1;
}

static const char *odd_setting(const oq_model *model, const char *architecture) {
    const oq_architecture *a = &model->architecture;
    const oq_family *family = model->family;
    if (family == &oq_family_falcon && (a->attention.alibi || !a->parallel))
        return "alibi, or attention that is not parallel";
    if (a->experts.count && !a->experts.normalize)
        return "norm_topk_prob: false";
    if (!all_blocks_have_experts(a))
        return "mlp_only_layers or decoder_sparse_step";
    if (fabs(a->attention.scale * sqrt(oq_gguf_score_divisor(architecture, a->n_blocks, a->width, a->heads)) - 1) >
        1e-5)
        return "this query_pre_attn_scalar";
    if (family == &oq_family_gemma2 && a->n_blocks < 2)
        return "a num_hidden_layers of 1";
    if ((family == &oq_family_qwen2 || family == &oq_family_phi3) && a->heads.heads * a->heads.head_size != a->width)
        return "this head_dim";
    return oq_gguf_odd_rope(model);
}

oq_status oq_gguf_check_model(const oq_model *model, oq_error *err) {
    const char *architecture = oq_gguf_architecture(model->family);
    if (!architecture)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "llama.cpp does not run %s models", model->family->model_type);
    OQ_TRY(oq_require_usual_arithmetic(model, "llama.cpp", err));
    const char *odd = odd_setting(model, architecture);
    return odd ? OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "llama.cpp does not apply %s in a %s model", odd,
                         model->family->model_type)
               : oq_require_useful_context(&oq_format_gguf, model, err);
}

typedef struct {
    json_t *metadata;
    const char *architecture;
    int failed;
} describing;

static void set(describing *d, const char *key, json_t *value) {
    char name[128];
    snprintf(name, sizeof name, "%s.%s", d->architecture, key);
    d->failed |= json_object_set_new(d->metadata, name, value);
}

/* Each leaves a 0 out. */
static void set_size(describing *d, const char *key, size_t value) {
    if (value)
        set(d, key, json_integer((json_int_t)value));
}

static void set_number(describing *d, const char *key, double value) {
    if (value != 0)
        set(d, key, json_real(value));
}

static void describe_rope(describing *d, const oq_model *model) {
    json_t *keys = oq_gguf_rope_keys(model), *value;
    const char *key;
    d->failed |= !keys;
    json_object_foreach(keys, key, value) set(d, key, json_incref(value));
    json_decref(keys);
}

/* llama.cpp aborts unless a Gemma with a window has blocks of both kinds, and Gemma 2 always has one. Where that is not
 * the model's own pattern, the window covers the whole context. */
static void describe_window(describing *d, const oq_model *model, size_t context) {
    bool own = oq_applies_window(&oq_format_gguf, model);
    if (!own && model->family != &oq_family_gemma2)
        return;
    size_t period = own ? oq_sliding_period(model) : 2;
    set_size(d, "attention.sliding_window", period == 1 ? 0 : own ? oq_window(model) : context);
    set_size(d, "attention.sliding_window_pattern", period);
}

static void describe_blocks(describing *d, const oq_model *model) {
    const oq_architecture *a = &model->architecture;
    size_t context = oq_declared_context(&oq_format_gguf, model).tokens;
    set_size(d, "block_count", a->n_blocks);
    set_size(d, "context_length", context);
    set_size(d, "vocab_size", a->vocabulary);
    set_size(d, "embedding_length", a->width);
    set_size(d, "feed_forward_length", a->mlp_width);
    set_size(d, "expert_count", a->experts.count);
    set_size(d, "expert_used_count", a->experts.picks);
    set_size(d, "expert_feed_forward_length", a->expert_width);
    set_size(d, "attention.head_count", a->heads.heads);
    set_size(d, "attention.head_count_kv", a->heads.kv_heads);
    set_size(d, "attention.key_length", a->heads.head_size);
    set_size(d, "attention.value_length", a->heads.head_size);
    set_number(d, a->norm.centered ? "attention.layer_norm_epsilon" : "attention.layer_norm_rms_epsilon",
               a->norm.epsilon);
    set_number(d, "attn_logit_softcapping", a->attention.cap);
    set_number(d, "final_logit_softcapping", a->logit_cap);
    describe_window(d, model, context);
}

/* Only for a model of that name does llama.cpp strip the spaces after special tokens, and it then needs these. */
static bool has_phi3_tokens(const json_t *metadata) {
    static const char *const needed[] = {"<unk>", "<s>", "</s>", "<|endoftext|>"};
    const json_t *tokens = json_object_get(metadata, OQ_GGML "tokens");
    size_t found = 0;
    for (size_t i = 0; i < json_array_size(tokens); i++)
        for (size_t k = 0; k < OQ_COUNT(needed); k++)
            found += strcmp(json_string_value(json_array_get(tokens, i)), needed[k]) == 0;
    return found == OQ_COUNT(needed);
}

/* It says "phi3" or "phi-3" exactly when llama.cpp should strip those spaces. */
static json_t *general_name(const oq_origin *origin, bool as_phi3) {
    if (as_phi3)
        return json_sprintf("%s%s", origin->name,
                            strcasestr(origin->name, "phi3") || strcasestr(origin->name, "phi-3") ? "" : " (phi3)");
    char name[2 * sizeof origin->name], *end = name;
    for (const char *rest = origin->name; *rest;) {
        size_t mark = strncasecmp(rest, "phi3", 4) == 0 ? 4 : strncasecmp(rest, "phi-3", 5) == 0 ? 5 : 0;
        end = mark ? stpcpy(mempcpy(end, rest, 3), " 3") : mempcpy(end, rest, 1);
        rest += mark ? mark : 1;
    }
    return json_stringn(name, (size_t)(end - name));
}

static bool describe_origin(const oq_origin *origin, bool as_phi3, json_t *metadata) {
    json_t *own =
        json_pack("{s:o, s:o*, s:o*, s:o*}", "general.name", general_name(origin, as_phi3), "general.license",
                  oq_licence_value(origin, "license"), "general.license.name", oq_licence_value(origin, "license_name"),
                  "general.license.link", oq_licence_value(origin, "license_link"));
    if (json_object_update_new(metadata, own) != 0)
        return false;
    if (!*origin->hub_name)
        return true;
    json_t *base =
        json_pack("{s:i, s:s, s:s%, s:s+}", "general.base_model.count", 1, "general.base_model.0.name", origin->name,
                  "general.base_model.0.organization", origin->hub_name, strcspn(origin->hub_name, "/"),
                  "general.base_model.0.repo_url", "https://huggingface.co/", origin->hub_name);
    return json_object_update_new(metadata, base) == 0;
}

oq_status oq_gguf_lay_out(oq_tensor_writer *writer, const oq_scheme *scheme, const oq_origin *origin,
                          uint64_t *file_bytes, oq_error *err) {
    const oq_model *model = scheme->model;
    describing d = {.architecture = oq_gguf_architecture(model->family)};
    d.metadata = json_pack("{s:s, s:i, s:i}", "general.architecture", d.architecture, "general.file_type",
                           scheme->recipe->file_type, "general.quantization_version", 2);
    describe_blocks(&d, model);
    describe_rope(&d, model);
    oq_gguf_declare_rope(writer, model);
    oq_status status =
        d.failed ? OQ_NO_MEMORY(err)
                 : oq_describe_tokenizer(model->tokenizer_directory.text,
                                         oq_model_directory_of(model, "generation_config.json"),
                                         oq_model_text_config(model), model->architecture.vocabulary, d.metadata, err);
    if (status == OQ_OK &&
        !describe_origin(origin, model->family == &oq_family_phi3 && has_phi3_tokens(d.metadata), d.metadata))
        status = OQ_NO_MEMORY(err);
    if (status == OQ_OK)
        status = oq_writer_lay_out_gguf(writer, d.metadata, file_bytes, err);
    json_decref(d.metadata);
    return status;
}
