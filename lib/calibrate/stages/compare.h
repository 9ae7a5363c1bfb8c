/* Compares whole models by the mean over the held-out tokens of KL(original's prediction || candidate's), from the last
 * block's outputs [windows, length, width]. Blocks that each beat RTN need not add up to a model that does. */
#ifndef OQ_CALIBRATE_STAGES_COMPARE_H
#define OQ_CALIBRATE_STAGES_COMPARE_H

#include "lib/calibrate/stages/polish.h"

typedef enum { OQ_RTN_MODEL, OQ_BLOCKWISE_MODEL, OQ_POLISHED_MODEL, OQ_CANDIDATE_MODELS } oq_candidate_model;

typedef struct {
    double kl[OQ_CANDIDATE_MODELS]; /* on the held-out windows; NaN for one that was not made */
    oq_candidate_model kept;
    size_t polish_steps;
} oq_verdict;

/* Ends the block loop, and keeps the better of RTN's model and the blocks as they were finished. */
oq_status oq_compare_with_rtn(oq_streams *s, const oq_divergence *divergence, oq_verdict *verdict, oq_error *err);

/* Then keeps the polished model if it is better still. The quantized stream must hold the embeddings. */
oq_status oq_compare_polished(oq_streams *s, const oq_divergence *divergence, const oq_polish *polish,
                              oq_verdict *verdict, oq_error *err);

#endif
