/* omniq's C interface: calibrate a model, score one, and rewrite one in another format. docs/commands.md describes each
 * option, under the name of its flag, and the keys of the results. */
#ifndef OQ_OMNIQ_H
#define OQ_OMNIQ_H

#include <stdint.h>

#include "lib/progress.h"
#include "lib/status.h"

#ifdef __cplusplus
extern "C" {
#endif

/* For a number: let omniq choose. A NULL string means the same. */
#define OQ_AUTO (-1)
/* For group_size: one group for each output channel. */
#define OQ_GROUP_CHANNEL 0

typedef enum { OQ_DEFAULT, OQ_ON, OQ_OFF } oq_switch;

typedef struct {
    const char *device, *compute_type;
    int64_t threads;
} oq_device_options;

typedef struct {
    const char *model, *revision, *output;

    oq_device_options device;

    int64_t wbits, group_size;

    const char *format;

    const char *method, *effort;
    oq_switch lwc, let;
    const char *const *calib;
    size_t n_calib;
    int64_t nsamples, seqlen, epochs, batch_size, seed;
    double lwc_lr, let_lr, alpha;

    bool symmetric, aug_loss, overwrite, dry_run;

    oq_switch second_order; /* OQ_OFF for --no-second-order */
    int64_t rounding_steps, polish_steps;
    double rounding_lr;
    const char *text_field;

    int64_t abits; /* 16 leaves the activations in floating point */
    bool quantize_qkv;
    const char *const *ignore;
    size_t n_ignore;

    const char *gguf_type;
    int64_t max_shard_size; /* in bytes */
} oq_calibrate_options;

typedef struct {
    const char *model, *revision, *reference;
    oq_device_options device;
    const char *const *text;
    size_t n_text;
    int64_t seqlen, windows;
    const char *text_field;

    const char *prompt; /* to continue, in place of `text` to score */
    int64_t max_new_tokens;
} oq_eval_options;

typedef struct {
    const char *checkpoint, *output, *format;
    oq_device_options device;
    int64_t max_shard_size;
    bool overwrite;
} oq_export_options;

const char *oq_version(void);

/* Start from these, so that options added later get their defaults. */
oq_calibrate_options oq_calibrate_defaults(void);
oq_eval_options oq_eval_defaults(void);
oq_export_options oq_export_defaults(void);

/* On success `*json` is the text of one JSON object, which the caller frees. `progress` may be NULL.
 * OQ_ERR_INPUT and OQ_ERR_UNSUPPORTED mean that the call or its input is wrong. */
oq_status oq_calibrate(const oq_calibrate_options *options, const oq_progress *progress, char **json, oq_error *err);
oq_status oq_eval(const oq_eval_options *options, const oq_progress *progress, char **json, oq_error *err);

oq_status oq_export_checkpoint(const oq_export_options *options, const oq_progress *progress, char **json,
                               oq_error *err);

#ifdef __cplusplus
}
#endif

#endif
