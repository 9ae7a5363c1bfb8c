/* oq_calibrate: checks everything, tunes block after block and then the whole, and scores the files that it writes. */
#include <stdlib.h>

#include "kernels/sizes.h"
#include "lib/calibrate/estimate.h"
#include "lib/calibrate/options.h"
#include "lib/calibrate/report.h"
#include "lib/eval/score.h"
#include "lib/formats/card.h"
#include "lib/hub/locate.h"
#include "lib/notify.h"

/* Room for the config and the report. */
#define SMALL_FILES_BYTES ((uint64_t)1 << 20)

static oq_status check_config(const char *directory, void *context, oq_error *err) {
    (void)context;
    oq_model model = {0};
    oq_status status = oq_model_read_config(&model, directory, err);
    if (oq_model_quantization(&model))
        status = OQ_FAIL(err, OQ_ERR_INPUT,
                         "%s is already quantized (its config.json has a quantization_config or the like); "
                         "give the original model, in F32, F16 or BF16",
                         directory);
    else if (oq_directory_has(directory, OQ_REPORT_NAME))
        status = OQ_FAIL(err, OQ_ERR_INPUT,
                         "%s is already quantized (it has an " OQ_REPORT_NAME "); give the original model", directory);
    oq_model_free(&model);
    return status;
}

static oq_status check_output(const oq_job *job, const char *model_directory, oq_error *err) {
    const oq_calibrate_options *options = job->options;
    if (!options->output)
        return OQ_OK;
    return oq_output_check(options->output, model_directory, options->calib, options->n_calib, options->overwrite, err);
}

static oq_status open_source(oq_job *job, oq_error *err) {
    const oq_calibrate_options *options = job->options;
    oq_locate_options locate = {.revision = options->revision, .check_config = check_config, .progress = job->progress};
    oq_path directory;
    OQ_TRY(check_output(job, oq_is_directory(options->model) ? options->model : NULL, err)); /* before any download */
    OQ_TRY(oq_locate_model(options->model, &locate, &directory, err));
    OQ_TRY(check_output(job, directory.text, err));
    return oq_checkpoint_open(&job->source, directory.text, err);
}

static oq_score_job scoring_of(const oq_job *job, const oq_checkpoint *written) {
    const oq_samples *samples = &job->samples;
    return (oq_score_job){
        job->device, written, &job->source,
        oq_windows_slice(samples->windows, samples->n_training, samples->windows.count - samples->n_training)};
}

/* The peak is that of the block loop or of the scoring that follows it. The source stands in for the output, whose
 * blocks are decoded to float and so take up to twice the room. */
static oq_status plan_memory(oq_job *job, oq_error *err) {
    oq_score_job scoring = scoring_of(job, &job->source);
    oq_footprint after;
    OQ_TRY(oq_workbench_plan(&job->bench, job->device, &job->source, &job->settings, &job->samples, err));
    OQ_TRY(oq_score_footprint(&scoring, &after, err));
    size_t slab = job->bench.runner.slab_bytes;
    after.host += slab;
    after.device += job->device->is_host ? 0 : 2 * slab;
    oq_footprint during = job->bench.need;
    during.host +=
        larger(slab / 2, job->bench.runner.record_bytes); /* a layer's mapped pages, or a record on its way out */
    if (job->device->is_host)
        job->peak = during.host + during.device > after.host + after.device ? during : after;
    else
        job->peak = (oq_footprint){during.device > after.device ? during.device : after.device,
                                   during.host > after.host ? during.host : after.host};
    return oq_check_fit(job->device, job->peak,
                        "use a smaller --batch-size, --seqlen or --nsamples, or another --device", err);
}

/* Cheap checks come first. Nothing is written. */
static oq_status prepare(oq_job *job, oq_error *err) {
    const oq_calibrate_options *options = job->options;
    oq_model *model = &job->source.model;
    OQ_TRY(oq_check_options(options, err));
    OQ_TRY(oq_open_device(&options->device, job->progress, &job->device, err));
    OQ_TRY(open_source(job, err));
    OQ_TRY(oq_choose_settings(options, model, job->device, &job->settings, err));
    OQ_TRY(oq_read_samples(options, model, job->progress, &job->settings, &job->samples, err));
    oq_choose_schedule(options, job->samples.n_training, &job->settings);
    OQ_TRY(oq_check_schedule(options, &job->settings, job->samples.n_training, err));
    OQ_TRY(oq_export_plan(&job->export, &job->source, job->settings.format, &job->settings.scheme,
                          oq_layout_for(options->output, options->max_shard_size), err));
    OQ_TRY(plan_memory(job, err));
    uint64_t disk_bytes = job->export.weight_file_bytes + job->export.side_file_bytes + job->bench.store.bytes;
    if (options->output)
        OQ_TRY(oq_output_check_space(options->output, disk_bytes + SMALL_FILES_BYTES, err));
    OQ_TRY(oq_checkpoint_check_values(&job->source, job->progress, &job->weights_crc32, err));
    if (json_object_get(model->config, "auto_map"))
        oq_note(job->progress,
                "note: config.json names custom code (auto_map), which omniq neither runs nor copies; the output is a "
                "plain %s model",
                model->family->model_type);
    oq_format_warn(job->settings.format, &job->settings.scheme, job->progress);
    return OQ_OK;
}

