/* What the stages of a block share: the training loop, and the best state so far, judged on the held-out windows. */
#ifndef OQ_CALIBRATE_TRAIN_TUNER_H
#define OQ_CALIBRATE_TRAIN_TUNER_H

#include "lib/calibrate/train/loader.h"
#include "lib/calibrate/train/trainer.h"

typedef struct {
    double rtn_loss, loss; /* on the held-out windows; the second is the best state's */
    bool lwc, let, second_order, rounding;
    double drift;
    size_t steps, skipped_steps;
} oq_block_result;

typedef struct {
    oq_streams *streams;
    oq_trainer trainer;
    oq_loader loader;
    float *gains; /* scratch on the host */

    oq_block_result result;
    double latest_loss; /* of the state last judged */
    double target_rms;
    struct {
        oq_weight_mode mode;
        oq_transforms transforms;
        float *parameters; /* of a state that comes from the originals */
        void *record;      /* of one that adjusts the block's own record */
    } best;
} oq_tuner;

/* The caller lays out the trainer's moments. */
void oq_tuner_lay_out(oq_tuner *t, oq_streams *streams, uint64_t seed, oq_arenas *arenas);

/* The mean loss over windows `first` to `end` of each rank's quantized stream, with the weights last built. */
oq_status oq_mean_loss(oq_tuner *t, size_t first, size_t end, oq_precision precision, double *loss, oq_error *err);

/* The same over the held-out windows, whose outputs are left in the `judged` stream. */
oq_status oq_held_out_loss(oq_tuner *t, double *loss, oq_error *err);

/* Scores weights as they will be stored, and keeps them if they are the best so far. A NaN never is. */
oq_status oq_judge(oq_tuner *t, oq_weight_mode mode, oq_transforms transforms, oq_error *err);

/* Puts the best state into the block's record. Unless that is a recorded one, its parameters must be in the block. */
void oq_record_best(oq_tuner *t);

typedef struct {
    const char *name; /* for a note */
    oq_weight_mode mode;
    oq_transforms transforms;
    size_t steps;
    double rates[2]; /* as for oq_trainer_update; they fall linearly to 0 */
    bool local;      /* each rank steps on its own, and only their results are averaged, as in local SGD */
} oq_schedule;

/* Judges at the end, and unless the steps are local, after each epoch. */
oq_status oq_train(oq_tuner *t, oq_schedule schedule, oq_error *err);

#endif
