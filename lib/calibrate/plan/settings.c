#include "lib/calibrate/plan/settings.h"

#include <assert.h>

#include "kernels/sizes.h"
#include "lib/formats/context.h"
#include "lib/formats/gguf/choice.h"
#include "lib/models/patterns.h"
#include "lib/models/task.h"
#include "lib/models/widths.h"

typedef struct {
    const char *name;
    size_t windows, length;
    struct {
        size_t batch_tokens, epochs;
    } paper;
    struct {
        size_t batch_tokens, first_steps, rounding_steps, polish_steps;
        size_t fisher_tokens; /* for each channel of the residual stream */
    } best;
} preset;

enum { QUICK, STANDARD, THOROUGH };

static const preset presets[] = {
    [QUICK] = {"quick", 128, 128, {128, 1}, {256, 4, 0, 16, 4}},
    [STANDARD] = {"standard", 128, 256, {512, 2}, {256, 16, 48, 48, 12}},
    [THOROUGH] = {"thorough", 128, 512, {1024, 8}, {512, 32, 256, 192, 24}},
};

/* Of a stage of the best method. More passes over a short text would only learn it by heart. */
#define MOST_EPOCHS 4
/* Only LET can make activations easier to round, so it then takes this many times the steps. */
#define STEPS_FOR_ACTIVATIONS 8

/* More earn little, and each needs room for its input to every block. */
#define MOST_FISHER_TOKENS ((size_t)16384)

static bool is_auto(const char *choice) {
    return !choice || strcmp(choice, "auto") == 0;
}

static const preset *find_preset(const char *name) {
    size_t i = 0;
    while (i < OQ_COUNT(presets) && strcmp(name, presets[i].name) != 0)
        i++;
    assert(i < OQ_COUNT(presets)); /* the table of options offers no other */
    return &presets[i];
}

typedef struct {
    const oq_model *model;
    uint64_t weights_of_type[3], bytes, active;

    size_t group_size; /* the largest of 128, 64 and 32 that divides every layer so far, or 0 */
} survey;

static void fit_groups(survey *s, size_t columns) {
    while (s->group_size && columns % s->group_size)
        s->group_size = s->group_size > 32 ? s->group_size / 2 : 0;
}

static bool is_packed(const oq_model *model, const char *table) {
    return oq_own_bits(model, table) && oq_own_bits(model, table) != OQ_FLOAT_BITS;
}

static oq_status survey_layer(void *context, const oq_node *node, const oq_layer *layer, oq_error *err) {
    (void)err;
    survey *s = context;
    if (node->kind == OQ_NODE_LINEAR)
        s->active += layer->rows * layer->columns * node->rows_per_token / node->copies;
    if (!oq_is_quantized(node, layer))
        return OQ_OK;

    const oq_tensor *weight = oq_model_find(s->model, layer->name, ".weight");
    s->weights_of_type[oq_tensor_type(weight)] += layer->rows * layer->columns;
    s->bytes += weight->bytes;
    fit_groups(s, layer->columns);
    return OQ_OK;
}

/* With a budget, the width of the typical layer, which sets the learning rates. Every format that mixes has these. */
static int usual_bits(const oq_calibrate_options *options) {
    if (options->target_bits == OQ_AUTO)
        return options->wbits == OQ_AUTO ? 0 : (int)options->wbits;
    return options->target_bits < 2.75 ? 2 : options->target_bits < 3.75 ? 3 : options->target_bits < 7 ? 4 : 8;
}

oq_status oq_choose_recipe(const oq_calibrate_options *options, size_t width, const oq_gguf_recipe **recipe,
                           oq_error *err) {
    oq_gguf_request request = {.name = options->gguf_type,
                               .output = options->output,
                               .bits = usual_bits(options),
                               .symmetric = options->symmetric,
                               .has_budget = options->target_bits != OQ_AUTO};
    if (options->group_size != OQ_AUTO)
        request.group_size = options->group_size ? (size_t)options->group_size : SIZE_MAX;
    return oq_gguf_choose_recipe(request, width, recipe, err);
}

