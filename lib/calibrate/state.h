/* Owns all that the stages work with, and decides where it lives. No stage sees this: method.c hands each its parts. */
#ifndef OQ_CALIBRATE_STATE_H
#define OQ_CALIBRATE_STATE_H

#include "lib/calibrate/stages/gptq.h"
#include "lib/calibrate/stages/let_start.h"
#include "lib/calibrate/stages/polish.h"

/* Do not move it once planned. */
typedef struct {
    const oq_settings *settings;
    const char *directory; /* with the finished blocks, and for scratch files */
    oq_runner runner;
    oq_meter meter;
    oq_streams streams;
    oq_statistics statistics;
    oq_tuner tuner;
    oq_let_start let_start;
    oq_polish polish;
    oq_fisher fisher;
    oq_gptq gptq;
    oq_divergence divergence; /* serves before and after the block loop, in GPTQ's memory */
    float *final_gain;        /* on the host */

    oq_footprint need;
    bool is_cramped; /* the batch has shrunk to fit the card */
    void *memory, *host_memory;
} oq_state;

/* Works out the memory, and where the streams fit. Allocates nothing. */
oq_status oq_state_plan(oq_state *state, oq_device *device, const oq_checkpoint *checkpoint,
                        const oq_settings *settings, const oq_samples *samples, size_t host_room, oq_error *err);

/* Allocates, selects block 0 and fills the streams with its input. Close it after a failure too. */
oq_status oq_state_open(oq_state *state, oq_team *team, const char *directory, const oq_progress *progress,
                        oq_error *err);
void oq_state_close(oq_state *state);

#endif
