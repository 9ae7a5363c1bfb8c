/* A calibration stopped just before its first block, so that tests can drive the block themselves. It runs on the CPU,
 * whose device memory a test may read and write directly. Failures end the test. */
#ifndef OQ_TESTS_RIG_H
#define OQ_TESTS_RIG_H

#include "lib/calibrate/prepare.h"

typedef struct {
    oq_calibrate_options options;
    oq_shared_work shared;
    oq_job job;
    oq_block *block;
    oq_trainer *trainer;
} rig;

/* Options for calibrating `model` on its tokens.npy into "out". */
oq_calibrate_options rig_options(const char *model);

void rig_open(rig *r, oq_calibrate_options options);
void rig_close(rig *r);

/* Gives every parameter a random value: scales of about 0.5 to 2, shifts, and logits that really clip. */
void rig_randomize(rig *r, uint64_t seed);

/* Puts the first windows in the block's input, and a noisy copy of them in the trainer's target. */
void rig_load_batch(rig *r);

/* One training step on that batch, in exact arithmetic. */
void rig_step(rig *r, oq_weight_mode mode, oq_transforms transforms, float rate);

#endif
