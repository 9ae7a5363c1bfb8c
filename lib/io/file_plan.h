/* Where a writer's tensors will lie: what the layouts of safetensors and GGUF both produce. */
#ifndef OQ_IO_FILE_PLAN_H
#define OQ_IO_FILE_PLAN_H

#include "lib/io/json.h"
#include "lib/io/tensor.h"

typedef struct {
    char *name;
    size_t stem_length;
    char dtype[16];
    oq_shape shape;
    size_t bytes;
    size_t file;     /* an index into the plan's files */
    uint64_t offset; /* from the end of that file's header */
} oq_planned_tensor;

typedef struct {
    char name[64];
    char *header;
    size_t header_bytes;
    uint64_t data_bytes; /* with any padding */
} oq_planned_file;

/* A layout is given the tensors' names, types and sizes, and fills in the rest. The caller frees it all, after a
 * failure too. */
typedef struct {
    oq_planned_tensor *tensors;
    size_t n_tensors;
    oq_planned_file *files;
    size_t n_files;
    json_t *index; /* model.safetensors.index.json, if there are several files */
} oq_file_plan;

#endif
