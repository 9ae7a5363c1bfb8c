#include "lib/formats/gguf/metadata.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>

#include "lib/formats/arithmetic.h"
#include "lib/formats/context.h"
#include "lib/formats/gguf/head_gains.h"
#include "lib/formats/gguf/recipes.h"
#include "lib/io/gguf.h"
#include "lib/tokenizer/to_gguf.h"

/* ---- RoPE ----
 * Every architecture has linear scaling, YaRN's usual ramp and an attention factor. Some also take a factor
 * for each pair, which can stand for any scaling. */

/* The pair at which YaRN's ramp starts or ends, before it is rounded. */
static double ramp_end(const oq_model *model, oq_rope_summary rope, double beta) {
    double rotary_dim = (double)model->architecture.rope.rotary_dim;
    return fmin(fmax(rotary_dim * log(rope.trained_positions / (2 * M_PI * beta)) / (2 * log(rope.theta)), 0),
                rotary_dim - 1);
}

/* GGUF has keys for the betas, but llama.cpp passes over them in these architectures. */
static bool has_usual_ramp(const oq_model *model, oq_rope_summary rope) {
    double start = ramp_end(model, rope, oq_rope_setting(rope, "beta_fast", 32));
    double end = ramp_end(model, rope, oq_rope_setting(rope, "beta_slow", 1));
    bool rounded = rope.truncates || model->family->llama_cpp.rope_factors == OQ_WHOLE_RAMP;
    return (rounded ? floor(start) : start) == floor(ramp_end(model, rope, 32)) &&
           (rounded ? ceil(end) : end) == ceil(ramp_end(model, rope, 1));
}

static bool needs_factors(const oq_model *model, oq_rope_summary rope) {
    return oq_is_rope(rope, "llama3") || oq_is_rope(rope, "longrope") || oq_is_rope(rope, "proportional") ||
           (oq_is_rope(rope, "yarn") && !has_usual_ramp(model, rope));
}

static bool is_yarn(const oq_model *model, oq_rope_summary rope) {
    return oq_is_rope(rope, "yarn") && has_usual_ramp(model, rope);
}

/* What llama.cpp does not work out for itself. */
static double extra_attention_factor(const oq_model *model, oq_rope_summary rope) {
    double extra = rope.attention_factor / (is_yarn(model, rope) ? oq_usual_yarn_attention_factor(rope) : 1);
    return fabs(extra - 1) < 1e-6 ? 1 : extra;
}

static bool takes_any_factors(const oq_model *model) {
    return model->family->llama_cpp.rope_factors == OQ_ANY_FACTORS;
}

/* The keys, without the architecture's prefix. NULL when memory runs out. */
static json_t *rope_keys(const oq_model *model) {
    const oq_rope_spec *spec = &model->architecture.rope;
    if (!spec->rotary_dim)
        return json_object();
    oq_rope_summary rope = oq_model_rope(model, false, 0, NULL);
    bool yarn = is_yarn(model, rope), stretches = yarn || oq_is_rope(rope, "linear"),
         switches = oq_is_rope(rope, "longrope");
    double extra = extra_attention_factor(model, rope);
    return json_pack("{s:I, s:f, s:o*, s:s*, s:o*, s:o*, s:o*}", "rope.dimension_count", (json_int_t)spec->rotary_dim,
                     "rope.freq_base", rope.theta, "rope.freq_base_swa",
                     spec->local_theta > 0 ? json_real(oq_model_rope(model, true, 0, NULL).theta) : NULL,
                     "rope.scaling.type", stretches || (switches && takes_any_factors(model)) ? rope.type : NULL,
                     "rope.scaling.factor", stretches ? json_real(rope.factor) : NULL,
                     "rope.scaling.original_context_length",
                     yarn || switches ? json_integer((json_int_t)rope.trained_positions) : NULL,
                     "rope.scaling.attn_factor", switches || extra != 1 ? json_real(extra) : NULL);
}

