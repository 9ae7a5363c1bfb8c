#include "lib/calibrate/prepare.h"

#include "kernels/sizes.h"
#include "lib/calibrate/checking.h"
#include "lib/calibrate/direct.h"
#include "lib/calibrate/options.h"
#include "lib/calibrate/plan/budget.h"
#include "lib/calibrate/plan/schedule.h"
#include "lib/calibrate/plan/text.h"
#include "lib/calibrate/stages/sampling.h"
#include "lib/calibrate/stages/sensitivity.h"
#include "lib/formats/card.h"
#include "lib/hub/locate.h"
#include "lib/hub/side_files.h"
#include "lib/models/task.h"
#include "lib/notify.h"

/* Room for the config and the report. */
#define SMALL_FILES_BYTES ((uint64_t)1 << 20)

static bool pass_advance_on(void *context, const char *stage, double fraction) {
    return oq_goes_on(((oq_job *)context)->caller, stage, fraction);
}

static void collect_note(void *context, const char *line) {
    const oq_job *job = context;
    oq_keep_note(job->notes, line);
    oq_note(job->caller, "%s", line);
}

/* Shared work is done once, and what is said of it holds for the later jobs too. */
static void collect_shared_note(void *context, const char *line) {
    oq_keep_note(((oq_job *)context)->shared->notes, line);
    collect_note(context, line);
}

static oq_status check_config(const char *directory, void *context, oq_error *err) {
    oq_model model = {.takes_unknown = ((const oq_job *)context)->source.model.takes_unknown};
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
    if (!options->output || !oq_team_leads(options->team))
        return OQ_OK;
    return oq_output_check(options->output, model_directory, options->calib, options->n_calib, options->overwrite, err);
}

/* Rank 0 goes first, so that a model is downloaded once. */
static oq_status locate(oq_job *job, oq_path *directory, oq_error *err) {
    const oq_calibrate_options *options = job->options;
    oq_locate_options how = {.revision = options->revision,
                             .check_config = check_config,
                             .check_context = job,
                             .progress = &job->sharing,
                             .accept_gguf = true};
    if (oq_team_leads(options->team))
        OQ_TRY(oq_locate_model(options->model, &how, directory, err));
    OQ_TRY(oq_ranks_agree(options->team, OQ_OK, err));
    return oq_team_leads(options->team) ? OQ_OK : oq_locate_model(options->model, &how, directory, err);
}

static oq_status require_floats(const oq_model *model, oq_error *err) {
    oq_float_type type;
    for (const oq_tensor *tensor = model->tensors.tensors; tensor < model->tensors.tensors + model->tensors.count;
         tensor++)
        if (!oq_dtype_is_float(tensor->dtype, &type))
            return OQ_FAIL(err, OQ_ERR_INPUT,
                           "%s is already quantized (tensor %s is %s); give the original model, in F32, F16 or BF16",
                           tensor->file, tensor->name, tensor->dtype);
    return OQ_OK;
}

static oq_status open_source(oq_job *job, oq_error *err) {
    const char *model = job->options->model;
    oq_path *directory = &job->shared->model_directory;
    OQ_TRY(check_output(job, oq_is_directory(model) ? model : NULL, err)); /* before any download */
    if (!*directory->text)
        OQ_TRY(locate(job, directory, err));
    OQ_TRY(check_output(job, directory->text, err));
    OQ_TRY(oq_check_side_files(directory->text, &job->progress, err));
    job->source.model.is_source = true;
    OQ_TRY(oq_checkpoint_open(&job->source, directory->text, err));
    if (job->source.model.is_gguf)
        return require_floats(&job->source.model, err);
    const char *base = job->source.model.base_directory.text;
    if (strcmp(base, directory->text) == 0)
        return OQ_OK;
    OQ_TRY(oq_check_side_files(base, &job->progress, err));
    return check_output(job, base, err);
}

static oq_footprint higher_peak(const oq_device *device, oq_footprint one, oq_footprint other) {
    if (device->is_host)
        return one.host + one.device > other.host + other.device ? one : other;
    return (oq_footprint){larger(one.device, other.device), larger(one.host, other.host)};
}

/* The peak is that of sampling, of the block loop or of the scoring. The source stands in for the output, whose
 * blocks may be in float and so take twice the room. */
