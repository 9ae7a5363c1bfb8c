/* Bytes that grow. A zeroed buffer is empty. */
#ifndef OQ_IO_BUFFER_H
#define OQ_IO_BUFFER_H

#include "lib/status.h"

typedef struct {
    char *data; /* aligned for any type */
    size_t size, capacity;
} oq_buffer;

/* Makes room for `extra` bytes after `size`. On success `data` is not NULL. */
oq_status oq_buffer_reserve(oq_buffer *buffer, size_t extra, oq_error *err);
oq_status oq_buffer_append(oq_buffer *buffer, const void *data, size_t size, oq_error *err);
void oq_buffer_free(oq_buffer *buffer);

#endif
