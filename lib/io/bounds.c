#include "lib/io/bounds.h"

oq_status oq_map_description(const char *path, oq_mapped_file *file, oq_error *err) {
    OQ_TRY(oq_map_file(path, file, err));
    size_t size = file->size;
    if (size <= OQ_MOST_HEADER_BYTES)
        return OQ_OK;
    oq_unmap_file(file);
    return OQ_FAIL(err, OQ_ERR_INPUT,
                   "%s has %zu bytes, and omniq reads at most %d of such a file; check that it is the right one", path,
                   size, OQ_MOST_HEADER_BYTES);
}
