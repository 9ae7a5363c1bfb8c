/* Makes row-major copies of tensors that lie in their file in another order. */
#ifndef OQ_IO_STRIDED_H
#define OQ_IO_STRIDED_H

#include "lib/io/files.h"
#include "lib/io/tensor.h"

typedef struct {
    size_t elements[OQ_MAX_RANK]; /* from one index to the next */
} oq_strides;

/* The elements from a tensor's first to its last, both counted. SIZE_MAX if that overflows. */
size_t oq_strided_span(oq_shape shape, const oq_strides *strides);

/* Each tensor's `data` is its first element, and its span must be mapped. Those that are not row-major are copied to a
 * nameless temporary file and pointed there, so that they cost no memory and oq_release_pages holds for them too.
 * `copies` maps that file, and is left alone if none is needed. */
oq_status oq_make_row_major(oq_tensor *tensors, const oq_strides *strides, size_t count, oq_mapped_file *copies,
                            oq_error *err);

#endif
