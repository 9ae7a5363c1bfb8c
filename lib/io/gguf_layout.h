/* What the GGUF reader and writer must agree on. */
#ifndef OQ_IO_GGUF_LAYOUT_H
#define OQ_IO_GGUF_LAYOUT_H

#define OQ_GGUF_MAGIC "GGUF"

enum { OQ_GGUF_VERSION = 3, OQ_GGUF_ALIGNMENT = 32, OQ_GGUF_MAX_RANK = 4 };

/* The types of metadata values, as the file numbers them. */
typedef enum {
    OQ_GGUF_U8,
    OQ_GGUF_I8,
    OQ_GGUF_U16,
    OQ_GGUF_I16,
    OQ_GGUF_U32,
    OQ_GGUF_I32,
    OQ_GGUF_F32,
    OQ_GGUF_BOOL,
    OQ_GGUF_STRING,
    OQ_GGUF_ARRAY,
    OQ_GGUF_U64,
    OQ_GGUF_I64,
    OQ_GGUF_F64,
} oq_gguf_value_type;

#endif
