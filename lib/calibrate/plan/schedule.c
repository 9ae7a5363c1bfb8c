#include "lib/calibrate/plan/schedule.h"

#include "kernels/sizes.h"
#include "lib/calibrate/plan/presets.h"
#include "lib/models/task.h"

/* Of a stage of the best method. More passes over a short text would only learn it by heart. */
#define MOST_EPOCHS 4
/* Only LET can make activations easier to round, so it then takes this many times the steps. */
#define STEPS_FOR_ACTIVATIONS 8
/* For each fresh token. Every weight's error is noise in the others' gradients, so with more, codes gain too slowly. */
#define WEIGHTS_FOR_CODES 100

/* More earn little, and each needs room for its input to every block. */
#define MOST_FISHER_TOKENS ((size_t)16384)
/* With more, the streams of a 7B model would leave the memory of a usual host for its disk. */
#define MOST_SAMPLED_TOKENS ((size_t)131072)
/* Tokens times linear weights: what a processor samples and calibrates on in seconds. */
#define CHEAP_SAMPLING ((uint64_t)1 << 37)

static size_t count_or(int64_t asked, size_t usual) {
    return asked == OQ_AUTO ? usual : (size_t)asked;
}

/* Adam moves a parameter by about its rate at each step, so a short schedule needs a high rate to go as far. */
static double rate_for(double asked, double distance, double lowest, double highest, size_t steps) {
    return asked != OQ_AUTO ? asked : fmin(fmax(distance / fmax((double)steps, 1), lowest), highest);
}

static double coarsest_top(const oq_settings *settings) {
    double top = oq_last_code(&settings->scheme.grid);
    int activations = settings->scheme.activations.bits; /* a whole token shares one grid, which costs about a bit */
    return activations ? fmin(top, exp2(fmax(activations - 1, 2)) - 1) : top;
}

/* About how far polishing can move the logarithm of a scale. */
static double polish_reach(const oq_settings *settings) {
    double less_noise = fmin(sqrt((double)settings->ranks), 2);
    return 0.045 * less_noise / pow(coarsest_top(settings), 1.4) * sqrt((double)larger(settings->polish_steps, 16)) / 2;
}

/* The later stages start close to their goal, where most gradients are noise. That moves a parameter by its rate times
 * the root of the number of steps, so these rates hold that product fixed. The coarser the grid, the more there is to
 * gain for the same noise. */
static void choose_late_rates(const oq_calibrate_options *options, oq_settings *settings) {
    double rounding = sqrt((double)larger(settings->rounding_steps, 16));
    double polish = sqrt((double)larger(settings->polish_steps, 16));
    settings->rounding_rate =
        options->rounding_lr != OQ_AUTO ? options->rounding_lr : (settings->second_order ? 0.24 : 0.12) / rounding;
    settings->scaling_rate = 0.04 / coarsest_top(settings) / rounding;

    /* A scale must be able to move by its last stored digit. */
    double last_place = settings->scheme.grid.scale_type == OQ_BF16 ? 0x1p-8 : 0x1p-11;
    settings->polish_rate = fmax(polish_reach(settings), last_place) / (polish * polish / 2);
    settings->polish_code_rate = settings->fresh_windows ? 0.25 / polish : 0;
}

/* Each rank brings a batch of its own to a step, so fewer steps see as many tokens. But Adam needs a few in any case.
 */
static size_t steps_for(const oq_settings *settings, size_t alone, size_t fewest, size_t batches) {
    size_t shared = (alone + settings->ranks - 1) / settings->ranks;
    return smaller(larger(shared, smaller(alone, fewest)), MOST_EPOCHS * batches);
}

/* It adds up to a third to the time of `quick`, and on a fine grid its gain there is unclear. */
static size_t usual_fisher_tokens(const oq_settings *settings, const oq_preset *chosen) {
    if (chosen == oq_find_preset("quick") && settings->scheme.grid.bits >= 4)
        return 0;
    return smaller(chosen->best.fisher_tokens * settings->scheme.model->architecture.width, MOST_FISHER_TOKENS);
}

static size_t windows_on_each_rank(const oq_settings *settings, size_t tokens) {
    size_t unit = settings->length * settings->ranks;
    return (tokens + unit - 1) / unit;
}