static oq_status plan_memory(oq_job *job, oq_error *err) {
    oq_score_job scoring = oq_job_scoring(job, &job->source);
    oq_footprint after;
    OQ_TRY(oq_state_plan(&job->state, job->device, &job->source, &job->settings, &job->samples, job->host_room, err));
    size_t slab = job->state.runner.slab_bytes;
    scoring.extra_bytes = job->device->is_host ? 0 : 2 * slab;
    OQ_TRY(oq_score_footprint(&scoring, &after, err));
    after.host += slab + scoring.windows.count * job->state.runner.window_bytes;
    job->peak = higher_peak(job->device, job->state.need, after);
    if (oq_sampled_tokens(&job->settings)) {
        oq_sampler sampler;
        OQ_TRY(oq_sampling_plan(&sampler, job->device, &job->source, &job->settings, err));
        job->peak = higher_peak(job->device, sampler.need, job->peak);
    }
    return oq_check_fit(job->device, job->peak, job->host_room,
                        job->options->max_memory == (int64_t)job->host_room
                            ? "raise --max-memory, or use a smaller --batch-size or --seqlen"
                            : "use a smaller --batch-size, --seqlen or --nsamples, or another --device",
                        err);
}

static oq_status plan(oq_job *job, oq_error *err) {
    oq_export_free(&job->export);
    OQ_TRY(oq_export_plan(&job->export, &job->source, job->settings.format, &job->settings.scheme,
                          oq_layout_for(job->options->output, job->options->max_shard_size), err));
    return plan_memory(job, err);
}

oq_status oq_job_plan(oq_job *job, oq_error *err) {
    OQ_TRY(plan(job, err));
    oq_format_warn(job->settings.format, &job->settings.scheme, &job->progress);
    return OQ_OK;
}

uint64_t oq_job_scratch_bytes(const oq_job *job) {
    const oq_state *state = &job->state;
    size_t blocks = job->source.model.architecture.n_blocks;
    uint64_t on_each_rank = (state->polish.tier == OQ_ON_DISK ? state->polish.bytes : 0) +
                            (state->streams.tier == OQ_ON_DISK ? oq_streams_bytes(&state->streams) : 0);
    if (job->settings.fisher_tokens) {
        const oq_fisher *fisher = &state->fisher;
        on_each_rank += fisher->tier == OQ_ON_DISK ? oq_fisher_bytes(fisher, &state->runner) : 0;
        on_each_rank += fisher->inputs_tier == OQ_ON_DISK ? oq_fisher_input_bytes(fisher, &state->runner) : 0;
    }
    if (job->options->target_bits != OQ_AUTO)
        on_each_rank += blocks * oq_probed_windows(&state->streams, job->settings.ranks) * state->runner.window_bytes;
    uint64_t snapshot = job->settings.polish_steps ? oq_polish_snapshot_bytes(&state->polish, &state->runner) : 0;
    return SMALL_FILES_BYTES + snapshot + state->runner.record_bytes * blocks + on_each_rank * job->settings.ranks;
}

/* GGUF's types without offsets are the narrower. */
static oq_status plan_symmetric_budget(oq_job *job, oq_error *err) {
    oq_calibrate_options symmetric = *job->options;
    symmetric.symmetric = true;
    oq_error reason;
    if (oq_choose_settings(&symmetric, &job->source.model, job->device, &job->settings, &reason) != OQ_OK)
        return OQ_ERR_INPUT;
    return oq_fit_budget(job->options, &job->source.model, &job->settings, (oq_sensitivities){0}, err);
}

/* The scales of small groups can take a tight budget whole. */
static oq_status plan_budget(oq_job *job, oq_error *err) {
    oq_settings *settings = &job->settings;
    oq_grid *grid = &settings->scheme.grid;
    oq_status status = oq_fit_budget(job->options, &job->source.model, settings, (oq_sensitivities){0}, err);
    size_t usual = grid->group_size;
    oq_error reason;
    if (status != OQ_ERR_INPUT || job->options->group_size != OQ_AUTO)
        return status;
    if (settings->scheme.recipe)
        return plan_symmetric_budget(job, err);
    grid->group_size = 0;
    if (oq_format_holds(settings->format, &settings->scheme, &reason) != OQ_OK)
        return status;
    OQ_TRY(oq_fit_budget(job->options, &job->source.model, settings, (oq_sensitivities){0}, err));
    oq_note(&job->progress, "note: groups of %zu do not fit within --target-bits, so each row is one group", usual);
    return OQ_OK;
}

