/* Where LWC and LET start. A channel's shift starts at its mean, and its scale at size(x)^p / size(w)^q, as in
 * SmoothQuant (Xiao et al., 2022; arXiv 2211.10438). The powers are searched as in AWQ (Lin et al., 2023; arXiv
 * 2306.00978), unless GPTQ follows. */
#ifndef OQ_CALIBRATE_STAGES_LET_START_H
#define OQ_CALIBRATE_STAGES_LET_START_H

#include "lib/calibrate/train/statistics.h"
#include "lib/calibrate/train/tuner.h"

typedef struct {
    const oq_statistics *stats;
    float *parameters, *sizes; /* on the host */
} oq_let_start;

void oq_let_start_lay_out(oq_let_start *start, const oq_statistics *stats, oq_arena *host);

/* Sets the clipping logits to their start, and LET to the identity. */
void oq_start_plain(const oq_let_start *start, const oq_settings *settings);

/* As above, but LET starts from the statistics, which must cover the training windows. */
oq_status oq_start_transformed(const oq_let_start *start, oq_tuner *t, const oq_settings *settings, oq_error *err);

#endif
