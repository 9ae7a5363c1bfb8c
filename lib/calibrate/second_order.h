/* The second stage: rounds a block's linears one after another, each with error feedback, and each fitted to take the
 * quantized stream back toward the original one. */
#ifndef OQ_CALIBRATE_SECOND_ORDER_H
#define OQ_CALIBRATE_SECOND_ORDER_H

#include "lib/calibrate/workbench.h"

/* Starts from the unrounded weights as last built, and replaces the codes and grids in the block's record. */
oq_status oq_round_second_order(oq_workbench *bench, double target_rms, oq_error *err);

#endif
