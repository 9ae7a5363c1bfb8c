/* Making sure that what is stored computes what was trained. */
#ifndef OQ_CALIBRATE_TRAIN_FOLD_H
#define OQ_CALIBRATE_TRAIN_FOLD_H

#include "lib/calibrate/train/streams.h"
#include "lib/calibrate/train/trainer.h"

/* Nudges the scales that follow a norm, so that each folded gain is exact in the type that it will be stored in.
 * `scratch` is two rows of the stream, on the host. */
oq_status oq_snap_scales(const oq_block *block, float *scratch, oq_error *err);

/* Runs the block unquantized with and without LET on held-out windows, and fails if the outputs differ. `drift` is
 * the size of the difference relative to the output. */
oq_status oq_check_equivalence(const oq_streams *s, oq_trainer *trainer, double *drift, oq_error *err);

#endif
