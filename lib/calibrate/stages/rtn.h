/* Round to nearest, the baseline that every other stage must beat. For each group of weights w [group_size]:
 *
 *     scale = (max(w, 0) - min(w, 0)) / (2^bits - 1),    zero = round(-min(w, 0) / scale)
 *     code = clamp(round(w / scale) + zero, 0, 2^bits - 1) */
#ifndef OQ_CALIBRATE_STAGES_RTN_H
#define OQ_CALIBRATE_STAGES_RTN_H

#include "lib/calibrate/train/tuner.h"

/* Starts the tuner on the selected block, with RTN as its best state. With `rivals`, RTN's own stream goes on. */
oq_status oq_round_to_nearest(oq_tuner *t, double target_rms, bool rivals, oq_error *err);

#endif
