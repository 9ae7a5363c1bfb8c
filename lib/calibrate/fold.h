/* Making sure that what is stored computes what was trained. */
#ifndef OQ_CALIBRATE_FOLD_H
#define OQ_CALIBRATE_FOLD_H

#include "lib/calibrate/workbench.h"

/* Nudges the scales that follow a norm, so that each folded gain is exact in the type that it will be stored in. */
oq_status oq_snap_scales(oq_workbench *bench, oq_error *err);

/* Runs the block unquantized with and without LET on held-out windows, and fails if the outputs differ. `drift` is
 * the size of the difference relative to the output. */
oq_status oq_check_equivalence(oq_workbench *bench, double *drift, oq_error *err);

#endif
