/* Windows of token ids in NumPy's .npy format. */
#ifndef OQ_CORPUS_NPY_H
#define OQ_CORPUS_NPY_H

#include "lib/io/buffer.h"
#include "lib/io/span.h"

#define OQ_NPY_MAGIC "\x93NUMPY"

/* Appends an int32 or int64 array shaped [windows, length] to `ids`, as int32_t and window by window. Every id must
 * be below `vocabulary`. `name` is for the message. */
oq_status oq_npy_read_windows(oq_span file, const char *name, size_t vocabulary, oq_buffer *ids, size_t *window_length,
                              oq_error *err);

#endif