typedef struct {
    const char *name;
    size_t length; /* of the windows that it is for */
} factor_tensor;

/* Up to the first without a name. */
static const factor_tensor *factor_tensors(const oq_model *model) {
    static const factor_tensor none[] = {{0}}, one[] = {{"rope_freqs", 0}, {0}},
                               two[] = {{"rope_factors_short", 0}, {"rope_factors_long", SIZE_MAX}, {0}};
    oq_rope_summary rope = oq_model_rope(model, false, 0, NULL);
    if (!needs_factors(model, rope))
        return none;
    return takes_any_factors(model) && !oq_is_rope(rope, "longrope") ? one : two;
}

static void declare_rope(oq_tensor_writer *writer, const oq_model *model) {
    for (const factor_tensor *t = factor_tensors(model); t->name; t++)
        oq_writer_declare(writer, t->name, ".weight", "F32", OQ_VECTOR(model->architecture.rope.rotary_dim / 2));
}

oq_status oq_gguf_put_rope(oq_tensor_writer *writer, const oq_model *model, oq_error *err) {
    float *freq_factors = calloc(model->architecture.rope.rotary_dim / 2 + 1, sizeof *freq_factors);
    oq_status status = freq_factors ? OQ_OK : OQ_NO_MEMORY(err);
    for (const factor_tensor *t = factor_tensors(model); status == OQ_OK && t->name; t++) {
        oq_model_rope(model, false, t->length, freq_factors);
        status = oq_writer_put(writer, t->name, ".weight", freq_factors, err);
    }
    free(freq_factors);
    return status;
}

/* ---- What llama.cpp passes over ---- */

oq_status oq_gguf_check_model(const oq_model *model, oq_error *err) {
    const oq_llama_cpp_traits *traits = &model->family->llama_cpp;
    if (!traits->architecture)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "llama.cpp does not run %s models", model->family->model_type);
    OQ_TRY(oq_require_usual_arithmetic(model, "llama.cpp", &traits->rules, err));
    oq_rope_summary rope = oq_model_rope(model, false, 0, NULL);
    bool lacks_factors =
        needs_factors(model, rope) && !takes_any_factors(model) && traits->rope_factors != OQ_LONGROPE_FACTORS;
    bool scales_all_blocks = model->architecture.rope.local_rotary_dim && !traits->scales_global_blocks;
    const oq_unapplied settings[] = {
        {lacks_factors && oq_is_rope(rope, "llama3"), "the rope_type llama3"},
        {lacks_factors && oq_is_rope(rope, "longrope"), "the rope_type longrope"},
        {lacks_factors && oq_is_rope(rope, "proportional"), "the rope_type proportional"},
        {lacks_factors && rope.truncates, "YaRN's beta_fast and beta_slow, other than 32 and 1,"},
        {lacks_factors, "YaRN's truncate: false"},
        {scales_all_blocks && extra_attention_factor(model, rope) != 1, "YaRN's attention_factor or mscale"},
    };
    OQ_TRY(oq_refuse_unapplied(model, "llama.cpp", settings, OQ_COUNT(settings), err));
    return oq_require_useful_context(OQ_GGUF, model, err);
}

/* ---- The keys ---- */

