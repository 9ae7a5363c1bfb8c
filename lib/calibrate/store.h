/* A scratch file with what polishing keeps for each block, so that memory does not grow with the model's depth. */
#ifndef OQ_CALIBRATE_STORE_H
#define OQ_CALIBRATE_STORE_H

#include "lib/run/runner.h"
#include "lib/run/shelf.h"

typedef enum { OQ_PART_ADJUSTMENTS, OQ_PART_MEAN, OQ_PART_MEAN_SQUARE, OQ_PART_INPUT, OQ_PARTS } oq_part;

typedef struct {
    uint64_t starts[OQ_PARTS + 1]; /* within a block's share; the last is its size */
    uint64_t bytes;
    oq_shelf shelf; /* for the caller to open */
} oq_store;

/* Works out the size. Creates nothing. */
void oq_store_plan(oq_store *store, const oq_runner *runner);

/* Both take device addresses. What was never put reads as zeros. */
oq_status oq_store_put(oq_store *store, size_t block, oq_part part, const void *from, size_t bytes, oq_error *err);
oq_status oq_store_get(oq_store *store, size_t block, oq_part part, void *to, size_t bytes, oq_error *err);

#endif
