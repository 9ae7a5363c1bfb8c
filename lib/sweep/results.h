/* A sweep's results. A key, once released, keeps its meaning; docs/sweeps.md lists them. */
#ifndef OQ_SWEEP_RESULTS_H
#define OQ_SWEEP_RESULTS_H

#include "lib/sweep/job.h"

/* A point's entry, from the report of its plan: its settings, and nulls for the rest. Takes the command. NULL without
 * memory. */
json_t *oq_planned_entry(const oq_point *point, const json_t *plan, json_t *command);

/* These fill it in, the first two from the point's record. The second gives the command this sweep's paths. */
oq_status oq_enter_result(oq_point *point, uint32_t scoring, bool reused, oq_error *err);
oq_status oq_enter_own_result(const oq_sweep_job *sweep, oq_point *point, bool reused, oq_error *err);
oq_status oq_enter_failure(oq_point *point, const char *message, oq_error *err);
oq_status oq_enter_estimate(oq_point *point, const json_t *plan, oq_error *err);

/* Of the finished points, or in a dry run of all. Marks the best trade-offs. NULL without memory. */
json_t *oq_collect_results(const oq_sweep_job *sweep);

/* Writes results.json and the files that show it, which hold no paths. One that has been edited since the sweep wrote
 * it is set aside first. NULL `results` mean that memory ran out. */
oq_status oq_publish_results(oq_sweep_job *sweep, json_t *results, oq_error *err);

/* Refuses an input that publishing would replace. */
oq_status oq_check_not_published_over(const oq_sweep_directory *directory, const char *input, oq_error *err);

#endif
