#include "lib/io/buffer.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

oq_status oq_buffer_reserve(oq_buffer *buffer, size_t extra, oq_error *err) {
    if (buffer->data && extra <= buffer->capacity - buffer->size)
        return OQ_OK;
    if (extra > SIZE_MAX / 4 || buffer->size > SIZE_MAX / 4)
        return OQ_NO_MEMORY(err);
    size_t capacity = buffer->size + buffer->size / 2 + extra + 64;
    char *data = realloc(buffer->data, capacity);
    if (!data)
        return OQ_NO_MEMORY(err);
    buffer->data = data;
    buffer->capacity = capacity;
    return OQ_OK;
}

oq_status oq_buffer_append(oq_buffer *buffer, const void *data, size_t size, oq_error *err) {
    OQ_TRY(oq_buffer_reserve(buffer, size, err));
    if (size)
        memcpy(buffer->data + buffer->size, data, size);
    buffer->size += size;
    return OQ_OK;
}

void oq_buffer_free(oq_buffer *buffer) {
    free(buffer->data);
    *buffer = (oq_buffer){0};
}
