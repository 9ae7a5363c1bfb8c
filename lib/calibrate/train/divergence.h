/* KL(original || quantized) from the outputs of the two last blocks, and its gradient. The quantized model's final norm
 * can learn a factor on each gain. */
#ifndef OQ_CALIBRATE_TRAIN_DIVERGENCE_H
#define OQ_CALIBRATE_TRAIN_DIVERGENCE_H

#include "lib/run/head.h"

typedef struct {
    oq_head quantized, original;
    size_t tokens;
    int32_t *next;
    oq_token_score *scores;
    oq_operand *d_logits;

    /* One run of `width` floats each, which starts as zeros. */
    float *log_factors, *d_log_factors, *mean, *mean_square, *factors, *d_gain;
} oq_divergence;

void oq_divergence_lay_out(oq_divergence *d, oq_device *device, const oq_checkpoint *checkpoint, size_t batch_tokens,
                           oq_arena *arena);
void oq_divergence_load(const oq_divergence *d);

/* Builds the quantized model's gain from the factors, rounded as the output will hold it. */
void oq_divergence_build_gain(const oq_divergence *d);

/* Adds the tokens' divergences to `sum`. */
oq_status oq_divergence_add(const oq_divergence *d, const float *hidden, const float *original, size_t tokens,
                            double *sum, oq_error *err);

/* Writes the gradient of `weight` times their sum to `d_hidden` and `d_log_factors`. */
void oq_divergence_backward(const oq_divergence *d, const float *hidden, const float *original, size_t tokens,
                            oq_precision precision, float weight, float *d_hidden);

/* Likewise for the original's surprise at the `next` tokens, which are on the host. -1 stands for none. */
void oq_surprise_backward(const oq_divergence *d, const float *original, const int32_t *next, size_t tokens,
                          float weight, float *d_original);

#endif
