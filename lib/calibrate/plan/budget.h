/* Chooses the layers' widths for --target-bits. */
#ifndef OQ_CALIBRATE_PLAN_BUDGET_H
#define OQ_CALIBRATE_PLAN_BUDGET_H

#include "lib/calibrate/plan/settings.h"

typedef struct {
    json_t *of_layers; /* with the keys of the model's `widths`; the numbers mean something only against each other */
    size_t tokens;     /* that they were measured on */
} oq_sensitivities;

/* Sets the model's `widths`, within the budget and around those of --layer-bits. Empty `sensitivities` take all weights
 * to be alike, which is enough to plan with. */
oq_status oq_fit_budget(const oq_calibrate_options *options, oq_model *model, const oq_settings *settings,
                        oq_sensitivities sensitivities, oq_error *err);

#endif
