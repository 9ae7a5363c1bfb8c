/* How much each layer's rounding adds to the divergence of the whole model.
 *
 * With all layers rounded finely, the divergence is a quadratic form in their errors, and the errors of different
 * layers are unrelated. So its slope against a layer's steps is twice that layer's share, and one backward pass gives
 * them all. */
#ifndef OQ_CALIBRATE_SENSITIVITY_H
#define OQ_CALIBRATE_SENSITIVITY_H

#include "lib/calibrate/budget.h"
#include "lib/calibrate/job.h"

/* The job's workbench must be planned again afterwards. */
oq_status oq_measure_sensitivities(oq_job *job, oq_sensitivities *sensitivities, oq_error *err);

/* What it takes of the disk on each rank. */
uint64_t oq_sensitivity_bytes(const oq_job *job);

/* In the units of oq_work. */
double oq_sensitivity_work(const oq_job *job);

#endif
