/* Static scales for activations and for the KV cache. The finished model runs the training windows once more, so each
 * is measured after LET and polishing, and the keys' after RoPE:
 *   peak = max |x|, over all tokens and channels of x [tokens, width]
 * lib/formats/static_scales.h makes the scales from those. */
#ifndef OQ_CALIBRATE_STAGES_PEAKS_H
#define OQ_CALIBRATE_STAGES_PEAKS_H

#include "lib/calibrate/train/statistics.h"
#include "lib/formats/export.h"

/* Takes the quantized stream through the block, with the weights last built, and writes the block's scales. Only the
 * rank that writes has an `export`. */
oq_status oq_measure_peaks(oq_streams *s, const oq_statistics *buffers, const oq_scheme *scheme, oq_export *export,
                           oq_error *err);

#endif
