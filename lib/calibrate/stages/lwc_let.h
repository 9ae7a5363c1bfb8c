/* Learned weight clipping and learned equivalent transformations: OmniQuant (Shao et al., 2023; arXiv 2308.13137).
 * For a linear y = x W^T + b with W [rows, columns], it trains on the block's loss:
 *
 *     LET   s and delta [columns]:         y = ((x - delta) / s) (W s)^T + (b + W delta)
 *     LWC   gamma and beta [rows, groups]: a group's grid runs from beta * min(W s, 0) to gamma * max(W s, 0)
 *
 * s = exp(.), and gamma and beta = sigmoid(.). The layer that writes x takes delta and s into its own weights. */
#ifndef OQ_CALIBRATE_STAGES_LWC_LET_H
#define OQ_CALIBRATE_STAGES_LWC_LET_H

#include "lib/calibrate/stages/let_start.h"

/* Leaves the best parameters in the block, and their weights in its record. */
oq_status oq_learn_lwc_and_let(oq_tuner *t, const oq_let_start *start, const oq_settings *settings, oq_error *err);

#endif
