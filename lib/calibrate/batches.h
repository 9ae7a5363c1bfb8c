/* Deals out the training windows in batches, shuffled afresh for each pass over them. */
#ifndef OQ_CALIBRATE_BATCHES_H
#define OQ_CALIBRATE_BATCHES_H

#include "lib/calibrate/workbench.h"

/* Only one may be in use at a time. */
typedef struct {
    oq_workbench *bench;
    uint64_t series; /* the same series gives the same batches */
    size_t epoch, first, count;
    /* The batch's windows on all ranks. It is 0 on a rank whose own have run out, which repeats one that then counts
     * for nothing. */
    size_t all;
} oq_batches;

/* A series for each training of each block. */
typedef enum { OQ_SERIES_OMNIQUANT, OQ_SERIES_ROUNDING, OQ_SERIES_POLISH, OQ_SERIES_KINDS } oq_series_kind;
oq_batches oq_batches_for(oq_workbench *bench, size_t block, oq_series_kind kind);

oq_status oq_next_batch(oq_batches *batches, oq_error *err);
bool oq_batch_ends_epoch(const oq_batches *batches);

/* Copies the batch's windows of a stream to `to`. */
void oq_read_batch(const oq_batches *batches, const oq_stream *stream, float *to);

#endif
