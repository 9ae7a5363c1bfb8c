#include "lib/calibrate/direct.h"

#include <stdlib.h>

#include "kernels/sizes.h"
#include "lib/calibrate/checking.h"
#include "lib/calibrate/report.h"
#include "lib/formats/card.h"
#include "lib/notify.h"
#include "lib/options/schemes.h"

#define WEIGHTS_A_SECOND 1e8 /* read, rounded and written: a rough figure for --dry-run */

static const oq_gguf_recipe *float_recipe(const oq_job *job) {
    const oq_format *format;
    const oq_gguf_recipe *recipe = NULL;
    oq_error refused_later;
    bool is_gguf = oq_choose_format(job->options, &job->source.model, &format, &refused_later) == OQ_OK &&
                   format == &oq_format_gguf;
    return is_gguf && oq_choose_recipe(job->options, 0, &recipe, &refused_later) == OQ_OK && oq_is_float_recipe(recipe)
               ? recipe
               : NULL;
}

bool oq_is_direct(const oq_job *job) {
    return job->source.model.family->is_unknown || float_recipe(job);
}

/* `plain` gets the options with the one method that learns nothing. */
static oq_status check_conversion(const oq_job *job, oq_calibrate_options *plain, oq_error *err) {
    const oq_calibrate_options *o = job->options;
    plain->method = "rtn";
    const oq_option_row *idle = oq_find_idle_option(OQ_CALIBRATE, plain);
    const char *flag = o->method && !oq_has_method(o, "rtn") ? "--method"
                       : o->n_ignore                         ? "--ignore"
                       : o->n_layer_bits                     ? "--layer-bits"
                       : oq_ranks(o->team) > 1               ? "several ranks"
                       : idle                                ? idle->flag
                                                             : NULL;
    return flag ? OQ_FAIL(err, OQ_ERR_INPUT,
                          "%s would have no effect, since the type %s quantizes nothing; leave that out", flag,
                          float_recipe(job)->name)
                : OQ_OK;
}

static oq_status check_unknown(const oq_job *job, oq_error *err) {
    const oq_calibrate_options *o = job->options;
    const oq_named_scheme *scheme = oq_find_scheme(o->scheme);
    const oq_format *format;
    OQ_TRY(oq_format_parse(o->gguf_type ? "gguf" : o->format, o->output, &format, err));
    const char *flag = format && format != &oq_format_compressed_tensors ? "a format other than compressed-tensors"
                       : scheme && (oq_is_table(scheme->kind) || scheme->abits != 16) ? "this --scheme"
                       : o->kv_cache                                                  ? "--kv-cache"
                       : oq_has_abits(o)                                              ? "--abits"
                       : o->n_layer_bits                                              ? "--layer-bits"
                       : o->target_bits != OQ_AUTO                                    ? "--target-bits"
                       : oq_ranks(o->team) > 1                                        ? "several ranks"
                                                                                      : NULL;
    return flag ? OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "omniq does not know the %s architecture, so it cannot have %s",
                          job->source.model.family->model_type, flag)
                : OQ_OK;
}

static void note_limits(const oq_job *job) {
    const oq_export *export = &job->export;
    const oq_model *model = &job->source.model;
    if (!model->family->is_unknown) {
        oq_note(&job->progress, "note: the type %s quantizes nothing, so no text is read and there are no scores",
                export->scheme->recipe->name);
        oq_export_note_left_out(export, &job->progress);
        return;
    }
    double all = 0;
    for (size_t i = 0; i < model->tensors.count; i++)
        all += (double)oq_shape_count(model->tensors.tensors[i].shape);
    oq_note(
        &job->progress,
        "note: omniq does not know the %s architecture, so it rounds the layers that are plain linear ones by their "
        "names, %.0f%% of the weights, and reads no text. There are no scores: try the output in your engine",
        model->family->model_type, 100 * (double)export->linear_weights / all);
    if (json_object_get(model->config, "auto_map"))
        oq_note(&job->progress, "note: config.json names custom code (auto_map), which omniq does not copy; put the "
                                "model's .py files beside the output's weights");
}