static oq_status prepare_gguf(const oq_calibrate_options *options, oq_model *model, oq_scheme *scheme, oq_error *err) {
    OQ_TRY(oq_choose_recipe(options, model->architecture.width, &scheme->recipe, err));
    scheme->quantizes_tables = true;
    return oq_ignore_misfits(model, err);
}

static oq_status choose_scheme(const oq_calibrate_options *options, oq_model *model, oq_settings *settings,
                               oq_error *err) {
    OQ_TRY(oq_format_parse(options->gguf_type ? "gguf" : options->format, options->output, &settings->format, err));
    if (settings->format == &oq_format_gguf)
        OQ_TRY(prepare_gguf(options, model, &settings->scheme, err));
    bool for_mlx = settings->format == &oq_format_mlx;
    if (for_mlx)
        OQ_TRY(oq_ignore_misfits(model, err));
    settings->scheme.packs_routers = for_mlx;
    survey found = {.model = model, .group_size = for_mlx ? 64 : 128}; /* as mlx-lm */
    OQ_TRY(oq_model_each_layer(model, survey_layer, &found, err));
    if (is_packed(model, model->family->head) || is_packed(model, model->family->embedding))
        fit_groups(&found, model->architecture.embedding_width);
    oq_float_type commonest = OQ_F32;
    for (size_t type = 0; type < OQ_COUNT(found.weights_of_type); type++) {
        settings->linear_weights += found.weights_of_type[type];
        commonest = found.weights_of_type[type] > found.weights_of_type[commonest] ? (oq_float_type)type : commonest;
    }
    if (!settings->linear_weights)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED,
                       "the %s format packs only rows that are multiples of 32, and this model has none to quantize; "
                       "leave --format out, and name a directory with -o",
                       for_mlx ? "mlx" : "gguf");
    settings->scheme.model = model;
    settings->scheme.budgeted = options->target_bits != OQ_AUTO;
    settings->original_linear_bytes = found.bytes;
    settings->active_weights = found.active;
    settings->scheme.model_type = commonest;
    settings->scheme.activations = model->activations;
    bool w8a8 = options->wbits == 8 && options->abits == 8 &&
                !options->n_layer_bits; /* engines have it symmetric, with whole rows */
    settings->scheme.grid = (oq_grid){
        .bits = usual_bits(options) ? usual_bits(options) : 4,
        .group_size = options->group_size != OQ_AUTO ? (size_t)options->group_size
                      : w8a8                         ? 0
                                                     : found.group_size,
        .symmetric = options->symmetric || w8a8,
        /* The same for every format, and exact in the type that an engine computes in. */
        .scale_type = commonest == OQ_BF16 ? OQ_BF16 : OQ_F16,
    };
    if (settings->scheme.recipe)
        settings->scheme.grid = oq_block_grid(settings->scheme.recipe->type);
    if (options->target_bits != OQ_AUTO && settings->format == &oq_format_awq)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED,
                       "the awq format has 4 bits alone, so --target-bits has nothing to choose; leave it out, or use "
                       "--format compressed-tensors");
    oq_error reason;
    if (options->target_bits != OQ_AUTO && settings->format && !settings->scheme.recipe &&
        oq_format_holds(settings->format, &settings->scheme, &reason) != OQ_OK)
        settings->scheme.grid.bits = 4; /* the others may pack only wider layers */
    OQ_TRY(oq_format_choose(&settings->scheme, &settings->format, err));
    return oq_assign_grids(model, &settings->scheme, err);
}

/* A CPU does about a hundredth of a GPU's work in the same time. */
static const preset *usual_preset(const oq_device *device, uint64_t weights) {
    if (device->is_host)
        return &presets[weights <= 20000000 ? STANDARD : QUICK];
    return &presets[weights <= 15000000000 ? THOROUGH : STANDARD];
}

