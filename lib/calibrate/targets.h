/* Moves the activation streams through the selected block. */
#ifndef OQ_CALIBRATE_TARGETS_H
#define OQ_CALIBRATE_TARGETS_H

#include "lib/calibrate/shared_targets.h"

/* Advances the original stream, and on the way takes what the stages need of the original block. `shared` may be NULL.
 */
oq_status oq_compute_targets(oq_workbench *bench, oq_shared_targets *shared, oq_target_facts *facts, oq_error *err);

/* Replaces windows `first` to `end` of a stream by the block's output, with the weights last built. */
oq_status oq_advance_stream(oq_workbench *bench, const oq_stream *stream, size_t first, size_t end, oq_error *err);

#endif
