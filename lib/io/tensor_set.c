#include "lib/io/tensor_set.h"

#include <dirent.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "lib/io/bounds.h"
#include "lib/io/gguf.h"
#include "lib/io/safetensors.h"
#include "lib/io/torch_file.h"

const oq_weights_file oq_weights_files[] = {
    {"model.safetensors", false, oq_safetensors_read},
    {"model.safetensors.index.json", true, oq_safetensors_read},
    {"pytorch_model.bin", false, oq_torch_file_read},
    {"pytorch_model.bin.index.json", true, oq_torch_file_read},
};

const oq_weights_file oq_adapter_files[] = {
    {"adapter_model.safetensors", false, oq_safetensors_read},
    {"adapter_model.bin", false, oq_torch_file_read},
};

const oq_weights_file *oq_find_weights_file(const char *directory) {
    for (size_t i = 0; i < OQ_COUNT(oq_weights_files); i++)
        if (oq_directory_has(directory, oq_weights_files[i].name))
            return &oq_weights_files[i];
    return NULL;
}

oq_status oq_named_weights_file(const json_t *config, oq_weights_file *file, oq_error *err) {
    const json_t *value = json_object_get(config, OQ_WEIGHTS_KEY);
    const char *name = json_string_value(value);
    *file = (oq_weights_file){name, name && fnmatch("*.safetensors.index.json", name, 0) == 0, oq_safetensors_read};
    if (!value || json_is_null(value) ||
        (name && oq_path_stays_inside(name) && (file->is_index || fnmatch("*.safetensors", name, 0) == 0)))
        return OQ_OK;
    return OQ_FAIL(err, OQ_ERR_INPUT,
                   OQ_WEIGHTS_KEY " in config.json must name a .safetensors or .safetensors.index.json file inside the "
                                  "model directory");
}

static int by_name(const void *first, const void *second) {
    return strcmp(((const oq_tensor *)first)->name, ((const oq_tensor *)second)->name);
}

static int by_name_and_file(const void *first, const void *second) {
    int order = by_name(first, second);
    return order ? order : strcmp(((const oq_tensor *)first)->file, ((const oq_tensor *)second)->file);
}

/* Keeps the last of each name. */
static void sort_tensors(oq_tensor_set *set) {
    qsort(set->tensors, set->count, sizeof *set->tensors, by_name_and_file);
    size_t kept = 0;
    for (size_t i = 0; i < set->count; i++)
        if (i + 1 == set->count || by_name(&set->tensors[i], &set->tensors[i + 1]) != 0)
            set->tensors[kept++] = set->tensors[i];
    set->count = kept;
}

/* Leaves the tensors unsorted. */
static oq_status add_shard(oq_tensor_set *set, const char *path, oq_shard_reader *read, oq_error *err) {
    oq_shard *shards = reallocarray(set->shards, set->n_shards + 1, sizeof *shards);
    if (!shards)
        return OQ_NO_MEMORY(err);
    set->shards = shards;
    oq_shard *shard = &shards[set->n_shards++];
    *shard = (oq_shard){.path = strdup(path)};
    if (!shard->path)
        return OQ_NO_MEMORY(err);
    OQ_TRY(oq_map_file(path, &shard->mapping, err));
    OQ_TRY(read(shard, err));
    oq_release_pages(shard->mapping.data, shard->mapping.size); /* reading the header mapped some of the data too */

    oq_tensor *all = reallocarray(set->tensors, set->count + shard->count + 1, sizeof *all);
    if (!all)
        return OQ_NO_MEMORY(err);
    set->tensors = all;
    for (size_t i = 0; i < shard->count; i++)
        all[set->count++] = shard->tensors[i];
    if (set->count > OQ_MOST_TENSORS)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "%s brings the model to %zu tensors, and omniq reads at most %d", path,
                       set->count, OQ_MOST_TENSORS);
    return OQ_OK;
}

static oq_status open_only_shard(oq_tensor_set *set, const char *path, oq_shard_reader *read, oq_error *err) {
    OQ_TRY(add_shard(set, path, read, err));
    sort_tensors(set);
    return OQ_OK;
}

