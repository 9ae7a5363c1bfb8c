#include "lib/calibrate/options.h"

#include "lib/formats/context.h"

static oq_status check_rate(const char *flag, double rate, oq_error *err) {
    if (rate != OQ_AUTO && !(rate > 0 && rate <= 1e6))
        return OQ_FAIL(err, OQ_ERR_INPUT, "%s must be above 0 and at most 1e6, not %g", flag, rate);
    return OQ_OK;
}

/* An option that only some methods and schemes apply. */
typedef struct {
    const char *flag;
    bool given;
    const char *ruled_out_by;
    size_t offset, size;
} use;

#define FIELD(name) offsetof(oq_calibrate_options, name), sizeof options->name

#define USES 11

static void list_uses(const oq_calibrate_options *options, use *list) {
    const char *rtn = oq_has_method(options, "rtn") ? "--method rtn" : NULL;
    const char *not_best = oq_has_method(options, "omniquant") ? "--method omniquant" : rtn;
    const char *no_lwc = options->lwc == OQ_OFF ? "--no-lwc" : NULL,
               *no_let = options->let == OQ_OFF ? "--no-let" : NULL;
    const char *neither = rtn ? rtn : no_lwc && no_let ? "--no-lwc and --no-let" : NULL;
    const char *untrained = neither ? neither : options->epochs == 0 ? "--epochs 0" : NULL;
    const char *unrounded = not_best ? not_best : options->rounding_steps == 0 ? "--rounding-steps 0" : NULL;
    const use uses[USES] = {
        {"--quantize-qkv", options->quantize_qkv, options->abits == 16 ? "--abits 16" : NULL, FIELD(quantize_qkv)},
        {"--lwc", options->lwc == OQ_ON, rtn, FIELD(lwc)},
        {"--let", options->let == OQ_ON, rtn, FIELD(let)},
        {"--epochs", options->epochs > 0, neither, FIELD(epochs)},
        {"--aug-loss", options->aug_loss, unrounded ? untrained : NULL, FIELD(aug_loss)},
        {"--lwc-lr", options->lwc_lr != OQ_AUTO, untrained ? untrained : no_lwc, FIELD(lwc_lr)},
        {"--let-lr", options->let_lr != OQ_AUTO, untrained ? untrained : no_let, FIELD(let_lr)},
        {"--alpha", options->alpha != OQ_AUTO, rtn ? rtn : no_let, FIELD(alpha)},
        {"--rounding-steps", options->rounding_steps > 0, not_best, FIELD(rounding_steps)},
        {"--rounding-lr", options->rounding_lr != OQ_AUTO, unrounded, FIELD(rounding_lr)},
        {"--polish-steps", options->polish_steps > 0, not_best, FIELD(polish_steps)},
    };
    memcpy(list, uses, sizeof uses);
}

void oq_drop_unused_options(oq_calibrate_options *options, oq_option_set *applied) {
    const oq_calibrate_options defaults = oq_calibrate_defaults();
    use uses[USES];
    list_uses(options, uses);
    for (size_t i = 0; i < USES; i++)
        if (uses[i].given && uses[i].ruled_out_by)
            memcpy((char *)options + uses[i].offset, (const char *)&defaults + uses[i].offset, uses[i].size);
        else if (uses[i].given)
            *applied |= 1U << i;
}

oq_status oq_check_options_apply(const oq_calibrate_options *options, oq_option_set elsewhere, oq_error *err) {
    use uses[USES];
    list_uses(options, uses);
    for (size_t i = 0; i < USES; i++)
        if (uses[i].given && uses[i].ruled_out_by && !(elsewhere >> i & 1))
            return OQ_FAIL(err, OQ_ERR_INPUT, "%s would have no effect with %s; %s", uses[i].flag, uses[i].ruled_out_by,
                           uses[i].offset == offsetof(oq_calibrate_options, quantize_qkv)
                               ? "leave it out, or use --abits 8"
                               : "leave one of them out");
    return OQ_OK;
}

/* An option is applied or refused, never ignored. */
static oq_status check_all_apply(const oq_calibrate_options *options, oq_error *err) {
    OQ_TRY(oq_check_options_apply(options, 0, err));
    if (options->text_field && !options->n_calib)
        return OQ_FAIL(err, OQ_ERR_INPUT,
                       "--text-field would have no effect on the built-in text; add --calib FILE, or leave it out");
    if (oq_has_method(options, "omniquant") && options->lwc == OQ_OFF && options->let == OQ_OFF)
        return OQ_FAIL(
            err, OQ_ERR_INPUT,
            "--no-lwc with --no-let leaves --method omniquant nothing to learn; for plain rounding use --method rtn");
    if (options->target_bits != OQ_AUTO && (options->wbits != OQ_AUTO || options->gguf_type))
        return OQ_FAIL(err, OQ_ERR_INPUT,
                       "--target-bits chooses the widths, and %s fixes them; leave one of them out%s",
                       options->gguf_type ? "--gguf-type" : "--wbits",
                       options->gguf_type ? ", and ask for GGUF with --format gguf" : "");
    return OQ_OK;
}

