#include "lib/io/strided.h"

/* Rows gathered together. In a transposed matrix, they share cache lines. */
enum { STRIP = 16 };

size_t oq_strided_span(oq_shape shape, const oq_strides *strides) {
    size_t span = 1, extent;
    for (size_t i = 0; i < shape.rank; i++)
        if (shape.sizes[i] == 0)
            return 0;
    for (size_t i = 0; i < shape.rank; i++)
        if (__builtin_mul_overflow(shape.sizes[i] - 1, strides->elements[i], &extent) ||
            __builtin_add_overflow(span, extent, &span))
            return SIZE_MAX;
    return span;
}

static bool is_row_major(const oq_tensor *tensor, const oq_strides *strides) {
    size_t stride = 1;
    for (size_t i = tensor->shape.rank; tensor->bytes && i-- > 0; stride *= tensor->shape.sizes[i])
        if (tensor->shape.sizes[i] > 1 && strides->elements[i] != stride)
            return false;
    return true;
}

/* A row runs along the last dimension. */
static size_t row_start(const oq_shape *shape, const oq_strides *strides, size_t row) {
    size_t start = 0;
    for (size_t i = shape->rank - 1; i-- > 0; row /= shape->sizes[i])
        start += row % shape->sizes[i] * strides->elements[i];
    return start;
}

static inline void gather(uint8_t *to, const uint8_t *const *rows, size_t n_rows, size_t columns, size_t stride,
                          size_t element) {
    for (size_t column = 0; column < columns; column++)
        for (size_t row = 0; row < n_rows; row++)
            memcpy(to + (row * columns + column) * element, rows[row] + column * stride * element, element);
}

static void copy_row_major(uint8_t *to, const oq_tensor *tensor, const oq_strides *strides) {
    size_t last = tensor->shape.rank - 1, columns = tensor->shape.sizes[last], stride = strides->elements[last];
    size_t element = oq_dtype_bits(tensor->dtype) / 8, n_rows = oq_shape_count(tensor->shape) / columns;
    for (size_t first = 0; first < n_rows; first += STRIP) {
        const uint8_t *rows[STRIP];
        uint8_t *strip = to + first * columns * element;
        size_t count = n_rows - first < STRIP ? n_rows - first : STRIP;
        for (size_t i = 0; i < count; i++)
            rows[i] = tensor->data + row_start(&tensor->shape, strides, first + i) * element;
        if (element == 2) /* a constant size makes each memcpy one move */
            gather(strip, rows, count, columns, stride, 2);
        else if (element == 4)
            gather(strip, rows, count, columns, stride, 4);
        else
            gather(strip, rows, count, columns, stride, element);
    }
    oq_release_pages(tensor->data, oq_strided_span(tensor->shape, strides) * element);
    oq_release_pages(to, tensor->bytes);
}

oq_status oq_make_row_major(oq_tensor *tensors, const oq_strides *strides, size_t count, oq_mapped_file *copies,
                            oq_error *err) {
    size_t bytes = 0;
    for (size_t i = 0; i < count; i++)
        if (!is_row_major(&tensors[i], &strides[i]) && __builtin_add_overflow(bytes, tensors[i].bytes, &bytes))
            bytes = SIZE_MAX; /* which no disk has room for */
    if (!bytes)
        return OQ_OK;
    oq_status status = oq_map_scratch(NULL, bytes, copies, err);
    if (status != OQ_OK) {
        oq_add_context(err, "copying the non-contiguous tensors of %s", tensors->file);
        return status;
    }
    uint8_t *to = (uint8_t *)copies->data;
    for (size_t i = 0; i < count; i++)
        if (!is_row_major(&tensors[i], &strides[i])) {
            copy_row_major(to, &tensors[i], &strides[i]);
            tensors[i].data = to;
            to += tensors[i].bytes;
        }
    return OQ_OK;
}
