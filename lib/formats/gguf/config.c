#include "lib/formats/gguf/config.h"

#include <stdio.h>

#include "lib/formats/gguf/names.h"
#include "lib/io/gguf.h"

/* It knows the two 27B Gemmas by their depth. */
double oq_gguf_score_divisor(const char *architecture, size_t blocks, size_t width, oq_heads heads) {
    bool is_27b =
        (strcmp(architecture, "gemma2") == 0 && blocks == 46) || (strcmp(architecture, "gemma3") == 0 && blocks == 62);
    return is_27b ? (double)width / (double)heads.heads : (double)heads.head_size;
}

typedef struct {
    const json_t *metadata;
    const oq_tensor_set *tensors;
    const char *architecture;
    json_t *config;
    int failed;
} reading;

static json_t *value_of(const reading *r, const char *key) {
    char name[256];
    snprintf(name, sizeof name, "%s.%s", r->architecture, key);
    return json_object_get(r->metadata, name);
}

static double number_of(const reading *r, const char *key, double fallback) {
    double number = json_number_value(value_of(r, key));
    return number > 0 && number < 1e30 ? number : fallback;
}

static size_t size_of(const reading *r, const char *key, size_t fallback) {
    return (size_t)fmin(number_of(r, key, (double)fallback), 1e9);
}

static bool has_tensor(const reading *r, const char *name) {
    return oq_tensor_set_find(r->tensors, name) != NULL;
}

static void add(reading *r, json_t *keys) {
    r->failed |= json_object_update_new(r->config, keys);
}

/* Each family reads the spelling that it knows, and passes over the others. */
static void copy_keys(reading *r) {
    static const struct {
        const char *from, *to[3];
    } keys[] = {
        {"block_count", {"num_hidden_layers"}},
        {"context_length", {"max_position_embeddings"}},
        {"embedding_length", {"hidden_size"}},
        {"feed_forward_length", {"intermediate_size", "n_inner", "ffn_hidden_size"}},
        {"expert_count", {"num_local_experts"}},
        {"expert_used_count", {"num_experts_per_tok"}},
        {"expert_feed_forward_length", {"moe_intermediate_size"}},
        {"attention.head_count", {"num_attention_heads", "num_key_value_heads", "num_kv_heads"}},
        {"attention.head_count_kv", {"num_key_value_heads", "num_kv_heads"}},
        {"attention.key_length", {"head_dim"}},
        {"attention.layer_norm_rms_epsilon", {"rms_norm_eps"}},
        {"attention.layer_norm_epsilon", {"layer_norm_epsilon"}},
        {"attention.sliding_window_pattern", {"sliding_window_pattern"}},
        {"attn_logit_softcapping", {"attn_logit_softcapping"}},
        {"final_logit_softcapping", {"final_logit_softcapping"}},
        {"rope.freq_base_swa", {"rope_local_base_freq"}},
    };
    for (size_t i = 0; i < OQ_COUNT(keys); i++)
        for (size_t k = 0; k < OQ_COUNT(keys[i].to) && keys[i].to[k] && value_of(r, keys[i].from); k++)
            r->failed |= json_object_set(r->config, keys[i].to[k], value_of(r, keys[i].from));
}

/* A vector that cannot be a head's factors gives an empty list, which is refused later. */
static json_t *list_of(const oq_tensor *vector) {
    json_t *list = json_array();
    size_t count = vector && strcmp(vector->dtype, "F32") == 0 ? oq_shape_count(vector->shape) : 0;
    for (size_t i = 0; count <= OQ_WIDEST_HEAD && i < count; i++)
        json_array_append_new(list, json_real(oq_load_float(vector->data, OQ_F32, i)));
    return list;
}

