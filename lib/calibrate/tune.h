/* Calibrates the selected block, stage after stage. */
#ifndef OQ_CALIBRATE_TUNE_H
#define OQ_CALIBRATE_TUNE_H

#include "lib/calibrate/shared_targets.h"
#include "lib/calibrate/training.h"

/* Leaves the best weights in the block's record, and the streams holding the block's output. `shared` may be NULL. */
oq_status oq_tune_block(oq_workbench *bench, oq_shared_targets *shared, oq_block_result *result, oq_error *err);

/* The same for a block that an earlier run has saved. */
oq_status oq_replay_block(oq_workbench *bench, oq_shared_targets *shared, oq_error *err);

#endif
