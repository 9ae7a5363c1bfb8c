/* Takes the quantized stream [windows, length, width] through the block in the record. The next block then learns to
 * correct the model that is really shipped, as in BRECQ (Li et al., 2021; arXiv 2102.05426). */
#ifndef OQ_CALIBRATE_STAGES_PROPAGATE_H
#define OQ_CALIBRATE_STAGES_PROPAGATE_H

#include "lib/calibrate/train/tuner.h"

oq_status oq_propagate(oq_tuner *t, const oq_settings *settings, oq_error *err);

#endif
