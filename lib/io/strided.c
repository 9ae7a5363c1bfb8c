#include "lib/io/strided.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* Rows gathered together. In a transposed matrix, they share cache lines. */
enum { STRIP = 16 };

size_t oq_strided_span(oq_shape shape, const oq_strides *strides) {
    size_t span = 1, reach;
    for (size_t i = 0; i < shape.rank; i++)
        if (shape.sizes[i] == 0)
            return 0;
    for (size_t i = 0; i < shape.rank; i++)
        if (__builtin_mul_overflow(shape.sizes[i] - 1, strides->steps[i], &reach) ||
            __builtin_add_overflow(span, reach, &span))
            return SIZE_MAX;
    return span;
}

static bool is_row_major(const oq_tensor *tensor, const oq_strides *strides) {
    size_t step = 1;
    for (size_t i = tensor->shape.rank; tensor->bytes && i-- > 0; step *= tensor->shape.sizes[i])
        if (tensor->shape.sizes[i] > 1 && strides->steps[i] != step)
            return false;
    return true;
}

/* A row runs along the last dimension. */
static size_t row_start(const oq_shape *shape, const oq_strides *strides, size_t row) {
    size_t start = 0;
    for (size_t i = shape->rank - 1; i-- > 0; row /= shape->sizes[i])
        start += row % shape->sizes[i] * strides->steps[i];
    return start;
}

static inline void gather(uint8_t *to, const uint8_t *const *rows, size_t n_rows, size_t columns, size_t step,
                          size_t element) {
    for (size_t column = 0; column < columns; column++)
        for (size_t row = 0; row < n_rows; row++)
            memcpy(to + (row * columns + column) * element, rows[row] + column * step * element, element);
}

/* On failure, errno says why. */
static bool write_row_major(FILE *file, const oq_tensor *tensor, const oq_strides *strides) {
    size_t last = tensor->shape.rank - 1, columns = tensor->shape.sizes[last], step = strides->steps[last];
    size_t element = oq_dtype_bits(tensor->dtype) / 8, n_rows = oq_shape_count(tensor->shape) / columns;
    uint8_t *strip = calloc(n_rows < STRIP ? n_rows : STRIP, columns * element);
    bool written = strip != NULL;
    for (size_t first = 0; written && first < n_rows; first += STRIP) {
        const uint8_t *rows[STRIP];
        size_t count = n_rows - first < STRIP ? n_rows - first : STRIP;
        for (size_t i = 0; i < count; i++)
            rows[i] = tensor->data + row_start(&tensor->shape, strides, first + i) * element;
        if (element == 2) /* a constant size makes each memcpy one move */
            gather(strip, rows, count, columns, step, 2);
        else if (element == 4)
            gather(strip, rows, count, columns, step, 4);
        else
            gather(strip, rows, count, columns, step, element);
        written = fwrite(strip, columns * element, count, file) == count;
    }
    free(strip);
    oq_release_pages(tensor->data, oq_strided_span(tensor->shape, strides) * element);
    return written;
}

/* /tmp is often held in memory, and /var/tmp on a disk. */
static const char *temporary_directory(void) {
    const char *chosen = getenv("TMPDIR");
    return chosen && *chosen ? chosen : access("/var/tmp", W_OK) == 0 ? "/var/tmp" : "/tmp";
}

static oq_status write_copies(const oq_tensor *tensors, const oq_strides *strides, size_t count, oq_mapped_file *copies,
                              oq_error *err) {
    const char *directory = temporary_directory();
    oq_path path;
    OQ_TRY(oq_path_join(&path, directory, "omniq-XXXXXX", err));
    int fd = mkostemp(path.text, O_CLOEXEC);
    FILE *file = fd >= 0 && unlink(path.text) == 0 ? fdopen(fd, "w") : NULL;
    bool written = file != NULL;
    for (size_t i = 0; written && i < count; i++)
        written = is_row_major(&tensors[i], &strides[i]) || write_row_major(file, &tensors[i], &strides[i]);
    oq_status status = written && fflush(file) == 0
                           ? oq_map_descriptor(fd, path.text, copies, err)
                           : OQ_FAIL(err, OQ_ERR_IO,
                                     "cannot copy the non-contiguous tensors of %s to %s: %s; TMPDIR chooses the place",
                                     tensors->file, directory, strerror(errno));
    if (file)
        fclose(file);
    else if (fd >= 0)
        close(fd);
    return status;
}

oq_status oq_make_row_major(oq_tensor *tensors, const oq_strides *strides, size_t count, oq_mapped_file *copies,
                            oq_error *err) {
    size_t first = 0, offset = 0;
    while (first < count && is_row_major(&tensors[first], &strides[first]))
        first++;
    if (first < count)
        OQ_TRY(write_copies(tensors, strides, count, copies, err));
    for (size_t i = first; i < count; i++)
        if (!is_row_major(&tensors[i], &strides[i])) {
            tensors[i].data = copies->data + offset;
            offset += tensors[i].bytes;
        }
    return OQ_OK;
}
