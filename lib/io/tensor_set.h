/* The weights of a model directory, whichever files they lie in. */
#ifndef OQ_IO_TENSOR_SET_H
#define OQ_IO_TENSOR_SET_H

#include "lib/io/shard.h"

/* The tensors of one or more files, sorted by name. Start from {0}, and free it after a failure too. */
typedef struct {
    oq_tensor *tensors;
    size_t count;
    oq_shard *shards;
    size_t n_shards;
    json_t *index; /* optional: the shard that an index gives for each tensor, which may not be there */
} oq_tensor_set;

/* A file that holds a model's weights, or an index of the shards that do. */
typedef struct {
    const char *name;
    bool is_index;
    oq_shard_reader *read;
} oq_weights_file;

/* In order of preference: safetensors before pytorch_model.bin, and a whole file before an index. */
extern const oq_weights_file oq_weights_files[4];

/* The first of those that the directory has, or NULL. */
const oq_weights_file *oq_find_weights_file(const char *directory);

/* The key of config.json that overrules them. */
#define OQ_WEIGHTS_KEY "transformers_weights"

/* The file that a config names with that key. Its `name` is NULL if there is none, and otherwise the config's. */
oq_status oq_named_weights_file(const json_t *config, oq_weights_file *file, oq_error *err);

#define OQ_ADAPTER_CONFIG "adapter_config.json"

/* An adapter's weights, in order of preference. */
extern const oq_weights_file oq_adapter_files[2];

/* Whether the directory has an adapter, and no config and weights of a model beside it. */
bool oq_is_adapter_alone(const char *directory);

/* As in transformers, an index only names the shards: all their tensors count, and of two with one name, that of the
 * shard whose name sorts last. */
oq_status oq_tensor_set_open(oq_tensor_set *set, const char *directory, const oq_weights_file *file, oq_error *err);

/* With the file that oq_find_weights_file gives. */
oq_status oq_tensor_set_open_directory(oq_tensor_set *set, const char *directory, oq_error *err);

/* The file becomes `shards[0]`, for oq_gguf_metadata. */
oq_status oq_tensor_set_open_gguf(oq_tensor_set *set, const char *path, oq_error *err);

/* Makes `tensors`, which are views into the set's own files, its contents. The array and the names are copied, and
 * may be the set's own. Pointers to the former tensors and their names go stale. A failure changes nothing. */
oq_status oq_tensor_set_replace(oq_tensor_set *set, const oq_tensor *tensors, size_t count, oq_error *err);

void oq_tensor_set_free(oq_tensor_set *set);

/* NULL if there is none. */
const oq_tensor *oq_tensor_set_find(const oq_tensor_set *set, const char *name);

#endif