oq_status oq_check_model_named(const char *model, oq_error *err) {
    if (!model || !*model)
        return OQ_FAIL(err, OQ_ERR_INPUT,
                       "name the MODEL: a Hugging Face model directory, or a hub name such as owner/name");
    return OQ_OK;
}

oq_status oq_check_options(const oq_calibrate_options *options, oq_error *err) {
    OQ_TRY(oq_check_model_named(options->model, err));
    if (options->output ? !*options->output : !options->dry_run)
        return OQ_FAIL(err, OQ_ERR_INPUT, "name the output directory with -o OUT");
    if (options->wbits != OQ_AUTO && (options->wbits < 2 || options->wbits > 8))
        return OQ_FAIL(err, OQ_ERR_INPUT, "--wbits must be from 2 to 8, not %lld", (long long)options->wbits);
    if (options->target_bits != OQ_AUTO && !(options->target_bits >= 2 && options->target_bits <= 9))
        return OQ_FAIL(err, OQ_ERR_INPUT, "--target-bits must be from 2 to 9, not %g", options->target_bits);
    if ((options->abits < 2 || options->abits > 8) && options->abits != 16)
        return OQ_FAIL(err, OQ_ERR_INPUT, "--abits must be from 2 to 8, or 16 for none, not %lld",
                       (long long)options->abits);
    if (!oq_has_method(options, "best") && !oq_has_method(options, "omniquant") && !oq_has_method(options, "rtn"))
        return OQ_FAIL(err, OQ_ERR_INPUT, "--method must be best, omniquant or rtn, not '%s'", options->method);
    if (!oq_is_effort(options->effort))
        return OQ_FAIL(err, OQ_ERR_INPUT, "--effort must be auto, quick, standard or thorough, not '%s'",
                       options->effort);
    const oq_format *format;
    OQ_TRY(oq_format_parse(options->format, options->output, &format, err));
    if (options->gguf_type && format && format != &oq_format_gguf)
        return OQ_FAIL(err, OQ_ERR_INPUT, "--gguf-type would have no effect with --format %s; leave one of them out",
                       format->name);
    OQ_TRY(oq_check_range("--max-shard-size", options->max_shard_size, 1, INT64_MAX, err));
    OQ_TRY(oq_check_range("--max-memory", options->max_memory, 1, INT64_MAX, err));
    if (options->alpha != OQ_AUTO && !(options->alpha >= 0 && options->alpha <= 1))
        return OQ_FAIL(err, OQ_ERR_INPUT, "--alpha must be from 0 to 1, not %g", options->alpha);
    OQ_TRY(oq_check_range("--group-size", options->group_size, 0, 1 << 28, err));
    OQ_TRY(oq_check_range("--nsamples", options->nsamples, 4, 1 << 20, err));
    OQ_TRY(oq_check_range("--seqlen", options->seqlen, 2, 1 << 20, err));
    OQ_TRY(oq_check_range("--epochs", options->epochs, 0, 1 << 20, err));
    OQ_TRY(oq_check_range("--rounding-steps", options->rounding_steps, 0, 1 << 20, err));
    OQ_TRY(oq_check_range("--polish-steps", options->polish_steps, 0, 1 << 20, err));
    OQ_TRY(oq_check_range("--batch-size", options->batch_size, 1, 1 << 20, err));
    if (options->seed < 0)
        return OQ_FAIL(err, OQ_ERR_INPUT, "--seed must not be negative");
    OQ_TRY(check_rate("--lwc-lr", options->lwc_lr, err));
    OQ_TRY(check_rate("--let-lr", options->let_lr, err));
    OQ_TRY(check_rate("--rounding-lr", options->rounding_lr, err));
    OQ_TRY(check_all_apply(options, err));
    const oq_gguf_recipe *recipe;
    return options->gguf_type || format == &oq_format_gguf ? oq_choose_recipe(options, 0, &recipe, err) : OQ_OK;
}

oq_status oq_check_schedule(const oq_calibrate_options *options, const oq_settings *settings, size_t training_windows,
                            oq_error *err) {
    const char *needs_rounding = options->rounding_lr != OQ_AUTO               ? "--rounding-lr"
                                 : options->aug_loss && !settings->first_steps ? "--aug-loss"
                                                                               : NULL;
    if (needs_rounding && !settings->rounding_steps)
        return OQ_FAIL(
            err, OQ_ERR_INPUT,
            "%s would have no effect, since --effort %s takes no rounding steps; add --rounding-steps, or leave it out",
            needs_rounding, settings->effort);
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
