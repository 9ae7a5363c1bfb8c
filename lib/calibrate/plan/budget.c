/* Each further bit quarters a layer's share of the divergence. So all start at their narrowest, and whichever step up
 * gains the most for its bytes is taken, until none fits. */
#include "lib/calibrate/plan/budget.h"

#include <stdlib.h>

#include "lib/formats/engines.h"
#include "lib/formats/engines/rules.h"
#include "lib/formats/registry.h"
#include "lib/models/widths.h"

#define WIDTHS 9
/* A measurement below this share of the mean is mostly noise. From as few tokens as these, all below the mean are. */
#define LEAST_SENSITIVITY 0.05
#define NOISY_TOKENS 192.0

/* Layers that must have the same width. */
typedef struct {
    json_t *keys;
    double weights, sensitivity;
    double bytes[WIDTHS]; /* infinite for a width that it cannot have */
    int bits;
} unit;

typedef struct {
    const oq_settings *settings;
    oq_sensitivities sensitivities;
    unit *units;
    size_t count;
    json_t *places; /* from a unit's name to its index */
    double weights, fixed_bytes;
} budget;

/* A dense output stands for a packed one. */
static double bytes_with(const oq_settings *settings, const oq_layer *layer, int bits) {
    const oq_format *format = settings->format == &oq_format_dense ? &oq_format_compressed_tensors : settings->format;
    oq_error reason;
    if (oq_format_holds_layer(settings->format, &settings->scheme, layer, bits, &reason) != OQ_OK)
        return INFINITY;
    oq_layer stored = oq_stored_layer(format, settings->scheme.model, layer);
    oq_tensor_writer counter = {0};
    stored.grid = oq_grid_with_bits(&settings->scheme, layer, bits);
    stored.stacked = false;
    format->declare(&counter, &settings->scheme, &stored);
    double bytes = (double)counter.data_bytes;
    oq_writer_free(&counter);
    return bytes;
}

static unit *unit_of(budget *b, const oq_node *node, const oq_layer *layer) {
    const oq_format *format = b->settings->format;
    const char *name = layer->is_expert && format->joins_stacks ? "experts"
                       : format->joins_stacks                   ? node->layers[0].name
                                                                : oq_width_key(node, layer);
    const json_t *place = json_object_get(b->places, name);
    if (place)
        return &b->units[json_integer_value(place)];
    unit *units = reallocarray(b->units, b->count + 1, sizeof *units);
    if (!units)
        return NULL;
    b->units = units;
    units[b->count] = (unit){.keys = json_object()};
    return json_object_set_new(b->places, name, json_integer((json_int_t)b->count++)) == 0 ? &units[b->count - 1]
                                                                                           : NULL;
}

static oq_status add_layer(void *context, const oq_node *node, const oq_layer *layer, oq_error *err) {
    budget *b = context;
    if (!oq_is_quantized(node, layer) || layer->expert)
        return OQ_OK;
    const char *key = oq_width_key(node, layer);
    double copies = (double)node->copies, weights = copies * (double)(layer->rows * layer->columns);
    int pinned = oq_own_bits(b->settings->scheme.model, key);
    b->weights += weights;
    if (pinned) {
        b->fixed_bytes += copies * bytes_with(b->settings, layer, pinned);
        return OQ_OK;
    }
    unit *u = unit_of(b, node, layer);
    if (!u || json_object_set_new(u->keys, key, json_true()) != 0)
        return OQ_NO_MEMORY(err);
    u->weights += weights;
    const json_t *measured = b->sensitivities.of_layers;
    u->sensitivity += measured ? json_number_value(json_object_get(measured, key)) : weights;
    for (int bits = 0; bits < WIDTHS; bits++)
        u->bytes[bits] += bits < 2 ? INFINITY : copies * bytes_with(b->settings, layer, bits);
    return OQ_OK;
}

static int next_width(const unit *u) {
    int bits = u->bits + 1;
    while (bits < WIDTHS && isinf(u->bytes[bits]))
        bits++;
    return bits;
}

/* Of GPTQ's mixes, vLLM takes symmetric ones of 4 and 8 bits, so those are kept to wherever the budget allows.
 * GPTQModel takes the rest, but not 4 bits in all groups. */
