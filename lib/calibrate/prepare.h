/* All that comes before the work. */
#ifndef OQ_CALIBRATE_PREPARE_H
#define OQ_CALIBRATE_PREPARE_H

#include "lib/calibrate/job.h"

/* Checks the options and opens the device. oq_job_prepare does that too, unless it has been done. */
oq_status oq_job_start(oq_job *job, oq_error *err);

/* Checks everything, cheap things first, and plans the work. Writes nothing. */
oq_status oq_job_prepare(oq_job *job, oq_error *err);

/* Lays the files and the memory out again, and gives the format's notes, once a budget has settled the widths. */
oq_status oq_job_plan(oq_job *job, oq_error *err);

/* What the job takes of the output's disk besides the output, until it ends. */
uint64_t oq_job_scratch_bytes(const oq_job *job);

#endif
