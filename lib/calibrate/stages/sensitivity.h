/* How much each layer's rounding adds to the divergence of the whole model, for --target-bits.
 *
 * With all layers rounded finely, KL is a quadratic form in their errors, and the errors of different layers are
 * unrelated. So one backward pass gives them all:
 *
 *     a layer's share = 1/2 * the sum over its scales [rows, groups] of d KL / d log scale */
#ifndef OQ_CALIBRATE_STAGES_SENSITIVITY_H
#define OQ_CALIBRATE_STAGES_SENSITIVITY_H

#include "lib/calibrate/train/divergence.h"
#include "lib/calibrate/train/streams.h"

/* Fine enough to be quadratic, and far coarser than 16-bit arithmetic. */
#define OQ_PROBE_BITS 5

/* How many of each rank's training windows to measure on, and the work of that. */
size_t oq_probed_windows(const oq_streams *s, size_t ranks);
double oq_sensitivity_work(const oq_streams *s, size_t ranks);

/* The streams must hold just those windows, and the blocks have grids of OQ_PROBE_BITS. Gives each layer a number in
 * `of_layers`. Each block's inputs wait on the disk, in `directory`. */
oq_status oq_measure_sensitivities(oq_streams *s, const oq_divergence *divergence, const char *directory,
                                   json_t *of_layers, oq_error *err);

#endif