oq_status oq_prepare_direct(oq_job *job, oq_error *err) {
    const oq_calibrate_options *options = job->options;
    oq_settings *settings = &job->settings;
    oq_calibrate_options plain = *options;
    OQ_TRY(job->source.model.family->is_unknown ? check_unknown(job, err) : check_conversion(job, &plain, err));
    OQ_TRY(oq_choose_settings(&plain, &job->source.model, job->device, settings, err));
    OQ_TRY(oq_export_plan(&job->export, &job->source, settings->format, &settings->scheme,
                          oq_layout_for(options->output, options->max_shard_size), err));
    for (oq_layer_walk w = {.model = &job->source.model}; oq_next_layer(&w);)
        job->peak.host = larger(job->peak.host, w.layer.rows * w.layer.columns * 3 * sizeof(float));
    OQ_TRY(oq_check_fit(job->device, job->peak, job->host_room, "raise --max-memory", err));
    if (options->output)
        OQ_TRY(
            oq_output_check_space(options->output, job->export.weight_file_bytes + job->export.side_file_bytes, err));
    job->may_check_late = false;
    OQ_TRY(oq_start_checking(job, err));
    note_limits(job);
    oq_format_warn(settings->format, &settings->scheme, &job->progress);
    return OQ_OK;
}

static oq_status write_layer(oq_job *job, const oq_layer *layer, oq_error *err) {
    oq_float_type type = oq_exact_weight_type(&job->source, layer);
    void *weights = calloc(layer->rows * layer->columns, oq_float_size(type));
    oq_status status = weights ? oq_read_weights(&job->source, layer, type, weights, err) : OQ_NO_MEMORY(err);
    if (status == OQ_OK)
        status = layer->grid.bits
                     ? oq_export_rounded(&job->export, layer, (oq_float_rows){0, layer->rows, weights, type, NULL}, err)
                     : oq_export_float_linear(&job->export, layer, weights, type, err);
    free(weights);
    return status;
}

static oq_status write_model(oq_job *job, const char *directory, oq_error *err) {
    double done = 0, count = 0;
    for (oq_layer_walk w = {.model = &job->source.model}; oq_next_layer(&w);)
        count++;
    OQ_TRY(oq_export_begin(&job->export, directory, err));
    for (oq_layer_walk w = {.model = &job->source.model}; oq_next_layer(&w);) {
        OQ_TRY(oq_advance(&job->progress, "rounding", done++ / count, err));
        OQ_TRY(oq_has_gain(w.node) ? oq_export_own_vector(&job->export, &w.layer, false, err)
                                   : write_layer(job, &w.layer, err));
        if (w.node->has_bias)
            OQ_TRY(oq_export_own_vector(&job->export, &w.layer, true, err));
    }
    return oq_export_finish(&job->export, NULL, err);
}

oq_status oq_run_direct(oq_job *job, oq_error *err) {
    const oq_calibrate_options *options = job->options;
    if (options->dry_run) {
        job->report = oq_report_plan(job, (double)job->export.linear_weights / WEIGHTS_A_SECOND);
        return job->report ? OQ_OK : OQ_NO_MEMORY(err);
    }
    oq_timing_begin(&job->timing, job->device, job->started);
    OQ_TRY(oq_output_begin(options->output, options->overwrite, &job->output, err));
    oq_enter_stage(&job->timing, OQ_STAGE_WRITING);
    OQ_TRY(write_model(job, oq_output_staging(job->output), err));
    job->blocks = json_array();
    for (size_t i = 0; i < OQ_COUNT(job->verdict.kl); i++)
        job->verdict.kl[i] = NAN;
    job->report = oq_report_run(job);
    OQ_TRY(oq_export_report(&job->export, job->report, oq_output_staging(job->output), options->output, err));
    return oq_output_commit(job->output, err) == OQ_OK ? OQ_OK : OQ_ERR_IO;
}
