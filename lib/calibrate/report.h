/* omniq-report.json. A key, once released, keeps its meaning; docs/commands.md lists them. */
#ifndef OQ_CALIBRATE_REPORT_H
#define OQ_CALIBRATE_REPORT_H

#include "lib/calibrate/job.h"

/* Each gives NULL when memory runs out. */
json_t *oq_report_plan(const oq_job *job, double estimated_seconds);
json_t *oq_report_run(const oq_job *job);

#endif
