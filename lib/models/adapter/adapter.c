#include "lib/models/adapter/adapter.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "lib/models/adapter/factors.h"
#include "lib/models/names.h"

#define TOKEN_ROWS ".token_adapter.trainable_tokens_delta"

oq_status oq_adapter_read_settings(oq_model *model, oq_error *err) {
    oq_path path;
    struct stat info;
    OQ_TRY(oq_path_join(&path, model->directory.text, OQ_ADAPTER_CONFIG, err));
    if (lstat(path.text, &info) != 0) /* a dangling link must not pass for no adapter */
        return OQ_OK;
    model->adapter = calloc(1, sizeof *model->adapter);
    return model->adapter ? oq_adapter_settings_read(&model->adapter->settings, model->directory.text, err)
                          : OQ_NO_MEMORY(err);
}

void oq_adapter_free(oq_adapter *adapter) {
    if (!adapter)
        return;
    for (size_t i = 0; i < adapter->n_rewritten; i++)
        oq_unmap_file(&adapter->rewritten[i]);
    oq_adapter_settings_free(&adapter->settings);
    oq_tensor_set_free(&adapter->tensors);
    free(adapter->used);
    free(adapter->changes);
    free(adapter->rewritten);
    free(adapter);
}

const oq_lora *oq_pending_change(const oq_model *model, const oq_tensor *tensor) {
    const oq_lora *change = model->adapter && tensor ? &model->adapter->changes[tensor - model->tensors.tensors] : NULL;
    return change && change->rank ? change : NULL;
}

/* Some trainers save the state_dict as it is, with the adapter's name in it. */
static oq_status settle_names(oq_tensor_set *set, json_t *names, oq_error *err) {
    for (size_t i = 0; i < set->count; i++) {
        oq_tensor *tensor = &set->tensors[i];
        oq_tensor_name name = oq_unwrapped_name(tensor->name);
        char *own_name = strstr(name.text, ".default");
        if (own_name)
            memmove(own_name, own_name + strlen(".default"), strlen(own_name + strlen(".default")) + 1);
        oq_float_type type;
        if (!oq_dtype_is_float(tensor->dtype, &type))
            return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "%s: tensor %s is %s; bring an adapter in F32, F16 or BF16",
                           tensor->file, tensor->name, tensor->dtype);
        if (json_array_append_new(names, json_string_nocheck(name.text)) != 0)
            return OQ_NO_MEMORY(err);
        tensor->name = json_string_value(json_array_get(names, i));
    }
    return oq_tensor_set_replace(set, set->tensors, set->count, err);
}

static oq_status open_tensors(oq_adapter *adapter, const char *directory, oq_error *err) {
    const oq_weights_file *file = &oq_adapter_files[!oq_directory_has(directory, oq_adapter_files[0].name)];
    if (!oq_directory_has(directory, file->name))
        return OQ_FAIL(err, OQ_ERR_INPUT,
                       "%s has an " OQ_ADAPTER_CONFIG " but neither %s nor %s; bring the adapter's weights, or remove "
                       "that file if they are merged already",
                       directory, oq_adapter_files[0].name, oq_adapter_files[1].name);
    OQ_TRY(oq_tensor_set_open(&adapter->tensors, directory, file, err));
    if (!adapter->tensors.count)
        return OQ_FAIL(err, OQ_ERR_INPUT, "%s/%s has no tensors; save the adapter again", directory, file->name);
    json_t *names = json_array();
    oq_status status = settle_names(&adapter->tensors, names, err);
    json_decref(names);
    adapter->used = calloc(adapter->tensors.count, sizeof *adapter->used);
    return adapter->used ? status : OQ_NO_MEMORY(err);
}

/* Gives the tensor a scratch file of its own, in this type and with its pending change merged. */
static oq_status rewrite(oq_model *model, oq_tensor *tensor, oq_float_type type, oq_error *err) {
    oq_adapter *adapter = model->adapter;
    oq_lora *change = &adapter->changes[tensor - model->tensors.tensors];
    oq_mapped_file *files = reallocarray(adapter->rewritten, adapter->n_rewritten + 1, sizeof *files);
    if (!files)
        return OQ_NO_MEMORY(err);
    adapter->rewritten = files;
    oq_mapped_file *file = &files[adapter->n_rewritten++];
    *file = (oq_mapped_file){0};
    oq_status status = oq_map_scratch(NULL, oq_shape_count(tensor->shape) * oq_float_size(type), file, err);
    if (status != OQ_OK) {
        oq_add_context(err, "merging the adapter into %s", tensor->name);
        return status;
    }
    change->rows = tensor->shape.sizes[0];
    change->columns = oq_shape_count(tensor->shape) / change->rows;
    OQ_TRY(oq_lora_merge_table(change, tensor, type, (void *)file->data, err));
    *change = (oq_lora){0};
    *tensor = (oq_tensor){tensor->name, oq_dtype_name(type), tensor->shape, file->data, file->size, tensor->file};
    return OQ_OK;
}

static const json_t *trained_tokens(const oq_adapter *adapter, const char *module) {
    json_t *ids = json_object_get(adapter->settings.config, "trainable_token_indices"), *first = NULL;
    for (void *at = json_object_iter(ids); at; at = json_object_iter_next(ids, at)) {
        if (oq_name_ends_with(module, json_object_iter_key(at)))
            return json_object_iter_value(at);
        first = first ? first : json_object_iter_value(at); /* a tied head takes the embedding's */
    }
    return first ? first : ids;
}

