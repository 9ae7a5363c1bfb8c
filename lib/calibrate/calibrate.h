/* Runs a calibration: block after block and then the whole, and scores the files that it writes. */
#ifndef OQ_CALIBRATE_CALIBRATE_H
#define OQ_CALIBRATE_CALIBRATE_H

#include "lib/calibrate/prepare.h"

/* Gives the `report`: of the run, or with `dry_run` of the plan. */
oq_status oq_job_run(oq_job *job, oq_error *err);

#endif