/* Those that follow the architecture's name. A 0 is left out. NULL when memory runs out. */
static json_t *own_keys(const oq_model *model) {
    const oq_architecture *a = &model->architecture;
    const struct {
        const char *key;
        size_t size;
        double number;
    } all[] = {
        {"block_count", .size = a->n_blocks},
        {"context_length", .size = oq_declared_context(OQ_GGUF, model).tokens},
        {"vocab_size", .size = a->vocabulary},
        {"embedding_length", .size = a->width},
        {"feed_forward_length", .size = a->mlp_width},
        {"expert_count", .size = a->experts.count},
        {"expert_used_count", .size = a->experts.top_k},
        {"expert_feed_forward_length", .size = a->expert_width},
        {"expert_shared_feed_forward_length", .size = a->shared_width},
        {"attention.head_count", .size = a->heads.heads},
        {"attention.head_count_kv", .size = a->heads.kv_heads},
        {"attention.key_length", .size = a->heads.head_size},
        {"attention.value_length", .size = a->heads.head_size},
        {a->norm.centered ? "attention.layer_norm_epsilon" : "attention.layer_norm_rms_epsilon",
         .number = a->norm.epsilon},
        {"attn_logit_softcapping", .number = a->attention.cap},
        {"final_logit_softcapping", .number = a->logit_cap},
    };
    json_t *keys = json_object();
    int failed = 0;
    for (size_t i = 0; i < OQ_COUNT(all); i++)
        if (all[i].size || all[i].number != 0)
            failed |= json_object_set_new(
                keys, all[i].key, all[i].size ? json_integer((json_int_t)all[i].size) : json_real(all[i].number));
    failed |= json_object_update_new(keys, rope_keys(model));
    oq_facts facts = oq_facts_of(model);
    return oq_json_unless(
        failed || (model->family->llama_cpp.describe && model->family->llama_cpp.describe(&facts, keys)), keys);
}

static bool add_own_keys(const oq_model *model, json_t *metadata) {
    json_t *keys = own_keys(model), *value;
    const char *key;
    int failed = !keys;
    json_object_foreach(keys, key, value) {
        char name[128];
        snprintf(name, sizeof name, "%s.%s", model->family->llama_cpp.architecture, key);
        failed |= json_object_set(metadata, name, value);
    }
    json_decref(keys);
    return !failed;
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

/* A source that is a GGUF file says all of it already, and more than omniq could say again. */
static oq_status lay_out_as_source(oq_tensor_writer *writer, const oq_scheme *scheme, uint64_t *file_bytes,
                                   oq_error *err) {
    static const char *const of_the_file[] = {"general.alignment", "split.no", "split.count", "split.tensors.count"};
    json_t *metadata = json_copy((json_t *)oq_gguf_metadata(scheme->model->tensors.shards));
    for (size_t i = 0; i < OQ_COUNT(of_the_file); i++)
        json_object_del(metadata, of_the_file[i]);
    json_t *own =
        json_pack("{s:i, s:i}", "general.file_type", scheme->recipe->file_type, "general.quantization_version", 2);
    oq_status status = json_object_update_new(metadata, own) == 0
                           ? oq_writer_lay_out_gguf(writer, metadata, file_bytes, err)
                           : OQ_NO_MEMORY(err);
    json_decref(metadata);
    return status;
}

oq_status oq_gguf_lay_out(oq_tensor_writer *writer, const oq_scheme *scheme, const oq_origin *origin,
                          uint64_t *file_bytes, oq_error *err) {
    const oq_model *model = scheme->model;
    assert(scheme->recipe);
    if (model->is_gguf)
        return lay_out_as_source(writer, scheme, file_bytes, err);
    json_t *metadata = json_pack("{s:s, s:i, s:i}", "general.architecture", model->family->llama_cpp.architecture,
                                 "general.file_type", scheme->recipe->file_type, "general.quantization_version", 2);
    declare_rope(writer, model);
    oq_declare_head_gains(writer, model);
    oq_status status =
        !add_own_keys(model, metadata)
            ? OQ_NO_MEMORY(err)
            : oq_describe_tokenizer(oq_model_tokenizer(model), oq_model_directory_of(model, "generation_config.json"),
                                    oq_model_text_config(model), model->architecture.vocabulary, metadata, err);
    if (status == OQ_OK &&
        !describe_origin(origin, model->family->llama_cpp.strips_spaces && has_phi3_tokens(metadata), metadata))
        status = OQ_NO_MEMORY(err);
    if (status == OQ_OK)
        status = oq_writer_lay_out_gguf(writer, metadata, file_bytes, err);
    json_decref(metadata);
    return status;
}