/* For trainable_token_indices, where the adapter holds some rows of a table. */
static oq_status put_token_rows(oq_model *model, const oq_tensor *rows, const char *module, oq_tensor *table,
                                oq_error *err) {
    const json_t *ids = trained_tokens(model->adapter, module);
    size_t columns = oq_shape_columns(table->shape);
    bool fits = table->shape.rank == 2 && oq_shape_equal(rows->shape, OQ_MATRIX(json_array_size(ids), columns));
    for (size_t i = 0; i < json_array_size(ids); i++)
        fits &= json_is_integer(json_array_get(ids, i)) &&
                (size_t)json_integer_value(json_array_get(ids, i)) < table->shape.sizes[0];
    if (!fits)
        return OQ_FAIL(err, OQ_ERR_INPUT,
                       "%s: tensor %s and trainable_token_indices do not fit %s, of shape %s; if the vocabulary was "
                       "resized, save the adapter with save_embedding_layers=True",
                       rows->file, rows->name, table->name, oq_shape_format(table->shape).text);
    oq_float_type type = oq_tensor_type(table), own = oq_tensor_type(rows);
    oq_lora *change = &model->adapter->changes[table - model->tensors.tensors], later = *change;
    *change = (oq_lora){0};
    OQ_TRY(rewrite(model, table, type, err));
    *change = later;
    for (size_t i = 0; i < json_array_size(ids); i++)
        oq_convert_floats((char *)table->data +
                              (size_t)json_integer_value(json_array_get(ids, i)) * columns * oq_float_size(type),
                          type, rows->data + i * columns * oq_float_size(own), own, columns);
    return OQ_OK;
}

static oq_status merge_token_rows(oq_model *model, oq_tensor *embedding, oq_tensor *head, oq_error *err) {
    oq_adapter *adapter = model->adapter;
    bool tied = head && head->data == embedding->data;
    const uint8_t *untouched = embedding->data;
    for (size_t i = 0; i < adapter->tensors.count; i++) {
        const oq_tensor *rows = &adapter->tensors.tensors[i];
        if (!oq_name_ends_with(rows->name, &TOKEN_ROWS[1]) || strlen(rows->name) < strlen(TOKEN_ROWS))
            continue;
        oq_tensor_name module;
        snprintf(module.text, sizeof module.text, "%.*s", (int)(strlen(rows->name) - strlen(TOKEN_ROWS)), rows->name);
        oq_tensor *table = oq_adapted_tensor(model, module.text, ".weight");
        adapter->used[i] = table && (table == embedding || table == head);
        if (adapter->used[i])
            OQ_TRY(put_token_rows(model, rows, module.text, table, err));
    }
    if (tied && head->data == untouched)
        head->data = embedding->data;
    return OQ_OK;
}

/* The tables keep the base's type, as in transformers, though trainers often save theirs in F32. */
static oq_status merge_outside_blocks(oq_model *model, oq_float_type table_type, oq_error *err) {
    oq_tensor *embedding = oq_adapted_tensor(model, model->family->embedding, ".weight"),
              *head = oq_adapted_tensor(model, model->family->head, ".weight");
    OQ_TRY(merge_token_rows(model, embedding, head, err));
    for (oq_tensor *tensor = model->tensors.tensors; tensor < model->tensors.tensors + model->tensors.count; tensor++) {
        bool is_adapters_table =
            (tensor == embedding || tensor == head) && tensor->file == model->adapter->tensors.shards->path;
        oq_float_type type = is_adapters_table ? table_type : oq_tensor_type(tensor);
        bool waits = tensor->shape.rank == 2 && oq_model_place_of(model, tensor) == OQ_IN_BLOCK;
        if ((oq_pending_change(model, tensor) && !waits) || type != oq_tensor_type(tensor))
            OQ_TRY(rewrite(model, tensor, type, err));
    }
    return OQ_OK;
}

static oq_status refuse_unused(const oq_model *model, oq_error *err) {
    const oq_adapter *adapter = model->adapter;
    for (size_t i = 0; i < adapter->tensors.count; i++)
        if (!adapter->used[i])
            return OQ_FAIL(err, OQ_ERR_INPUT,
                           "%s: tensor %s has no place in this %s model with this " OQ_ADAPTER_CONFIG
                           "; check that the adapter belongs to %s",
                           adapter->tensors.tensors[i].file, adapter->tensors.tensors[i].name,
                           model->family->model_type, model->base_directory.text);
    return OQ_OK;
}

oq_status oq_adapter_apply(oq_model *model, oq_error *err) {
    oq_adapter *adapter = model->adapter;
    if (!adapter)
        return OQ_OK;
    if (oq_model_quantization(model))
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED,
                       "%s is an adapter for %s, which is quantized; omniq merges one only into weights in F32, F16 or "
                       "BF16, so give it that model as its base",
                       adapter->settings.path.text, model->base_directory.text);
    const oq_tensor *table = oq_model_find(model, model->family->embedding, ".weight");
    if (!table && model->architecture.tied)
        table = oq_model_find(model, model->family->head, ".weight");
    oq_float_type table_type;
    if (!table || !oq_dtype_is_float(table->dtype, &table_type)) { /* refused as it would be without an adapter */
        oq_layer layer = oq_model_outer(model, OQ_EMBEDDING);
        return oq_model_require(model, &layer, ".weight", NULL, oq_stored_shape(&layer), NULL, err);
    }
    OQ_TRY(open_tensors(adapter, model->directory.text, err));
    OQ_TRY(oq_adapter_replace_modules(model, err));
    adapter->changes = calloc(model->tensors.count, sizeof *adapter->changes);
    OQ_TRY(adapter->changes ? oq_adapter_match_factors(model, err) : OQ_NO_MEMORY(err));
    OQ_TRY(merge_outside_blocks(model, table_type, err));
    return refuse_unused(model, err);
}