static void keep_to_gptq_engines(budget *b, double allowed) {
    oq_survey survey = oq_survey_output(&oq_format_gptq, &b->settings->scheme);
    double bytes = b->fixed_bytes;
    for (size_t i = 0; i < b->count; i++)
        bytes += b->units[i].bytes[4];
    bool for_vllm = bytes <= allowed && b->settings->scheme.grid.symmetric;
    for (size_t i = 0; i < b->count; i++)
        for (int bits = 0; bits < WIDTHS; bits++)
            if (for_vllm ? bits != 4 && bits != 8 : bits == 4 && !oq_fast_kernels_take(&survey))
                b->units[i].bytes[bits] = INFINITY;
}

static void floor_sensitivities(budget *b) {
    double total = 0,
           least = fmax(NOISY_TOKENS / fmax((double)b->sensitivities.tokens, NOISY_TOKENS), LEAST_SENSITIVITY);
    for (size_t i = 0; i < b->count; i++)
        total += fmax(b->units[i].sensitivity, 0);
    for (unit *u = b->units; u < b->units + b->count; u++)
        u->sensitivity = fmax(u->sensitivity, fmax(least * total, 1e-30) * u->weights / b->weights);
}

static unit *best_step_up(const budget *b, double spare_bytes) {
    unit *best = NULL;
    double best_gain = 0;
    for (unit *u = b->units; u < b->units + b->count; u++) {
        int next = next_width(u);
        double cost = next < WIDTHS ? u->bytes[next] - u->bytes[u->bits] : INFINITY;
        double gain = u->sensitivity * (exp2(-2 * u->bits) - exp2(-2 * next)) / cost;
        if (cost <= spare_bytes && gain > best_gain) {
            best = u;
            best_gain = gain;
        }
    }
    return best;
}

static oq_status spend(budget *b, double target_bits, json_t *widths, oq_error *err) {
    double allowed = target_bits * b->weights / 8, bytes = b->fixed_bytes;
    if (!b->count)
        return OQ_FAIL(
            err, OQ_ERR_INPUT,
            "--layer-bits fixes every layer's width, so --target-bits has nothing to choose; leave one of them out");
    if (b->settings->format == &oq_format_gptq)
        keep_to_gptq_engines(b, allowed);
    floor_sensitivities(b);
    for (unit *u = b->units; u < b->units + b->count; u++) {
        u->bits = next_width(u);
        bytes += u->bits < WIDTHS ? u->bytes[u->bits] : INFINITY;
    }
    if (bytes > allowed)
        return OQ_FAIL(err, OQ_ERR_INPUT,
                       "--target-bits %g is too few: with their scales and zero points, the narrowest layers that %s "
                       "has for this model take %.2f bits a weight; raise it, or try larger groups or another format",
                       target_bits, b->settings->format->name, ceil(800 * bytes / b->weights) / 100);
    for (unit *u = best_step_up(b, allowed - bytes); u; u = best_step_up(b, allowed - bytes)) {
        bytes += u->bytes[next_width(u)] - u->bytes[u->bits];
        u->bits = next_width(u);
    }
    for (unit *u = b->units; u < b->units + b->count; u++) {
        const char *key;
        json_t *unused;
        json_object_foreach(u->keys, key, unused) if (json_object_set_new(widths, key, json_integer(u->bits)) !=
                                                      0) return OQ_NO_MEMORY(err);
    }
    return OQ_OK;
}

oq_status oq_fit_budget(const oq_calibrate_options *options, oq_model *model, const oq_settings *settings,
                        oq_sensitivities sensitivities, oq_error *err) {
    OQ_TRY(oq_model_set_widths(model, options->layer_bits, options->n_layer_bits, err));
    budget b = {.settings = settings, .sensitivities = sensitivities, .places = json_object()};
    oq_status status = oq_model_each_layer(model, add_layer, &b, err);
    if (status == OQ_OK)
        status = spend(&b, options->target_bits, model->widths, err);
    for (size_t i = 0; i < b.count; i++)
        json_decref(b.units[i].keys);
    free(b.units);
    json_decref(b.places);
    if (status == OQ_OK && oq_require_an_engine(settings->format, &settings->scheme, err) != OQ_OK)
        return oq_refuse_with_advice(settings->format, &settings->scheme, err);
    return status == OQ_OK ? oq_assign_grids(model, &settings->scheme, err) : status;
}
