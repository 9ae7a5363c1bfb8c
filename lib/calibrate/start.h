/* Where a block's parameters start. */
#ifndef OQ_CALIBRATE_START_H
#define OQ_CALIBRATE_START_H

#include "lib/calibrate/workbench.h"

/* With the original weights built: clears the statistics and takes those of the weights. */
void oq_statistics_begin(oq_workbench *bench);

/* After a forward pass of the original block: adds the inputs of each site's reader. */
void oq_statistics_add(oq_workbench *bench, size_t windows);

/* After all training windows: puts those of all ranks together, in `host_statistics`. */
oq_status oq_statistics_end(oq_workbench *bench, oq_error *err);
size_t oq_statistics_bytes(const oq_workbench *bench);

/* Sets the clipping logits to their start, and LET to the identity. */
void oq_start_plain(oq_workbench *bench);

/* As above, but LET starts from the statistics, which must cover the training windows. */
oq_status oq_start_transformed(oq_workbench *bench, oq_error *err);

#endif