/* Llama 3's scaling comes as a factor for each pair, which is what longrope has too. */
static json_t *rope_scaling(const reading *r) {
    const oq_tensor *always = oq_tensor_set_find(r->tensors, "rope_freqs.weight");
    const oq_tensor *near = always ? always : oq_tensor_set_find(r->tensors, "rope_factors_short.weight");
    const oq_tensor *far = always ? always : oq_tensor_set_find(r->tensors, "rope_factors_long.weight");
    const char *type = json_string_value(value_of(r, "rope.scaling.type"));
    double factor = number_of(r, "rope.scaling.factor", number_of(r, "rope.scale_linear", 1));
    if (near || far)
        return json_pack("{s:s, s:o, s:o, s:f}", "rope_type", "longrope", "short_factor", list_of(near), "long_factor",
                         list_of(far), "attention_factor", number_of(r, "rope.scaling.attn_factor", 1));
    bool scaled = type ? strcmp(type, "yarn") == 0 || (factor != 1 && strcmp(type, "none") != 0) : factor != 1;
    if (!scaled)
        return json_null();
    double attention_factor = (1 + 0.1 * log(fmax(factor, 1))) * number_of(r, "rope.scaling.attn_factor", 1);
    return json_pack("{s:o, s:f, s:f}", "rope_type", oq_json_text(type ? type : "linear"), "factor", factor,
                     "attention_factor", attention_factor);
}

static void add_derived_keys(reading *r, const oq_family *family) {
    const oq_tensor *embedding = oq_tensor_set_find(r->tensors, "token_embd.weight");
    size_t width = size_of(r, "embedding_length", 1), heads = size_of(r, "attention.head_count", 1);
    oq_heads shape = {.heads = heads ? heads : 1};
    shape.head_size = size_of(r, "attention.key_length", width / shape.heads);
    double rotary_dim =
        number_of(r, "rope.dimension_count", (double)shape.head_size) / fmax((double)shape.head_size, 1);
    bool slides = family == &oq_family_gemma2 || family == &oq_family_gemma3_text;
    size_t sliding_window = slides ? size_of(r, "attention.sliding_window", family == &oq_family_gemma2 ? 4096 : 0) : 0;
    add(r,
        json_pack("{s:I, s:b, s:b, s:b, s:b, s:b, s:i}", "vocab_size",
                  (json_int_t)(embedding ? embedding->shape.sizes[0] : 1), "tie_word_embeddings",
                  !has_tensor(r, "output.weight"), "attention_bias", has_tensor(r, "blk.0.attn_output.bias"),
                  "mlp_bias", has_tensor(r, "blk.0.ffn_down.bias"), "norm_topk_prob", true, "new_decoder_architecture",
                  true, "num_ln_in_parallel_attn", 1 + has_tensor(r, "blk.0.attn_norm_2.weight")));
    add(r, json_pack("{s:o, s:f, s:f, s:f, s:o, s:f}", "sliding_window",
                     sliding_window ? json_integer((json_int_t)sliding_window) : json_null(), "query_pre_attn_scalar",
                     oq_gguf_score_divisor(r->architecture, size_of(r, "block_count", 0), width, shape), "rope_theta",
                     number_of(r, "rope.freq_base", 1e4), "partial_rotary_factor", rotary_dim, "rope_scaling",
                     rope_scaling(r), "original_max_position_embeddings",
                     number_of(r, "rope.scaling.original_context_length", number_of(r, "context_length", 1))));
}

oq_status oq_gguf_open_model(oq_model *model, const char *path, oq_error *err) {
    OQ_TRY(oq_tensor_set_open_gguf(&model->tensors, path, err));
    reading r = {.metadata = oq_gguf_metadata(model->tensors.shards), .tensors = &model->tensors};
    r.architecture = json_string_value(json_object_get(r.metadata, "general.architecture"));
    const oq_family *family =
        r.architecture ? oq_gguf_family(r.architecture, size_of(&r, "expert_count", 0) != 0) : NULL;
    if (!family)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "%s: general.architecture is \"%.100s\", which omniq does not know",
                       path, r.architecture ? r.architecture : "");
    model->config_name = "metadata";
    r.config = json_pack("{s:s}", "model_type", family->model_type);
    copy_keys(&r);
    add_derived_keys(&r, family);
    oq_status status = oq_model_take_config(model, r.config, path, err);
    model->architecture.norm.gain_offset = 0; /* GGUF holds Gemma's gains whole */
    return r.failed ? OQ_NO_MEMORY(err) : status;
}
