/* How much each layer's rounding adds to the divergence of the whole model.
 *
 * With all layers rounded finely, the divergence is a quadratic form in their errors, and the errors of different
 * layers are unrelated. So its slope against a layer's steps is twice that layer's share, and one backward pass gives
 * them all. */
#ifndef OQ_CALIBRATE_SENSITIVITY_H
#define OQ_CALIBRATE_SENSITIVITY_H

#include "lib/calibrate/job.h"

/* Gives an object with the keys of the model's `widths`. The numbers mean something only against each other. The job's
 * workbench must be planned again afterwards. */
oq_status oq_measure_sensitivities(oq_job *job, json_t **sensitivities, oq_error *err);

/* In the units of oq_work. */
double oq_sensitivity_work(const oq_job *job);

#endif
