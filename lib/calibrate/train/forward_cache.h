/* GPTQ takes the training windows through a block one linear at a time. The cache holds, for each of them,
 * the values that the nodes still to come will read, so that no node runs twice. Without room for it, each pass starts
 * at the block's input, with the same results. */
#ifndef OQ_CALIBRATE_TRAIN_FORWARD_CACHE_H
#define OQ_CALIBRATE_TRAIN_FORWARD_CACHE_H

#include "lib/run/runner.h"

typedef struct {
    oq_stream values; /* optional */
    oq_value reached; /* the last node that has run; OQ_BLOCK_INPUT to start again */
} oq_forward_cache;

/* Computing a value again is faster than fetching it from a slower tier than this. */
static inline oq_tier oq_cache_tier(const oq_device *device) {
    return device->is_host ? OQ_ON_HOST : OQ_ON_DEVICE;
}

/* The most that one window needs before any of this block's linears. */
size_t oq_cache_bytes(const oq_graph *graph, size_t length, oq_float_type compute_type);

/* Runs a batch of `input`'s windows on to node `last`, with fast products. Every pass must cut the windows into the
 * same batches. */
void oq_cache_run(const oq_forward_cache *cache, oq_block *block, const oq_stream *input, size_t first, size_t count,
                  oq_value last);

/* Keeps what that run gave, if it can. Once all batches are kept, move the cache to that node. */
void oq_cache_keep(const oq_forward_cache *cache, const oq_block *block, size_t first, size_t count, oq_value last);
void oq_cache_move(oq_forward_cache *cache, const oq_graph *graph, oq_value last);

#endif
