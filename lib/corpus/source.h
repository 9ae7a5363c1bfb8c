/* Gets the bytes of a calibration source and tells what they are: by content first, then by the name's extension. */
#ifndef OQ_CORPUS_SOURCE_H
#define OQ_CORPUS_SOURCE_H

#include "lib/io/buffer.h"

/* With `data` NULL, `name` is a path to read, which may be a pipe. Otherwise `name` is only for messages. */
typedef struct {
    const char *name;
    const void *data;
    size_t size;
} oq_text_source;

typedef enum { OQ_SOURCE_TEXT, OQ_SOURCE_NPY } oq_source_kind;

/* Fills the empty `bytes`, undoing gzip, and refuses every other kind of data. Free them, also after a failure. */
oq_status oq_source_load(const oq_text_source *source, oq_buffer *bytes, oq_source_kind *kind, oq_error *err);

/* In any letter case, and looking past a final .gz. */
bool oq_has_extension(const char *name, const char *extension);

#endif
