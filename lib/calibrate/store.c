#include "lib/calibrate/store.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "kernels/sizes.h"

#define BUFFER_BYTES ((size_t)1 << 20)

void oq_store_plan(oq_store *store, const oq_runner *runner, bool polishes) {
    *store = (oq_store){.device = runner->device};
    for (size_t part = 0; part < OQ_PARTS; part++) {
        size_t for_polishing =
            part == OQ_PART_INPUT ? runner->shape.windows * runner->window_bytes : runner->n_continuous * sizeof(float);
        size_t bytes = part == OQ_PART_RECORD ? runner->record_bytes : polishes ? for_polishing : 0;
        store->starts[part + 1] = store->starts[part] + bytes;
    }
    store->bytes = store->starts[OQ_PARTS] * runner->checkpoint->model.architecture.n_blocks;
}

oq_status oq_store_open(oq_store *store, const char *directory, oq_error *err) {
    OQ_TRY(oq_path_join(&store->path, directory, "blocks.scratch", err));
    store->buffer = malloc(BUFFER_BYTES);
    if (!store->buffer)
        return OQ_NO_MEMORY(err);
    store->fd = open(store->path.text, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (store->fd < 0 || unlink(store->path.text) != 0 || ftruncate(store->fd, (off_t)store->bytes) != 0)
        return OQ_FAIL(err, OQ_ERR_IO, "cannot create %s: %s", store->path.text, strerror(errno));
    return OQ_OK;
}

void oq_store_close(oq_store *store) {
    if (store->buffer && store->fd >= 0)
        close(store->fd);
    free(store->buffer);
    store->buffer = NULL;
}

static uint64_t place_of(const oq_store *store, size_t block, oq_part part) {
    return block * store->starts[OQ_PARTS] + store->starts[part];
}

oq_status oq_store_put(oq_store *store, size_t block, oq_part part, const void *from, size_t bytes, oq_error *err) {
    for (size_t done = 0; done < bytes; done += BUFFER_BYTES) {
        size_t count = smaller(bytes - done, BUFFER_BYTES);
        OQ_TRY(store->device->ops->download(store->device, store->buffer, (const char *)from + done, count, err));
        OQ_TRY(
            oq_write_at(store->fd, store->buffer, count, place_of(store, block, part) + done, store->path.text, err));
    }
    return OQ_OK;
}

oq_status oq_store_get(oq_store *store, size_t block, oq_part part, void *to, size_t bytes, oq_error *err) {
    for (size_t done = 0; done < bytes;) {
        ssize_t count = pread(store->fd, store->buffer, smaller(bytes - done, BUFFER_BYTES),
                              (off_t)(place_of(store, block, part) + done));
        if (count < 0 && errno == EINTR)
            continue;
        if (count <= 0)
            return OQ_FAIL(err, OQ_ERR_IO, "cannot read %s: %s", store->path.text,
                           count ? strerror(errno) : "it ends early");
        store->device->ops->upload(store->device, (char *)to + done, store->buffer, (size_t)count);
        done += (size_t)count;
    }
    return OQ_OK;
}
