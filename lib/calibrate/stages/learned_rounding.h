/* Learned rounding: from the record's codes [rows, columns] and scales [rows, groups], trains an offset v for each
 * weight and a factor for each group, and a factor or a shift for each gain and bias, on the block's loss.
 *
 *     temp_weight = (clamp(round(code + v)) - zero) * scale * exp(tau)
 *
 * The offsets are SignRound's (Cheng et al., 2023; arXiv 2309.05516), but take Adam's steps. */
#ifndef OQ_CALIBRATE_STAGES_LEARNED_ROUNDING_H
#define OQ_CALIBRATE_STAGES_LEARNED_ROUNDING_H

#include "lib/calibrate/train/tuner.h"

/* Leaves the best state in the block's record. */
oq_status oq_learn_rounding(oq_tuner *t, const oq_settings *settings, oq_error *err);

#endif
