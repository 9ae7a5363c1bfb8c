/* A file that device memory waits in. */
#ifndef OQ_RUN_SHELF_H
#define OQ_RUN_SHELF_H

#include "kernels/backend.h"
#include "lib/io/files.h"

typedef struct {
    oq_device *device; /* NULL unless open */
    int fd;
    oq_path name; /* for messages */
} oq_shelf;

/* A nameless one of zeros, as oq_open_scratch makes. */
oq_status oq_shelf_open(oq_shelf *shelf, oq_device *device, const char *directory, uint64_t bytes, oq_error *err);

/* A named one, with the flags of open(2). */
oq_status oq_shelf_open_file(oq_shelf *shelf, oq_device *device, const char *path, int flags, oq_error *err);
void oq_shelf_close(oq_shelf *shelf);

/* With `crc32`, also adds the bytes to that checksum. */
oq_status oq_shelf_put(const oq_shelf *shelf, uint64_t place, const void *from, size_t bytes, uint32_t *crc32,
                       oq_error *err);
oq_status oq_shelf_get(const oq_shelf *shelf, uint64_t place, void *to, size_t bytes, oq_error *err);

#endif
