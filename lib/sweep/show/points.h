/* Reads the results of a sweep. A key that is missing or null is false or empty. */
#ifndef OQ_SWEEP_SHOW_POINTS_H
#define OQ_SWEEP_SHOW_POINTS_H

#include "lib/io/json.h"
#include "lib/io/span.h"

bool oq_flag_in(const json_t *object, const char *key);
oq_span oq_text_in(const json_t *object, const char *key);

/* The sweep's own points come first, with those of earlier commands, and then the baselines. NULL after the last. */
const json_t *oq_point_at(const json_t *results, size_t index);
size_t oq_count_own_points(const json_t *results);

bool oq_sweep_is_unfinished(const json_t *results);

bool oq_point_worked(const json_t *point);
bool oq_point_is_rtn(const json_t *point);

/* Plain rounding at the same settings, or NULL. */
const json_t *oq_rtn_twin(const json_t *results, const json_t *point);

#endif
