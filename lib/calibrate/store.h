/* A scratch file that holds what each block leaves behind, so that memory does not grow with the model's depth. */
#ifndef OQ_CALIBRATE_STORE_H
#define OQ_CALIBRATE_STORE_H

#include "lib/io/files.h"
#include "lib/run/runner.h"

typedef enum {
    OQ_PART_RECORD,
    /* For polishing. */
    OQ_PART_ADJUSTMENTS,
    OQ_PART_MEAN,
    OQ_PART_MEAN_SQUARE,
    OQ_PART_INPUT,
    OQ_PARTS,
} oq_part;

typedef struct {
    oq_device *device;
    uint64_t starts[OQ_PARTS + 1]; /* within a block's share; the last is its size */
    uint64_t bytes;
    oq_path path;
    int fd;
    void *buffer; /* NULL unless open */
} oq_store;

/* Works out the size. Creates nothing. */
void oq_store_plan(oq_store *store, const oq_runner *runner, bool polishes);

/* The file has no name, so nothing is left of it however the run ends. Close it after a failure too. */
oq_status oq_store_open(oq_store *store, const char *directory, oq_error *err);
void oq_store_close(oq_store *store);

/* Both take device addresses. What was never put reads as zeros. */
oq_status oq_store_put(oq_store *store, size_t block, oq_part part, const void *from, size_t bytes, oq_error *err);
oq_status oq_store_get(oq_store *store, size_t block, oq_part part, void *to, size_t bytes, oq_error *err);

#endif