static oq_status choose_work(oq_job *job, oq_error *err) {
    const oq_calibrate_options *options = job->options;
    oq_model *model = &job->source.model;
    oq_corpus *corpus = &job->shared->corpus;
    OQ_TRY(oq_choose_settings(options, model, job->device, &job->settings, err));
    if (options->target_bits != OQ_AUTO)
        OQ_TRY(plan_budget(job, err));
    if (!corpus->ids)
        OQ_TRY(oq_read_calibration_text(options, model, &job->settings, &job->sharing, corpus, err));
    OQ_TRY(oq_cut_samples(options, model, corpus, &job->progress, &job->settings, &job->samples, err));
    double cramped = !job->settings.samples_quickly; /* all ranks must take the same steps, whatever their cards */
    OQ_TRY(oq_sum_over_ranks(options->team, &cramped, 1, err));
    job->settings.samples_quickly = cramped == 0;
    oq_choose_schedule(options, job->samples.all_training, &job->settings);
    if (job->settings.forgoes_sampling)
        oq_note(&job->progress, "note: the GPU cannot hold the whole model, so no text is sampled; --sampled-tokens N "
                                "would lower the error, but slowly");
    OQ_TRY(oq_check_schedule(options, &job->settings, job->samples.all_training, err));
    return oq_reserve_sampled_windows(model, &job->settings, &job->samples, err);
}

/* A real run finds this out once it holds the output. */
static oq_status check_progress(const oq_job *job, oq_error *err) {
    const oq_calibrate_options *options = job->options;
    oq_path directory;
    if (!options->dry_run || !options->output || options->overwrite || !oq_team_leads(options->team))
        return OQ_OK;
    OQ_TRY(oq_output_find_progress(options->output, &directory, err));
    return oq_resume_check(directory.text, job->identity, job->source.model.architecture.n_blocks, err);
}

oq_status oq_job_start(oq_job *job, oq_error *err) {
    const oq_calibrate_options *options = job->options;
    job->started = oq_now();
    job->progress = (oq_progress){pass_advance_on, collect_note, job};
    job->sharing = (oq_progress){pass_advance_on, collect_shared_note, job};
    if (!job->shared->notes)
        job->shared->notes = json_array();
    job->notes = json_copy(job->shared->notes);
    OQ_TRY(oq_check_options(options, err));
    if (!job->shared->device)
        OQ_TRY(oq_open_device(&options->device, options->team, &job->sharing, &job->shared->device, err));
    job->device = job->shared->device;
    return OQ_OK;
}

oq_status oq_job_prepare(oq_job *job, oq_error *err) {
    const oq_calibrate_options *options = job->options;
    const oq_model *model = &job->source.model;
    if (!job->device)
        OQ_TRY(oq_job_start(job, err));
    job->host_room = oq_host_room(options->team, options->max_memory);
    OQ_TRY(open_source(job, err));
    if (oq_is_direct(job))
        return oq_prepare_direct(job, err);
    OQ_TRY(choose_work(job, err));
    OQ_TRY(plan(job, err));
    if (options->output && oq_team_leads(options->team))
        OQ_TRY(oq_output_check_space(
            options->output, job->export.weight_file_bytes + job->export.side_file_bytes + oq_job_scratch_bytes(job),
            err));
    OQ_TRY(oq_start_checking(job, err));
    OQ_TRY(check_progress(job, err));
    if (json_object_get(model->config, "auto_map"))
        oq_note(&job->progress,
                "note: config.json names custom code (auto_map), which omniq neither runs nor copies; the output is a "
                "plain %s model",
                model->family->model_type);
    if (!oq_model_has_lm_head(model))
        oq_note(&job->progress,
                "note: a %s does not predict tokens, so it gets no scores, and the KL under whole_model compares last "
                "hidden states through the embedding; measure the output on its own task",
                model->headless_class);
    oq_export_note_left_out(&job->export, &job->progress);
    if (options->dry_run || options->target_bits == OQ_AUTO) /* a budget's widths are not the final ones yet */
        oq_format_warn(job->settings.format, &job->settings.scheme, &job->progress);
    return OQ_OK;
}