oq_status oq_choose_settings(const oq_calibrate_options *options, oq_model *model, const oq_device *device,
                             oq_settings *settings, oq_error *err) {
    bool learns = !oq_has_method(options, "rtn"), best = oq_has_method(options, "best");
    *settings = (oq_settings){
        .options = *options,
        .method = best     ? "best"
                  : learns ? "omniquant"
                           : "rtn",
        .learns = learns,
        .lwc = learns && options->lwc != OQ_OFF,
        .let = learns && options->let != OQ_OFF,
        .let_required = options->let == OQ_ON,
        .spreads_positions = best && model->family->positions,
        .second_order = best && options->second_order != OQ_OFF,
        .ranks = oq_ranks(options->team),
    };
    settings->trains_both = !best && settings->lwc && settings->let && !settings->let_required;
    /* Engines' 8-bit activations are symmetric. Fewer bits cannot spare the levels. */
    if (options->abits != 16)
        model->activations = (oq_activation_grid){(int)options->abits, options->abits == 8, options->quantize_qkv};
    OQ_TRY(oq_model_ignore(model, options->ignore, options->n_ignore, err));
    OQ_TRY(oq_model_set_widths(model, options->layer_bits, options->n_layer_bits, err));
    OQ_TRY(choose_scheme(options, model, settings, err));
    const preset *chosen =
        is_auto(options->effort) ? usual_preset(device, settings->linear_weights) : find_preset(options->effort);
    settings->effort = chosen->name;
    settings->windows = chosen->windows;
    oq_context context = oq_declared_context(settings->format->kind, model);
    settings->length = context.cause ? smaller(chosen->length, context.tokens) : chosen->length;
    return OQ_OK;
}

static size_t count_or(int64_t asked, size_t usual) {
    return asked == OQ_AUTO ? usual : (size_t)asked;
}

/* Adam moves a parameter by about its rate at each step, so a short schedule needs a high rate to go as far. */
static double rate_for(double asked, double distance, double lowest, double highest, size_t steps) {
    return asked != OQ_AUTO ? asked : fmin(fmax(distance / fmax((double)steps, 1), lowest), highest);
}

/* The later stages start close to their goal, where most gradients are noise. That moves a parameter by its rate times
 * the root of the number of steps, so these rates hold that product fixed. The coarser the grid, the more there is to
 * gain for the same noise. */
static void choose_late_rates(const oq_calibrate_options *options, oq_settings *settings) {
    double rounding = sqrt((double)larger(settings->rounding_steps, 16));
    double polish = sqrt((double)larger(settings->polish_steps, 16));
    double less_noise = sqrt((double)settings->ranks);
    double top = oq_grid_top(&settings->scheme.grid);
    if (settings->scheme.activations.bits) /* a whole token shares one grid, which costs about a bit */
        top = fmin(top, exp2(fmax(settings->scheme.activations.bits - 1, 2)) - 1);
    settings->rounding_rate =
        options->rounding_lr != OQ_AUTO ? options->rounding_lr : (settings->second_order ? 0.24 : 0.12) / rounding;
    settings->scaling_rate = 0.04 / top / rounding;
    settings->polish_rate = 0.045 * fmin(less_noise, 2) / pow(top, 1.4) / polish;

    /* On a fine grid a short polish cannot move a scale by half a percent. That earns next to nothing, and bf16 could
     * not even store it. One that is asked for gets a rate that can. */
    double moves = polish * polish / 2, last_place = settings->scheme.grid.scale_type == OQ_BF16 ? 0x1p-8 : 0x1p-11;
    if (options->polish_steps == OQ_AUTO && settings->polish_rate * moves < 0.005)
        settings->polish_steps = 0;
    settings->polish_rate = fmax(settings->polish_rate, last_place / moves);
}

/* Each rank brings a batch of its own to a step, so fewer steps see as many tokens. But Adam needs a few in any case.
 */
static size_t steps_for(const oq_settings *settings, size_t alone, size_t fewest, size_t batches) {
    size_t shared = (alone + settings->ranks - 1) / settings->ranks;
    return smaller(larger(shared, smaller(alone, fewest)), MOST_EPOCHS * batches);
}

