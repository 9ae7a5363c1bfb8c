/* Error feedback on one band of a block's linear. */
#ifndef OQ_CALIBRATE_BANDS_H
#define OQ_CALIBRATE_BANDS_H

#include "lib/calibrate/workbench.h"

/* Writes the lower triangle of X^T X, or adds to it. */
void oq_add_gram(const oq_block *block, const oq_operand *x, size_t tokens, size_t columns, bool add, float *gram);

/* With the layer's X^T X in the solver: fills in its `energies`, and rounds it. */
oq_status oq_round_on_gram(oq_workbench *bench, oq_feedback_layer layer, oq_error *err);

/* Rows are rounded each on its own, so the ranks share them. */
oq_share oq_own_rows(const oq_workbench *bench, oq_band band);

/* With this rank's part of the band's X^T X in the solver: replaces its codes and grids in the record. `drift` is
 * optional, and `tokens` counts those of all ranks. */
oq_status oq_round_band(oq_workbench *bench, oq_value linear, oq_band band, size_t tokens, const float *drift,
                        oq_error *err);

/* Gathers each expert's own X^T X, and rounds all its quantized bands. It counts as `passes` over the windows. */
oq_status oq_round_experts(oq_workbench *bench, oq_value linear, double passes, oq_error *err);

#endif
