#include "lib/eval/stop_tokens.h"

#include "lib/io/gguf.h"
#include "lib/io/json.h"

/* The key holds one id or a list of them, or is missing. */
static oq_status add_ids(json_t *ids, const json_t *object, const char *key, oq_error *err) {
    json_t *value = json_object_get(object, key);
    int failed = json_is_array(value)     ? json_array_extend(ids, value)
                 : json_is_integer(value) ? json_array_append(ids, value)
                                          : 0;
    return failed ? OQ_NO_MEMORY(err) : OQ_OK;
}

static oq_status add_from_gguf(json_t *ids, const oq_model *model, oq_error *err) {
    static const char *const keys[] = {OQ_GGML "eos_token_id", OQ_GGML "eot_token_id", OQ_GGML "eom_token_id"};
    for (size_t i = 0; i < OQ_COUNT(keys); i++)
        OQ_TRY(add_ids(ids, oq_gguf_metadata(model->tensors.shards), keys[i], err));
    return OQ_OK;
}

/* The first config that names any overrules the others, as in transformers. */
static oq_status add_from_configs(json_t *ids, const oq_model *model, oq_error *err) {
    json_t *generation = NULL;
    const char *name = "generation_config.json";
    oq_status status = oq_json_read_if_present(oq_model_directory_of(model, name), name, &generation, err);
    const json_t *configs[] = {generation, model->config, oq_model_text_config(model)};
    for (size_t i = 0; i < OQ_COUNT(configs) && status == OQ_OK && !json_array_size(ids); i++)
        status = add_ids(ids, configs[i], "eos_token_id", err);
    json_decref(generation);
    return status;
}

oq_status oq_read_stop_tokens(const oq_checkpoint *checkpoint, json_t **ids, oq_error *err) {
    *ids = json_array();
    if (!*ids)
        return OQ_NO_MEMORY(err);
    return (checkpoint->format == &oq_format_gguf ? add_from_gguf : add_from_configs)(*ids, &checkpoint->model, err);
}

bool oq_is_stop_token(const json_t *ids, int32_t token) {
    for (size_t i = 0; i < json_array_size(ids); i++)
        if (json_is_integer(json_array_get(ids, i)) && json_integer_value(json_array_get(ids, i)) == token)
            return true;
    return false;
}
