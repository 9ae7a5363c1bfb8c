/* What each --effort takes. docs/commands.md and docs/dev/tuning.md have the same table. */
#ifndef OQ_CALIBRATE_PLAN_PRESETS_H
#define OQ_CALIBRATE_PLAN_PRESETS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    const char *name;
    struct {
        size_t windows, length, gpu_length;
        size_t tokens, most; /* more windows are taken until each input of the widest layer has these, up to `most` */
    } text;
    struct {
        size_t batch_tokens, epochs;
    } paper;
    struct {
        size_t batch_tokens, first_steps, rounding_steps, polish_steps;
        size_t fisher_tokens; /* for each channel of the residual stream */
    } best;
    struct {
        size_t tokens, most; /* for the blocks: for each input of the widest layer, and for each token of the text */
        size_t batches;      /* fresh ones, for polishing */
    } sampled;
} oq_preset;

const oq_preset *oq_find_preset(const char *name);
const oq_preset *oq_usual_preset(bool on_cpu, uint64_t weights);

#endif