static oq_status calibrate_block(oq_job *job, size_t index, oq_error *err) {
    double started = oq_now();
    oq_block_result result;
    if (index)
        OQ_TRY(oq_runner_select(&job->bench.runner, index, err));
    OQ_TRY(oq_tune_block(&job->bench, &result, err));
    const oq_block *block = &job->bench.runner.block;
    OQ_TRY(oq_store_put(&job->bench.store, index, OQ_PART_RECORD, block->record, block->record_bytes, err));
    oq_note_block(job->progress, index, &result);
    return json_array_append_new(job->blocks, oq_report_block(index, &result, oq_now() - started)) == 0
               ? OQ_OK
               : OQ_NO_MEMORY(err);
}

static oq_status score_written(oq_job *job, const char *directory, oq_error *err) {
    oq_checkpoint written = {0};
    oq_score_job scoring = scoring_of(job, &written);
    oq_status status = oq_checkpoint_open(&written, directory, err);
    if (status == OQ_OK)
        status = oq_score(&scoring, job->progress, &job->scores, err);
    else
        status = OQ_ERR_IO; /* the user's input was sound, so this is no reason to exit as if it were not */
    oq_checkpoint_free(&written);
    return status;
}

static oq_status write_report(oq_job *job, const char *directory, oq_error *err) {
    job->report = oq_report_run(job);
    return oq_export_report(&job->export, job->report, directory, job->options->output, err);
}

static oq_status run(oq_job *job, oq_error *err) {
    const oq_settings *settings = &job->settings;
    OQ_TRY(oq_output_begin(job->options->output, job->options->overwrite, &job->output, err));
    const char *directory = oq_output_staging(job->output);
    oq_note(job->progress, "calibrating on %s (%s) with %zu windows of %zu tokens, %zu of them held out",
            job->device->name, job->device->description, settings->windows, settings->length,
            settings->windows - job->samples.n_training);
    OQ_TRY(oq_export_begin(&job->export, directory, err));
    OQ_TRY(oq_workbench_open(&job->bench, job->progress, err));
    OQ_TRY(oq_store_open(&job->bench.store, directory, err));
    job->blocks = json_array();
    for (size_t index = 0; index < job->source.model.architecture.n_blocks; index++)
        OQ_TRY(calibrate_block(job, index, err));
    OQ_TRY(oq_choose_model(&job->bench, &job->verdict, err));
    oq_note_verdict(job->progress, &job->verdict);
    OQ_TRY(oq_export_model(&job->bench, job->verdict.kept, &job->export, err));
    oq_workbench_close(&job->bench);
    OQ_TRY(score_written(job, directory, err));
    OQ_TRY(write_report(job, directory, err));
    return oq_output_commit(job->output, err) == OQ_OK ? OQ_OK : OQ_ERR_IO;
}

static oq_status dry_run(oq_job *job, oq_error *err) {
    double seconds;
    OQ_TRY(oq_estimate_seconds(job, &seconds, err));
    job->report = oq_report_plan(job, seconds);
    return job->report ? OQ_OK : OQ_NO_MEMORY(err);
}

oq_status oq_calibrate(const oq_calibrate_options *options, const oq_progress *progress, char **json, oq_error *err) {
    oq_job job = {.options = options, .progress = progress, .started = oq_now()};
    oq_status status = prepare(&job, err);
    if (status == OQ_OK)
        status = options->dry_run ? dry_run(&job, err) : run(&job, err);
    *json = status == OQ_OK ? oq_json_format(job.report) : NULL;
    json_decref(job.report);
    json_decref(job.scores);
    json_decref(job.blocks);
    oq_workbench_close(&job.bench);
    oq_export_free(&job.export);
    oq_output_close(job.output);
    oq_samples_free(&job.samples);
    oq_checkpoint_free(&job.source);
    oq_device_close(job.device);
    return status == OQ_OK && !*json ? OQ_NO_MEMORY(err) : status;
}
