/* Settles the layers' widths for --target-bits, once the job holds its output. */
#ifndef OQ_CALIBRATE_WIDTHS_H
#define OQ_CALIBRATE_WIDTHS_H

#include "lib/calibrate/job.h"

/* An interrupted run's widths stand. Plans the job again. */
oq_status oq_settle_widths(oq_job *job, oq_error *err);

#endif