/* Makes the shard names the keys of `names`, and names all that are missing. */
static oq_status list_shards(const char *directory, const char *index_path, json_t *index, json_t *names,
                             oq_error *err) {
    if (!json_object_size(index))
        return OQ_FAIL(err, OQ_ERR_INPUT, "%s has no weight_map; download it again", index_path);
    oq_error missing = {""};
    const char *tensor;
    json_t *value;
    json_object_foreach(index, tensor, value) {
        const char *name = json_string_value(value);
        if (!name || !oq_path_stays_inside(name))
            return OQ_FAIL(err, OQ_ERR_INPUT, "%s: the shard of %s must be a file inside the model directory",
                           index_path, tensor);
        if (!json_object_get(names, name) && !oq_directory_has(directory, name))
            oq_set_message(&missing, "%s%s%s", missing.message, *missing.message ? ", " : "", name);
        if (json_object_set_new(names, name, json_null()) != 0)
            return OQ_NO_MEMORY(err);
        if (json_object_size(names) > OQ_MOST_SHARDS)
            return OQ_FAIL(err, OQ_ERR_INPUT, "%s names more than %d shards; check that it is the right file",
                           index_path, OQ_MOST_SHARDS);
    }
    if (*missing.message)
        return OQ_FAIL(err, OQ_ERR_INPUT, "%s names shards that are missing; finish the download to get %s", index_path,
                       missing.message);
    return OQ_OK;
}

/* Under many names, one file would be parsed, and perhaps copied, again and again. */
static oq_status refuse_aliases(const char *directory, json_t *names, json_t *seen, oq_error *err) {
    for (void *at = json_object_iter(names); at; at = json_object_iter_next(names, at)) {
        const char *name = json_object_iter_key(at);
        oq_path path;
        struct stat info;
        char identity[64];
        OQ_TRY(oq_path_join(&path, directory, name, err));
        if (stat(path.text, &info) != 0 || !info.st_ino) /* some file systems do not number their files */
            continue;
        snprintf(identity, sizeof identity, "%ju:%ju:%ju", (uintmax_t)info.st_dev, (uintmax_t)info.st_ino,
                 (uintmax_t)info.st_size);
        const char *other = json_string_value(json_object_get(seen, identity));
        if (other)
            return OQ_FAIL(err, OQ_ERR_INPUT, "%s: the shards %s and %s are one file; download the model again",
                           directory, other, name);
        if (json_object_set_new(seen, identity, json_string(name)) != 0)
            return OQ_NO_MEMORY(err);
    }
    return OQ_OK;
}

static oq_status open_shards(oq_tensor_set *set, const char *directory, oq_shard_reader *read, json_t *names,
                             oq_error *err) {
    const char *name;
    json_t *value;
    json_object_foreach(names, name, value) {
        oq_path path;
        OQ_TRY(oq_path_join(&path, directory, name, err));
        bool converted = fnmatch("*.safetensors", name, 0) == 0; /* some converters keep the old index's name */
        OQ_TRY(add_shard(set, path.text, converted ? oq_safetensors_read : read, err));
    }
    sort_tensors(set);
    return OQ_OK;
}

oq_status oq_tensor_set_open(oq_tensor_set *set, const char *directory, const oq_weights_file *file, oq_error *err) {
    oq_path path;
    OQ_TRY(oq_path_join(&path, directory, file->name, err));
    if (!file->is_index)
        return open_only_shard(set, path.text, file->read, err);
    json_t *root;
    OQ_TRY(oq_json_read(path.text, &root, err));
    json_t *index = json_object_get(root, "weight_map"), *names = json_object(), *seen = json_object();
    oq_status status = list_shards(directory, path.text, index, names, err);
    if (status == OQ_OK)
        status = refuse_aliases(directory, names, seen, err);
    if (status == OQ_OK)
        status = open_shards(set, directory, file->read, names, err);
    set->index = json_incref(index);
    json_decref(seen);
    json_decref(names);
    json_decref(root);
    return status;
}

