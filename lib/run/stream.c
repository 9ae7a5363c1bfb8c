#include "lib/run/stream.h"

oq_status oq_stream_open(oq_stream *stream, oq_device *device, oq_memory_kind kind, size_t windows, size_t window_bytes,
                         oq_error *err) {
    void *data;
    OQ_TRY(device->ops->allocate(device, kind, windows * window_bytes, &data, err));
    *stream = (oq_stream){.device = device, .kind = kind, .data = data, .window_bytes = window_bytes};
    return OQ_OK;
}

oq_status oq_stream_open_on_disk(oq_stream *stream, oq_device *device, const char *directory, size_t windows,
                                 size_t window_bytes, oq_error *err) {
    *stream = (oq_stream){.device = device, .window_bytes = window_bytes};
    return oq_map_scratch(directory, windows * window_bytes, &stream->spilled, err);
}

void oq_stream_close(oq_stream *stream) {
    if (stream->data)
        stream->device->ops->release(stream->device, stream->kind, stream->data);
    oq_unmap_file(&stream->spilled);
    *stream = (oq_stream){0};
}

static char *window_at(const oq_stream *stream, size_t index) {
    return (stream->data ? (char *)stream->data : (char *)stream->spilled.data) + index * stream->window_bytes;
}

/* All of it, since a fault also maps the pages nearby. */
static void let_go(const oq_stream *stream) {
    oq_release_pages(stream->spilled.data, stream->spilled.size);
}

void oq_stream_read(const oq_stream *stream, size_t first, size_t count, float *to) {
    const oq_backend *ops = stream->device->ops;
    (stream->data ? ops->copy : ops->upload)(stream->device, to, window_at(stream, first),
                                             count * stream->window_bytes);
    let_go(stream);
}

void oq_stream_write(const oq_stream *stream, size_t first, size_t count, const float *from) {
    oq_device *device = stream->device;
    oq_error later; /* the device keeps a failure for the next wait */
    if (stream->data)
        device->ops->copy(device, window_at(stream, first), from, count * stream->window_bytes);
    else
        device->ops->download(device, window_at(stream, first), from, count * stream->window_bytes, &later);
    let_go(stream);
}
