#include "lib/calibrate/store.h"

void oq_store_plan(oq_store *store, const oq_runner *runner) {
    *store = (oq_store){0};
    for (size_t part = 0; part < OQ_PARTS; part++)
        store->starts[part + 1] =
            store->starts[part] + (part == OQ_PART_INPUT ? runner->shape.windows * runner->window_bytes
                                                         : runner->n_continuous * sizeof(float));
    store->bytes = store->starts[OQ_PARTS] * runner->checkpoint->model.architecture.n_blocks;
}

static uint64_t place_of(const oq_store *store, size_t block, oq_part part) {
    return block * store->starts[OQ_PARTS] + store->starts[part];
}

oq_status oq_store_put(oq_store *store, size_t block, oq_part part, const void *from, size_t bytes, oq_error *err) {
    return oq_shelf_put(&store->shelf, place_of(store, block, part), from, bytes, NULL, err);
}

oq_status oq_store_get(oq_store *store, size_t block, oq_part part, void *to, size_t bytes, oq_error *err) {
    return oq_shelf_get(&store->shelf, place_of(store, block, part), to, bytes, err);
}
