/* One training step of a block: Adam (Kingma and Ba, 2014; arXiv 1412.6980) on
 *
 *     loss = the mean over tokens of |y - target|^2 / |target|^2,    y and target [windows, length, width].
 *
 * Without that division a few tokens with huge activations would be all that counts. A step is: build the weights,
 * oq_trainer_forward, oq_block_backward, oq_trainer_update. None of them waits for the device. */
#ifndef OQ_CALIBRATE_TRAIN_TRAINER_H
#define OQ_CALIBRATE_TRAIN_TRAINER_H

#include "lib/graph/block.h"
#include "lib/ranks/ranks.h"

typedef struct {
    oq_block *block;
    float *target; /* for the batch in the block's input; the caller fills both */
    float *token_loss;
    float *mean, *mean_square;
    oq_optimizer_state *state;
    float loss_weight;
    size_t batch, capacity;
} oq_trainer;

/* For blocks like `block`, with `batch` windows in a step and up to `capacity` parameters or adjustments. */
void oq_trainer_lay_out(oq_trainer *trainer, oq_block *block, float *target, size_t batch, size_t capacity,
                        oq_arena *arena);

/* Adam's moments matter only from a reset to the last update, so others may use their memory in between. */
void oq_trainer_lay_out_moments(oq_trainer *trainer, oq_arena *arena);

/* Starts Adam afresh. The loss is divided by `start_loss`, or else Adam's epsilon would swamp a small one's gradient.
 * `target_rms`, the typical size of a target, sets the first loss scale. */
void oq_trainer_reset(oq_trainer *trainer, double start_loss, double target_rms);

/* Runs the block, and gives its output's gradient. The loss is a mean over `all_windows`, those of all ranks;
 * 0 makes this rank's gradient 0. */
void oq_trainer_forward(oq_trainer *trainer, size_t windows, size_t all_windows, oq_precision precision);

/* Sums the ranks' gradients. */
oq_status oq_trainer_sum(oq_trainer *trainer, oq_team *team, oq_error *err);

/* Replaces what the mode learns by its mean over the ranks. */
oq_status oq_trainer_average(oq_trainer *trainer, oq_team *team, oq_error *err);

/* Adam, on what the mode learns. The rates are those of LWC and LET, or with recorded weights of the continuous
 * adjustments and the offsets. */
void oq_trainer_update(oq_trainer *trainer, float first_rate, float second_rate);

/* The op that this runs. */
oq_adam_op oq_trainer_adam(const oq_trainer *trainer, float first_rate, float second_rate);

/* Adds the losses of the tokens in the block's output to `sum`. */
oq_status oq_trainer_add_loss(oq_trainer *trainer, size_t windows, double *sum, oq_error *err);

#endif
