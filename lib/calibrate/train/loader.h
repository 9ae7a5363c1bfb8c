/* The data loader: deals out the training windows in batches, shuffled afresh for each epoch. */
#ifndef OQ_CALIBRATE_TRAIN_LOADER_H
#define OQ_CALIBRATE_TRAIN_LOADER_H

#include "lib/calibrate/train/streams.h"

typedef struct {
    const oq_streams *streams;
    uint64_t seed;
    uint32_t *words, *host_words; /* random ones, one for each window */
    size_t *order;

    uint64_t series; /* the same series gives the same batches */
    size_t epoch, first, count;
    /* The batch's windows on all ranks. It is 0 on a rank whose own have run out, which repeats one that then counts
     * for nothing. */
    size_t all;
} oq_loader;

void oq_loader_lay_out(oq_loader *loader, const oq_streams *streams, uint64_t seed, oq_arenas *arenas);

/* Each training of each block has a series of its own. Add new kinds at the end. */
typedef enum { OQ_SERIES_OMNIQUANT, OQ_SERIES_ROUNDING, OQ_SERIES_POLISH } oq_series_kind;
void oq_loader_start(oq_loader *loader, size_t block, oq_series_kind kind);

oq_status oq_next_batch(oq_loader *loader, oq_error *err);
bool oq_batch_ends_epoch(const oq_loader *loader);

/* Copies the batch's windows of a stream to `to`. */
void oq_read_batch(const oq_loader *loader, const oq_stream *stream, float *to);

#endif