static int is_safetensors(const struct dirent *entry) {
    return fnmatch("*.safetensors", entry->d_name, FNM_PERIOD) == 0 && strncmp(entry->d_name, "adapter_", 8) != 0;
}

/* A variant such as model.fp16.safetensors is not guessed at, since transformers takes one only when asked. */
static oq_status refuse_without_weights(const char *directory, oq_error *err) {
    struct dirent **others = NULL;
    int count = scandir(directory, &others, is_safetensors, alphasort);
    oq_set_message(err, "%s has neither model.safetensors nor pytorch_model.bin, nor an index of their shards; ",
                   directory);
    if (count > 0)
        oq_set_message(err, "%sto read %s, name it or its index as \"" OQ_WEIGHTS_KEY "\" in config.json", err->message,
                       others[0]->d_name);
    else
        oq_set_message(err, "%sdownload the weights", err->message);
    for (int i = 0; i < count; i++)
        free(others[i]);
    free(others);
    return OQ_ERR_INPUT;
}

oq_status oq_tensor_set_open_directory(oq_tensor_set *set, const char *directory, oq_error *err) {
    const oq_weights_file *file = oq_find_weights_file(directory);
    return file ? oq_tensor_set_open(set, directory, file, err) : refuse_without_weights(directory, err);
}

oq_status oq_tensor_set_open_gguf(oq_tensor_set *set, const char *path, oq_error *err) {
    return open_only_shard(set, path, oq_gguf_read, err);
}

oq_status oq_tensor_set_replace(oq_tensor_set *set, const oq_tensor *tensors, size_t count, oq_error *err) {
    size_t bytes = (count + 1) * sizeof *tensors;
    for (size_t i = 0; i < count; i++)
        bytes += strlen(tensors[i].name) + 1;
    oq_tensor *copies = malloc(bytes); /* the names follow the array, and are freed with it */
    if (!copies)
        return OQ_NO_MEMORY(err);
    char *name = (char *)(copies + count);
    for (size_t i = 0; i < count; i++) {
        copies[i] = tensors[i];
        copies[i].name = name;
        name = stpcpy(name, tensors[i].name) + 1;
    }
    qsort(copies, count, sizeof *copies, by_name);
    for (size_t i = 1; i < count; i++)
        if (by_name(&copies[i - 1], &copies[i]) == 0) {
            oq_set_message(err, "%s: two tensors stand for %s; keep only one of them", copies[i].file, copies[i].name);
            free(copies);
            return OQ_ERR_INPUT;
        }
    free(set->tensors);
    set->tensors = copies;
    set->count = count;
    return OQ_OK;
}

void oq_tensor_set_free(oq_tensor_set *set) {
    for (size_t i = 0; i < set->n_shards; i++) {
        free(set->shards[i].path);
        oq_unmap_file(&set->shards[i].mapping);
        oq_unmap_file(&set->shards[i].copies);
        json_decref(set->shards[i].header);
        free(set->shards[i].tensors);
    }
    json_decref(set->index);
    free(set->shards);
    free(set->tensors);
    *set = (oq_tensor_set){0};
}

const oq_tensor *oq_tensor_set_find(const oq_tensor_set *set, const char *name) {
    oq_tensor key = {.name = name};
    return set->count ? bsearch(&key, set->tensors, set->count, sizeof key, by_name) : NULL;
}

/* Some trainers leave a copy of the base's config beside an adapter. */
bool oq_is_adapter_alone(const char *directory) {
    if (!oq_directory_has(directory, OQ_ADAPTER_CONFIG))
        return false;
    json_t *config = NULL;
    oq_error damage;
    bool alone =
        oq_json_read_if_present(directory, "config.json", &config, &damage) == OQ_OK &&
        (!config || !(oq_find_weights_file(directory) || json_is_string(json_object_get(config, OQ_WEIGHTS_KEY))));
    json_decref(config);
    return alone;
}
