/* The first stage of a block's calibration, and the paper's only one: LWC and LET. */
#ifndef OQ_CALIBRATE_OMNIQUANT_H
#define OQ_CALIBRATE_OMNIQUANT_H

#include "lib/calibrate/training.h"

/* Leaves the best parameters in the block, and their mode in `t->best`. */
oq_status oq_learn_lwc_and_let(oq_tuning *t, oq_error *err);

#endif
