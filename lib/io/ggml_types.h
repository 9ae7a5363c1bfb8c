/* The tensor types that a GGUF file can name. */
#ifndef OQ_IO_GGML_TYPES_H
#define OQ_IO_GGML_TYPES_H

#include <stddef.h>
#include <stdint.h>

/* A row is a run of blocks. A plain number is a block of one. */
typedef struct {
    const char *name;
    uint32_t id;
    uint32_t block_elements, block_bytes;
} oq_ggml_type;

/* Both give NULL for a type that ggml does not have. */
const oq_ggml_type *oq_ggml_type_named(const char *name);
const oq_ggml_type *oq_ggml_type_numbered(uint32_t id);

#endif
