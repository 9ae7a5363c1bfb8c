/* The residual stream of many windows between two blocks: [windows, length, width] floats, on the device, in pinned
 * host memory or on a disk. Ops never see it; windows are copied to and from a block's own buffers. */
#ifndef OQ_RUN_STREAM_H
#define OQ_RUN_STREAM_H

#include "kernels/backend.h"
#include "lib/io/files.h"

typedef struct {
    oq_device *device;
    oq_memory_kind kind;
    void *data;
    size_t window_bytes;
    oq_mapped_file spilled;
} oq_stream;

oq_status oq_stream_open(oq_stream *stream, oq_device *device, oq_memory_kind kind, size_t windows, size_t window_bytes,
                         oq_error *err);

/* Its windows take no memory between uses, but for what the system can spare as a cache. */
oq_status oq_stream_open_on_disk(oq_stream *stream, oq_device *device, const char *directory, size_t windows,
                                 size_t window_bytes, oq_error *err);

/* A stream that is all zeros was never opened, which is fine. */
void oq_stream_close(oq_stream *stream);

void oq_stream_read(const oq_stream *stream, size_t first, size_t count, float *to);
void oq_stream_write(const oq_stream *stream, size_t first, size_t count, const float *from);

#endif
