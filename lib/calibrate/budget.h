/* Chooses the layers' widths for --target-bits. */
#ifndef OQ_CALIBRATE_BUDGET_H
#define OQ_CALIBRATE_BUDGET_H

#include "lib/calibrate/settings.h"

/* Sets the model's `widths`, within the budget and around those of --layer-bits. `sensitivities` is from
 * oq_measure_sensitivities. NULL takes all weights to be alike, which is enough to plan with. */
oq_status oq_fit_budget(const oq_calibrate_options *options, oq_model *model, const oq_settings *settings,
                        const json_t *sensitivities, oq_error *err);

#endif