static size_t choose_fisher_tokens(const oq_settings *settings, size_t usual, size_t training_windows) {
    bool applies = settings->second_order && oq_model_has_lm_head(settings->scheme.model);
    size_t wanted = applies ? count_or(settings->options.fisher_tokens, usual) : 0;
    size_t windows = smaller(windows_on_each_rank(settings, wanted), training_windows / settings->ranks);
    return windows * settings->length * settings->ranks;
}

/* Few enough that the given ones decide the domain. A very small model gets more, up to the limit of `thorough`. */
static size_t usual_sampled_windows(const oq_settings *settings, const oq_preset *chosen, size_t given) {
    size_t by_width = smaller(chosen->sampled.tokens * settings->widest_inputs, MOST_SAMPLED_TOKENS);
    size_t cheap = smaller(CHEAP_SAMPLING / settings->linear_weights, MOST_SAMPLED_TOKENS / 2);
    return larger(smaller(windows_on_each_rank(settings, by_width), chosen->sampled.most * given),
                  smaller(windows_on_each_rank(settings, cheap), oq_find_preset("thorough")->sampled.most * given));
}

/* They only pay for their sampling if polishing sees enough of them to move codes. */
static size_t usual_fresh_batches(const oq_settings *settings, const oq_preset *chosen, size_t batches) {
    const oq_calibrate_options *options = &settings->options;
    /* Summing a gradient for each weight would take linked GPUs longer than the step. */
    if (!chosen->sampled.batches || options->sampled_tokens == 0 || coarsest_top(settings) > 15 ||
        (options->team && options->team->is_linked))
        return 0;
    /* Long windows make fewer batches of the same text, or a large model would get an offset for each weight. */
    size_t step_tokens = settings->batch * settings->length, usual_tokens = chosen->best.batch_tokens;
    size_t fresh = chosen->sampled.batches * usual_tokens / larger(step_tokens, usual_tokens) / settings->ranks;
    fresh = options->polish_steps == OQ_AUTO ? smaller(fresh, MOST_EPOCHS * (1 + chosen->sampled.most) * batches)
                                             : settings->polish_steps * 3 / 4;
    return fresh * step_tokens * settings->ranks * WEIGHTS_FOR_CODES >= settings->linear_weights ? fresh : 0;
}

static void choose_sampling(oq_settings *settings, const oq_preset *chosen, size_t training_windows, size_t batches) {
    const oq_calibrate_options *options = &settings->options;
    size_t fresh = 0;
    if (chosen->sampled.tokens && settings->samples_quickly) {
        settings->sampled_windows = usual_sampled_windows(settings, chosen, training_windows / settings->ranks);
        fresh = usual_fresh_batches(settings, chosen, batches);
    }
    if (options->sampled_tokens != OQ_AUTO)
        settings->sampled_windows = windows_on_each_rank(settings, (size_t)options->sampled_tokens);
    if (options->fresh_tokens != OQ_AUTO)
        fresh = (windows_on_each_rank(settings, (size_t)options->fresh_tokens) + settings->batch - 1) / settings->batch;
    settings->fresh_windows = fresh * settings->batch;
    if (fresh && options->polish_steps == OQ_AUTO) /* a quarter of the steps stay with the blocks' text */
        settings->polish_steps = fresh + (fresh + 2) / 3;
    settings->forgoes_sampling =
        chosen->sampled.tokens && !settings->samples_quickly && options->sampled_tokens == OQ_AUTO && !fresh;
}

void oq_choose_schedule(const oq_calibrate_options *options, size_t training_windows, oq_settings *settings) {
    const oq_preset *chosen = oq_find_preset(settings->effort);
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
    /* On a fine grid a short polish cannot move a scale by half a percent, which earns next to nothing. */
    if (options->polish_steps == OQ_AUTO && polish_reach(settings) < 0.005)
        settings->polish_steps = 0;
    settings->unsampled_polish_steps = settings->polish_steps;
    if (best && oq_model_has_lm_head(settings->scheme.model))
        choose_sampling(settings, chosen, training_windows, batches);

    settings->lwc_rate = rate_for(options->lwc_lr, 10, 1e-2, 0.2, settings->first_steps);
    settings->let_rate = activations ? rate_for(options->let_lr, 1.5, 1e-3, 3e-2, settings->first_steps)
                                     : rate_for(options->let_lr, 0.6, 1e-3, 1e-2, settings->first_steps);
    choose_late_rates(options, settings);
}