/* It adds a sixth to the time of `quick`, which a small model on a fine grid is spared. */
static size_t usual_fisher_tokens(const oq_settings *settings, const preset *chosen) {
    if (chosen == &presets[QUICK] && settings->scheme.grid.bits >= 4 && settings->linear_weights <= 500000000)
        return 0;
    return smaller(chosen->best.fisher_tokens * settings->scheme.model->architecture.width, MOST_FISHER_TOKENS);
}

static size_t choose_fisher_tokens(const oq_settings *settings, size_t usual, size_t training_windows) {
    bool applies = settings->second_order && oq_model_has_lm_head(settings->scheme.model);
    size_t wanted = applies ? count_or(settings->options.fisher_tokens, usual) : 0;
    size_t unit = settings->length * settings->ranks;
    return smaller((wanted + unit - 1) / unit, training_windows / settings->ranks) * unit;
}

void oq_choose_schedule(const oq_calibrate_options *options, size_t training_windows, oq_settings *settings) {
    const preset *chosen = find_preset(settings->effort);
    bool best = oq_has_method(options, "best"), activations = settings->scheme.activations.bits;
    size_t usual_batch = larger((best ? chosen->best.batch_tokens : chosen->paper.batch_tokens) / settings->length, 1);
    size_t largest_share = oq_share_of(training_windows, 0, settings->ranks).count;
    settings->batch = smaller(count_or(options->batch_size, usual_batch), largest_share);
    size_t batches = (largest_share + settings->batch - 1) / settings->batch;
    if (settings->lwc || settings->let)
        settings->first_steps =
            best && options->epochs == OQ_AUTO
                ? steps_for(settings, chosen->best.first_steps * (activations ? STEPS_FOR_ACTIVATIONS : 1),
                            activations ? 16 : 2, batches)
                : count_or(options->epochs, chosen->paper.epochs) * batches;
    settings->epochs = (settings->first_steps + batches - 1) / batches;
    settings->fisher_tokens = choose_fisher_tokens(settings, usual_fisher_tokens(settings, chosen), training_windows);
    settings->rounding_steps =
        best ? count_or(options->rounding_steps, steps_for(settings, chosen->best.rounding_steps, 16, batches)) : 0;
    settings->polish_steps =
        best ? count_or(options->polish_steps, steps_for(settings, chosen->best.polish_steps, 8, batches)) : 0;

    settings->lwc_rate = rate_for(options->lwc_lr, 10, 1e-2, 0.2, settings->first_steps);
    settings->let_rate = activations ? rate_for(options->let_lr, 1.5, 1e-3, 3e-2, settings->first_steps)
                                     : rate_for(options->let_lr, 0.6, 1e-3, 1e-2, settings->first_steps);
    choose_late_rates(options, settings);
}

oq_calibrate_options oq_settled_options(const oq_settings *settings) {
    const oq_scheme *scheme = &settings->scheme;
    oq_calibrate_options o = settings->options;
    o.method = settings->method;
    o.effort = settings->effort;
    o.format = settings->format->name;
    o.gguf_type = scheme->recipe ? scheme->recipe->name : NULL;
    o.wbits = scheme->grid.bits;
    o.group_size = (int64_t)scheme->grid.group_size;
    o.symmetric = scheme->grid.symmetric;
    o.abits = oq_abits(scheme->activations);
    o.quantize_qkv = scheme->activations.qkv;
    o.lwc = settings->lwc ? OQ_ON : OQ_OFF;
    o.let = settings->let ? OQ_ON : OQ_OFF;
    o.second_order = settings->second_order ? OQ_ON : OQ_OFF;
    o.nsamples = (int64_t)settings->windows;
    o.seqlen = (int64_t)settings->length;
    o.batch_size = (int64_t)settings->batch;
    o.epochs = (int64_t)settings->epochs;
    o.fisher_tokens = (int64_t)settings->fisher_tokens;
    o.rounding_steps = (int64_t)settings->rounding_steps;
    o.polish_steps = (int64_t)settings->polish_steps;
    return o;
}
