/* results.json, and the files that show it. A key, once released, keeps its meaning; docs/sweeps.md lists them. */
#ifndef OQ_SWEEP_RESULTS_H
#define OQ_SWEEP_RESULTS_H

#include "lib/sweep/directory.h"

/* A point's entry, from the report of its plan: its settings, and nulls for the rest. NULL without memory. */
json_t *oq_planned_entry(const oq_point *point, const json_t *plan);

/* These fill it in. */
oq_status oq_enter_result(oq_point *point, oq_point_record record, bool reused, oq_error *err);
oq_status oq_enter_failure(oq_point *point, const char *message, oq_error *err);
oq_status oq_enter_estimate(oq_point *point, const json_t *plan, oq_error *err);

/* Of the finished points, or in a dry run of all. Marks the best trade-offs. NULL without memory. */
json_t *oq_collect_results(const oq_sweep_options *options, const oq_points *points, double original_bytes,
                           double seconds);

oq_status oq_write_results(const char *directory, const json_t *results, oq_error *err);

#endif
