/* The calibration windows on their way through the model: the residual stream before or after the selected block, as
 * several versions of the model give it. Each stream is [windows, length, width] floats, the training windows first. */
#ifndef OQ_CALIBRATE_TRAIN_STREAMS_H
#define OQ_CALIBRATE_TRAIN_STREAMS_H

#include "lib/calibrate/plan/samples.h"
#include "lib/calibrate/plan/work.h"
#include "lib/calibrate/train/forward_cache.h"

/* The block's input, and the stream between its two halves. */
#define OQ_INNER_STREAMS 2

typedef struct {
    oq_runner *runner;
    oq_block *block; /* the runner's */
    oq_device *device;
    oq_team *team;
    oq_meter *meter;
    const oq_samples *samples;
    size_t n_training, n_held_out; /* this rank's windows */
    size_t batch;                  /* of a training step */
    bool has_inner, has_blended;
    oq_tier tier;

    oq_stream original;                /* what the original blocks give: this block's target, once it has been run */
    oq_stream inner[OQ_INNER_STREAMS]; /* the same within this block, for GPTQ */
    oq_stream quantized;               /* what the finished quantized blocks give: this block's input */
    oq_stream rtn;                     /* what RTN's blocks give, for the held-out windows alone */
    oq_stream judged;                  /* this block's output for them, in the state last judged */
    oq_stream blended;                 /* the target to train on, where that is not the original's */
    oq_stream fresh_inputs, fresh_targets; /* after the block loop: the fresh windows, before and after the original */
    oq_forward_cache cache;                /* has room if its windows have a size */
    float *target;                         /* one batch on the device: a target, or whatever is passing through */
} oq_streams;

/* Without the cache. */
size_t oq_streams_bytes(const oq_streams *s);

/* Needs all above `original`, and `target`. Fills the streams with block 0's input. */
oq_status oq_streams_open(oq_streams *s, const char *directory, oq_error *err);

/* Closes those that only the block loop needs, or all. */
void oq_streams_leave_blocks(oq_streams *s);
void oq_streams_close(oq_streams *s);

/* Once it has left the blocks. Fills both with block 0's input. */
oq_status oq_streams_open_fresh(oq_streams *s, const char *directory, oq_error *err);

/* Copies windows of one stream, from `first` on, to `place` in another. */
void oq_streams_copy(const oq_streams *s, const oq_stream *from, size_t first, const oq_stream *to, size_t place,
                     size_t windows);

/* Replaces windows `first` to `end` of a stream by the block's output, with the weights last built. */
oq_status oq_advance_stream(oq_streams *s, const oq_stream *stream, size_t first, size_t end, oq_precision precision,
                            oq_error *err);

/* The stream that keeps a node's values in the original block, or NULL. Only the last holds the held-out windows. */
const oq_stream *oq_original_stream(const oq_streams *s, oq_value node);

#endif
