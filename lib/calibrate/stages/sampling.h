/* The original model writes more text to calibrate on, as in LLM-QAT (Liu et al., 2023; arXiv 2305.17888):
 *
 *     token[t] ~ p(. | token[0 .. t - 1]),    after an opening of a few tokens.
 *
 * It writes short passages, whose keys and values take little memory, and these are joined into windows: first those
 * that the blocks train on, and then the fresh ones for polishing. */
#ifndef OQ_CALIBRATE_STAGES_SAMPLING_H
#define OQ_CALIBRATE_STAGES_SAMPLING_H

#include "lib/calibrate/plan/samples.h"
#include "lib/run/sampler.h"

/* Allocates nothing. */
oq_status oq_sampling_plan(oq_sampler *sampler, oq_device *device, const oq_checkpoint *checkpoint,
                           const oq_settings *settings, oq_error *err);

/* Fills in this rank's sampled windows. It needs as much memory as the block loop, and gives it back. But if the device
 * held all the originals, they move to the optional `originals`. */
oq_status oq_sample_windows(oq_device *device, const oq_checkpoint *checkpoint, const oq_settings *settings,
                            oq_samples *samples, oq_store *originals, const oq_progress *progress, oq_error *err);

#endif
