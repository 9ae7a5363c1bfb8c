/* Targets: takes the original stream through the original block, which gives what the later stages aim at,
 *
 *     target = block(original stream)                                 [windows, length, width]
 *
 * and its statistics. OmniQuant's augmented loss (Shao et al., 2023; arXiv 2308.13137) adds a second term, toward
 * block(quantized stream). The two together have the gradient of one loss toward their midpoint, the blended target. */
#ifndef OQ_CALIBRATE_STAGES_TARGETS_H
#define OQ_CALIBRATE_STAGES_TARGETS_H

#include "lib/calibrate/storage/shared_targets.h"

/* Without `learns`, only the held-out windows go through. `shared` may be NULL. */
oq_status oq_compute_targets(oq_streams *s, oq_statistics *stats, oq_shared_targets *shared, bool learns,
                             oq_error *err);

/* After the block loop: takes the fresh windows through the whole original. */
oq_status oq_compute_fresh_targets(oq_streams *s, const char *directory, oq_error *err);

#endif
