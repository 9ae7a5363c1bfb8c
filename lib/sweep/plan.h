/* All that comes before a sweep's work. */
#ifndef OQ_SWEEP_PLAN_H
#define OQ_SWEEP_PLAN_H

#include "lib/sweep/job.h"

/* Checks every point and the text, finds what earlier sweeps have left, and deals the rest out to the ranks. Writes
 * nothing. */
oq_status oq_plan_sweep(oq_sweep_job *sweep, oq_error *err);

/* What each rank will take of the disk, and has not yet, for the original's outputs on --text. */
uint64_t oq_reference_bytes_to_come(const oq_sweep_job *sweep);

/* A point's options as one process runs them. */
oq_calibrate_options oq_point_options(const oq_sweep_job *sweep, const oq_point *point, const char *output);

#endif
