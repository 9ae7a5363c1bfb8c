/* Calibrates the selected block, stage after stage. */
#ifndef OQ_CALIBRATE_TUNE_H
#define OQ_CALIBRATE_TUNE_H

#include "lib/calibrate/training.h"

/* Leaves the best weights in the block's record, and the streams holding the block's output. */
oq_status oq_tune_block(oq_workbench *bench, oq_block_result *result, oq_error *err);

#endif
