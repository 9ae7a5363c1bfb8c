/* How much work each stage of a calibration is, for the progress report and the estimate of its time. The unit is one
 * window's forward pass through one block. */
#ifndef OQ_CALIBRATE_PLAN_WORK_H
#define OQ_CALIBRATE_PLAN_WORK_H

#include "lib/calibrate/plan/settings.h"

/* Forward, backward and the optimizer. */
#define OQ_TRAINING_PASSES 3.5
/* For all of a block's linears together, beyond the pass that advances the quantized stream. */
#define OQ_SECOND_ORDER_PASSES 1.3
/* Forward twice, and backward without the weights' gradients. */
#define OQ_FISHER_PASSES 3.3
/* A token at a time, with the weights built afresh for each. */
#define OQ_SAMPLING_PASSES 2
/* Polishing runs each block forward twice. */
#define OQ_POLISH_PASSES (OQ_TRAINING_PASSES + 1)

typedef struct {
    double block; /* all the stages of one */
    double head;  /* one window through it */
    double polish_step;
    double sampling, calibration, scoring;
    double flops; /* of one unit */
} oq_work;

oq_work oq_count_work(const oq_settings *settings, const oq_architecture *model, size_t training_windows,
                      size_t held_out_windows);

/* Turns work that is done into the caller's progress bar. */
typedef struct {
    const oq_progress *progress;
    const char *label;
    oq_work work;
    double done;
} oq_meter;

/* Fails if the caller asks to stop. */
oq_status oq_meter_add(oq_meter *meter, double work, oq_error *err);

#endif
