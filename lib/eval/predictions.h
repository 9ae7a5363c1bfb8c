/* Scores the predictions of a model, and of its reference, from the outputs of their last blocks. */
#ifndef OQ_EVAL_PREDICTIONS_H
#define OQ_EVAL_PREDICTIONS_H

#include "lib/run/runner.h"
#include "lib/run/windows.h"

typedef struct {
    double positions, predicted; /* a window's last position predicts nothing */
    double surprise, reference_surprise, kl, agreements;
} oq_score_sums;

/* A checkpoint and the output of its last block. */
typedef struct {
    const oq_checkpoint *checkpoint;
    oq_stream stream;
} oq_scored_model;

/* `models` is the model and then, if `n_models` is 2, its reference. */
oq_footprint oq_predictions_footprint(oq_device *device, const oq_scored_model *models, size_t n_models, size_t length);

/* Adds the windows' scores to `sums`, calling `tick` after each window. */
typedef oq_status oq_tick(void *context, oq_error *err);
oq_status oq_score_predictions(oq_device *device, const oq_scored_model *models, size_t n_models, oq_windows windows,
                               oq_score_sums *sums, oq_tick *tick, void *context, oq_error *err);

#endif
