/* Opening and freeing a model: which of its files are read, and from where. */
#include <dirent.h>
#include <fnmatch.h>
#include <stdlib.h>

#include "lib/hub/locate.h"
#include "lib/hub/side_files.h"
#include "lib/models/adapter/adapter.h"
#include "lib/tokenizer/tokenizer.h"

/* The settings of one tokenizer may name tokens that another's vocabulary lacks, so they are not mixed. */
static oq_status choose_tokenizer(oq_model *model, oq_error *err) {
    static const char *const settings[] = {"tokenizer_config.json", "added_tokens.json", "special_tokens_map.json",
                                           "chat_template.jinja"};
    const char *directory = model->directory.text;
    bool uses_base = !oq_has_tokenizer_files(directory) && oq_has_tokenizer_files(model->base_directory.text);
    model->tokenizer_directory = uses_base ? model->base_directory : model->directory;
    for (size_t i = 0; uses_base && i < OQ_COUNT(settings); i++)
        if (oq_directory_has(directory, settings[i]))
            return OQ_FAIL(err, OQ_ERR_INPUT,
                           "%s has %s but no tokenizer.json; copy the rest of the tokenizer there, or remove that file "
                           "to use the tokenizer of %s",
                           directory, settings[i], model->base_directory.text);
    return OQ_OK;
}

oq_status oq_model_read_config(oq_model *model, const char *directory, oq_error *err) {
    OQ_TRY(oq_path_format(&model->directory, err, "%s", directory));
    model->base_directory = model->directory;
    OQ_TRY(oq_adapter_read_settings(model, err));
    if (oq_is_adapter_alone(directory))
        OQ_TRY(oq_locate_base(directory, &(oq_locate_options){0}, &model->base_directory, err));
    OQ_TRY(choose_tokenizer(model, err));
    oq_path path;
    OQ_TRY(oq_path_join(&path, model->base_directory.text, "config.json", err));
    if (!oq_is_file(path.text))
        return OQ_FAIL(err, OQ_ERR_INPUT, "%s has no config.json; give the directory of a Hugging Face model",
                       model->base_directory.text);
    model->config_name = "config.json";
    json_t *config;
    OQ_TRY(oq_json_read(path.text, &config, err));
    return oq_model_take_config(model, config, NULL, path.text, err);
}

static int is_ranks_shard(const struct dirent *entry) {
    return fnmatch("shard-[0-9]*-model-[0-9]*-of-[0-9]*.safetensors", entry->d_name, 0) == 0;
}

/* transformers prefers these to any other weights. */
static oq_status refuse_distributed(const char *directory, oq_error *err) {
    struct dirent **shards = NULL;
    int count = scandir(directory, &shards, is_ranks_shard, alphasort);
    if (count > 0)
        oq_set_message(err,
                       "%s has a distributed checkpoint (%s), whose tensors are split among ranks; load it in "
                       "transformers, and save_pretrained it to another directory",
                       directory, shards[0]->d_name);
    for (int i = 0; i < count; i++)
        free(shards[i]);
    free(shards);
    return count > 0 ? OQ_ERR_UNSUPPORTED : OQ_OK;
}

oq_status oq_model_open_weights(oq_model *model, oq_error *err) {
    const char *directory = model->base_directory.text;
    OQ_TRY(refuse_distributed(directory, err));
    oq_weights_file named;
    if (oq_named_weights_file(model->config, &named, err) != OQ_OK) {
        oq_add_context(err, "%s", directory);
        return OQ_ERR_INPUT;
    }
    if (named.name && !oq_directory_has(directory, named.name))
        return OQ_FAIL(err, OQ_ERR_INPUT,
                       "%s lacks %s, which " OQ_WEIGHTS_KEY
                       " in its config.json names; bring that file, or remove the key",
                       directory, named.name);
    OQ_TRY(named.name ? oq_tensor_set_open(&model->tensors, directory, &named, err)
                      : oq_tensor_set_open_directory(&model->tensors, directory, err));
    json_object_del(model->config, OQ_WEIGHTS_KEY);
    return OQ_OK;
}

void oq_model_free(oq_model *model) {
    json_decref(model->config);
    json_decref(model->ignored);
    json_decref(model->widths);
    json_decref(model->plain_layers);
    free(model->grids);
    free(model->own_family);
    free(model->encodings);
    oq_adapter_free(model->adapter);
    oq_tensor_set_free(&model->tensors);
    *model = (oq_model){0};
}

const char *oq_model_directory_of(const oq_model *model, const char *name) {
    static const char *const tokenizer_files[] = {"*token*", "vocab.json", "merges.txt", "*chat_template*"};
    for (size_t i = 0; i < OQ_COUNT(tokenizer_files); i++)
        if (fnmatch(tokenizer_files[i], name, 0) == 0)
            return model->tokenizer_directory.text;
    return oq_directory_has(model->directory.text, name) ? model->directory.text : model->base_directory.text;
}

oq_tokenizer_source oq_model_tokenizer(const oq_model *model) {
    return (oq_tokenizer_source){model->tokenizer_directory.text, model->family->tokenizer};
}

static oq_status add_side_files(const oq_model *model, const char *directory, json_t *names, oq_error *err) {
    json_t *found;
    OQ_TRY(oq_list_side_files(directory, &found, err));
    int failed = 0;
    for (size_t i = 0, at = 0; i < json_array_size(found); i++) {
        const char *name = json_string_value(json_array_get(found, i));
        while (at < json_array_size(names) && strcmp(json_string_value(json_array_get(names, at)), name) < 0)
            at++;
        if (strcmp(oq_model_directory_of(model, name), directory) == 0)
            failed |= json_array_insert(names, at, json_array_get(found, i));
    }
    json_decref(found);
    return failed ? OQ_NO_MEMORY(err) : OQ_OK;
}

oq_status oq_model_side_files(const oq_model *model, json_t **names, oq_error *err) {
    *names = json_array();
    OQ_TRY(*names ? add_side_files(model, model->directory.text, *names, err) : OQ_NO_MEMORY(err));
    bool has_base = strcmp(model->base_directory.text, model->directory.text) != 0;
    return has_base ? add_side_files(model, model->base_directory.text, *names, err) : OQ_OK;
}
