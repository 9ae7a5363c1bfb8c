/* What a calibration will do, once presets and defaults have been applied to the options. */
#ifndef OQ_CALIBRATE_PLAN_SETTINGS_H
#define OQ_CALIBRATE_PLAN_SETTINGS_H

#include "lib/formats/checkpoint.h"
#include "lib/options/options.h"
#include "lib/run/setup.h"

typedef struct {
    oq_calibrate_options options; /* as given, for those that need no settling */
    const char *method, *effort;
    const oq_format *format;
    oq_scheme scheme;
    uint64_t linear_weights, original_linear_bytes; /* of the quantized layers */
    uint64_t active_weights;                        /* in all blocks, those that one token passes through */
    size_t widest_inputs;                           /* of a layer; an expert's over its share of the tokens */
    bool on_gpu;
    bool samples_quickly;  /* the device has room for that */
    bool forgoes_sampling; /* since it has not */

    bool learns; /* anything at all */
    bool lwc, let;
    bool let_required;      /* LET is kept even where LWC alone does better */
    bool trains_both;       /* with LET and without, so that the held-out loss can choose at the end */
    bool spreads_positions; /* training windows skip ahead among the learned positions */
    bool second_order;
    size_t windows, length; /* once the text has been read */

    size_t ranks;
    size_t batch;               /* on each rank */
    size_t first_steps, epochs; /* of LWC and LET; the last epoch may be cut short */
    size_t fisher_tokens;       /* on all ranks, which each have the same number of whole windows */
    size_t sampled_windows;     /* on each rank: written by the model, to train the blocks on */
    size_t fresh_windows;       /* likewise, for polishing alone; whole batches */
    size_t rounding_steps, polish_steps;
    size_t unsampled_polish_steps; /* what those would be without fresh windows */
    double lwc_rate, let_rate;
    double rounding_rate, scaling_rate;   /* of the offsets, and of the continuous adjustments that learn with them */
    double polish_rate, polish_code_rate; /* the second is 0 if the codes stay fixed */
} oq_settings;

static inline size_t oq_fisher_windows(const oq_settings *settings) {
    return settings->fisher_tokens ? settings->fisher_tokens / settings->length / settings->ranks : 0;
}

/* On all ranks, with the fresh ones. */
static inline size_t oq_sampled_tokens(const oq_settings *settings) {
    return (settings->sampled_windows + settings->fresh_windows) * settings->length * settings->ranks;
}

/* Gives NULL where the scheme is to decide. */
oq_status oq_choose_format(const oq_calibrate_options *options, const oq_model *model, const oq_format **format,
                           oq_error *err);

/* For GGUF. `width` is the model's, or 0 to check the options alone. */
oq_status oq_choose_recipe(const oq_calibrate_options *options, size_t width, const oq_gguf_recipe **recipe,
                           oq_error *err);

/* Also tells the model how each layer is quantized, for which `settings` must stay where it is. */
oq_status oq_choose_settings(const oq_calibrate_options *given, oq_model *model, oq_device *device,
                             oq_settings *settings, oq_error *err);

/* The options with the choices that were made for them, but for the learning rates, which follow from the rest. */
oq_calibrate_options oq_settled_options(const oq_settings *settings);

#endif
