/* One file of weights, mapped read-only, and the tensors that a reader found in it. */
#ifndef OQ_IO_SHARD_H
#define OQ_IO_SHARD_H

#include "lib/io/files.h"
#include "lib/io/json.h"
#include "lib/io/tensor.h"

typedef struct {
    char *path;
    oq_mapped_file mapping;
    oq_mapped_file copies; /* of the tensors that are not row-major in the file */
    json_t *header;        /* owns the tensors' names */
    oq_tensor *tensors;
    size_t count;
} oq_shard;

/* Is given `path` and `mapping`, and fills in the rest. The caller frees all of it, after a failure too. */
typedef oq_status oq_shard_reader(oq_shard *shard, oq_error *err);

#endif
