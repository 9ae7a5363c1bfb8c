/* omniq-report.json. A key, once released, keeps its meaning; docs/commands.md lists them. */
#ifndef OQ_CALIBRATE_REPORT_H
#define OQ_CALIBRATE_REPORT_H

#include "lib/calibrate/job.h"
#include "lib/calibrate/tune.h"

/* Each gives NULL when memory runs out. */
json_t *oq_report_block(size_t index, const oq_block_result *result, double seconds, const json_t *notes,
                        size_t first_note);
json_t *oq_report_plan(const oq_job *job, double estimated_seconds);
json_t *oq_report_run(const oq_job *job);

/* A line for people on each. */
void oq_note_block(const oq_progress *progress, size_t index, const oq_block_result *result);
void oq_note_experts(const oq_progress *progress, size_t index, const oq_expert_use *use);
void oq_note_trouble(const oq_progress *progress, const json_t *blocks);
void oq_note_verdict(const oq_progress *progress, const oq_verdict *verdict);

#endif
