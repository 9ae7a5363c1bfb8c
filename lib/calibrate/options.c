#include "lib/calibrate/options.h"

#include "lib/formats/context.h"
#include "lib/models/task.h"
#include "lib/options/schemes.h"

oq_status oq_check_model_named(const char *model, oq_error *err) {
    if (!model || !*model)
        return OQ_FAIL(err, OQ_ERR_INPUT,
                       "name the MODEL: a Hugging Face model directory, or a hub name such as owner/name");
    return OQ_OK;
}

/* Under a budget, such a --gguf-type is that of the layers that get 4 bits. */
static bool names_a_table(const oq_calibrate_options *options) {
    const oq_gguf_recipe *recipe;
    oq_error refused_later;
    oq_calibrate_options alone = oq_calibrate_defaults();
    alone.gguf_type = options->gguf_type;
    return oq_choose_recipe(&alone, 0, &recipe, &refused_later) == OQ_OK && oq_is_table(oq_recipe_grid(recipe).kind);
}

oq_status oq_check_options(const oq_calibrate_options *options, oq_error *err) {
    OQ_TRY(oq_check_model_named(options->model, err));
    if (options->output ? !*options->output : !options->dry_run)
        return OQ_FAIL(err, OQ_ERR_INPUT, "name the output directory with -o OUT");
    OQ_TRY(oq_check_scheme(options, err));
    OQ_TRY(oq_check_flags(OQ_CALIBRATE, options, err));
    const oq_format *format;
    OQ_TRY(oq_format_parse(options->format, options->output, &format, err));
    if (options->gguf_type && format && format != &oq_format_gguf)
        return OQ_FAIL(err, OQ_ERR_INPUT, "--gguf-type would have no effect with --format %s; leave one of them out",
                       format->name);
    if (oq_has_method(options, "omniquant") && options->lwc == OQ_OFF && options->let == OQ_OFF)
        return OQ_FAIL(
            err, OQ_ERR_INPUT,
            "--no-lwc with --no-let leaves --method omniquant nothing to learn; for plain rounding use --method rtn");
    if (options->target_bits != OQ_AUTO &&
        (options->wbits != OQ_AUTO || (options->gguf_type && !names_a_table(options))))
        return OQ_FAIL(err, OQ_ERR_INPUT,
                       "--target-bits chooses the widths, and %s fixes them; leave one of them out%s",
                       options->gguf_type ? "--gguf-type" : "--wbits",
                       options->gguf_type ? ", and ask for GGUF with --format gguf" : "");
    const oq_gguf_recipe *recipe;
    return options->gguf_type || format == &oq_format_gguf ? oq_choose_recipe(options, 0, &recipe, err) : OQ_OK;
}

oq_status oq_check_schedule(const oq_calibrate_options *options, const oq_settings *settings, size_t training_windows,
                            oq_error *err) {
    oq_calibrate_options with_preset = *options;
    with_preset.rounding_steps = (int64_t)settings->rounding_steps;
    const oq_option_row *needs_rounding = oq_find_idle_option(OQ_CALIBRATE, &with_preset);
    if (needs_rounding)
        return OQ_FAIL(
            err, OQ_ERR_INPUT,
            "%s would have no effect, since --effort %s takes no rounding steps; add --rounding-steps, or leave it out",
            needs_rounding->flag, settings->effort);
    if (options->fisher_tokens > 0)
        OQ_TRY(oq_model_require_lm_head(settings->scheme.model,
                                        "so --fisher-tokens has nothing to measure; leave it out", err));
    if (options->sampled_tokens > 0)
        OQ_TRY(
            oq_model_require_lm_head(settings->scheme.model, "so it cannot write --sampled-tokens; leave it out", err));
    if (options->fresh_tokens > 0)
        OQ_TRY(
            oq_model_require_lm_head(settings->scheme.model, "so it cannot write --fresh-tokens; leave it out", err));
    size_t fresh_steps = settings->fresh_windows / settings->batch;
    if (fresh_steps > settings->polish_steps)
        return OQ_FAIL(err, OQ_ERR_INPUT,
                       "--fresh-tokens fills %zu steps of polishing, which is more than --polish-steps; raise that, or "
                       "leave it out",
                       fresh_steps);
    oq_context context = oq_declared_context(settings->format->kind, settings->scheme.model);
    if (context.cause && settings->length > context.tokens)
        return OQ_FAIL(err, OQ_ERR_INPUT,
                       "windows of %zu tokens are longer than this output's context, since its engine %s; use --seqlen "
                       "%zu or less, with rows no longer than that in a .npy file",
                       settings->length, context.cause, context.tokens);
    training_windows = oq_share_of(training_windows, 0, settings->ranks).count;
    if (options->batch_size > (int64_t)training_windows)
        return OQ_FAIL(err, OQ_ERR_INPUT,
                       "--batch-size is more than the %zu windows that there are to train on%s; use --batch-size %zu, "
                       "or more windows",
                       training_windows, settings->ranks > 1 ? " for each rank" : "", training_windows);
    return OQ_OK;
}
