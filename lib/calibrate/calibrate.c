#include "lib/calibrate/calibrate.h"

#include "lib/calibrate/checking.h"
#include "lib/calibrate/direct.h"
#include "lib/calibrate/estimate.h"
#include "lib/calibrate/report.h"
#include "lib/calibrate/report/outcome.h"
#include "lib/calibrate/stages/sampling.h"
#include "lib/calibrate/widths.h"
#include "lib/entries.h"
#include "lib/formats/card.h"
#include "lib/io/inputs.h"
#include "lib/models/task.h"
#include "lib/notify.h"
#include "lib/ranks/watch.h"

/* Only the leader writes, but the other ranks may have read copies of their own. */
static oq_status agree_inputs_are_unchanged(const oq_job *job, oq_error *err) {
    oq_team *team = job->options->team;
    return team ? oq_ranks_agree(team, oq_inputs_check(err), err) : OQ_OK;
}

static oq_status tune_block(oq_job *job, oq_shared_targets *shared, json_t **entry, oq_error *err) {
    const oq_runner *runner = &job->state.runner;
    double started = oq_now();
    size_t earlier_notes = json_array_size(job->notes);
    OQ_TRY(oq_calibrate_block(&job->state, shared, false, &job->timing, err));
    oq_enter_stage(&job->timing, OQ_STAGE_SAVING);
    oq_note_experts(&job->progress, runner->index, &job->state.statistics.experts);
    if (job->checking.is_done)
        OQ_TRY(oq_finish_checking(job, err));
    OQ_TRY(agree_inputs_are_unchanged(job, err));
    *entry = oq_report_block(&job->state.tuner.result, &job->state.statistics, job->settings.learns, oq_now() - started,
                             job->notes, earlier_notes);
    OQ_TRY(*entry ? oq_block_writer_send(&job->writer, &runner->block, runner->block.record, *entry, err)
                  : OQ_NO_MEMORY(err));
    oq_note_block(&job->progress, runner->index, &job->state.tuner.result);
    return OQ_OK;
}

static oq_status replay_block(oq_job *job, oq_shared_targets *shared, oq_error *err) {
    const oq_block *block = &job->state.runner.block;
    OQ_TRY(oq_calibrate_block(&job->state, shared, true, &job->timing, err));
    oq_enter_stage(&job->timing, OQ_STAGE_SAVING);
    return oq_block_writer_send(&job->writer, block, block->record, NULL, err);
}

static oq_status finish_block(oq_job *job, size_t index, oq_error *err) {
    oq_shared_targets *shared = &job->shared->targets;
    json_t *entry = NULL;
    if (!shared->key || shared->key != oq_targets_key(&job->state.streams, &job->settings))
        shared = NULL;
    oq_enter_stage(&job->timing, OQ_STAGE_READING);
    if (index)
        OQ_TRY(oq_runner_select(&job->state.runner, index, err));
    if (job->resume.found && job->writer.entry) /* a saved block must follow from the one before */
        OQ_TRY(oq_block_writer_wait(&job->writer, err));
    oq_status status = oq_find_finished_block(&job->resume, &job->state.runner, &entry, err);
    if (entry)
        json_array_extend(job->notes, json_object_get(entry, "notes"));
    if (status == OQ_OK)
        status = entry ? replay_block(job, shared, err) : tune_block(job, shared, &entry, err);
    return json_array_append_new(job->blocks, entry) != 0 && status == OQ_OK ? OQ_NO_MEMORY(err) : status;
}

/* The original stream has been through the whole source, so scoring need not do that again. */
static oq_status keep_source_outputs(oq_job *job, oq_error *err) {
    const oq_streams *s = &job->state.streams;
    oq_stream kept;
    OQ_TRY(oq_stream_open(&kept, job->device, s->tier == OQ_ON_DISK ? OQ_ON_DISK : OQ_ON_HOST, job->state.directory,
                          s->n_held_out, s->runner->window_bytes, err));
    oq_streams_copy(s, &s->original, s->n_training, &kept, 0, s->n_held_out);
    job->source_outputs = (oq_reference_outputs){kept.store, s->n_held_out};
    return OQ_OK;
}

static oq_status score_written(oq_job *job, oq_error *err) {
    oq_path directory = {""};
    oq_checkpoint written = {0};
    oq_score_job scoring = oq_job_scoring(job, &written);
    scoring.kept = &job->source_outputs;
    if (job->output)
        OQ_TRY(oq_path_format(&directory, err, "%s", oq_output_staging(job->output)));
    OQ_TRY(oq_broadcast(scoring.team, 0, &directory, sizeof directory, err));
    oq_status status = oq_checkpoint_open(&written, directory.text, err);
    if (status != OQ_OK)
        status = OQ_ERR_IO; /* the user's input was sound, so this is no reason to exit as if it were not */
    else if (oq_model_has_lm_head(&written.model))
        status = oq_score(&scoring, &job->progress, &job->scores, err);
    else
        job->scores = json_null();
    oq_checkpoint_free(&written);
    return status;
}

/* The points of a sweep mostly want the same. */
static oq_status add_sampled_text(oq_job *job, oq_error *err) {
    oq_shared_work *shared = job->shared;
    uint32_t key = oq_samples_key(&job->samples, &job->settings);
    if (key && key == shared->sampled_key)
        return oq_copy_samples(&shared->sampled, &job->samples, err);
    oq_note(&job->progress, "the model writes %zu more tokens to calibrate on", oq_sampled_tokens(&job->settings));
    oq_enter_stage(&job->timing, OQ_STAGE_SAMPLING);
    oq_store *originals = job->state.fisher.keeps_originals ? &job->state.fisher.originals : NULL;
    OQ_TRY(oq_sample_windows(job->device, &job->source, &job->settings, &job->samples, originals, &job->progress, err));
    oq_enter_stage(&job->timing, OQ_STAGE_PREPARING);
    shared->sampled_key = 0;
    OQ_TRY(oq_copy_samples(&job->samples, &shared->sampled, err));
    shared->sampled_key = key;
    return OQ_OK;
}

static oq_status begin(oq_job *job, oq_error *err) {
    const oq_calibrate_options *options = job->options;
    const oq_settings *settings = &job->settings;
    oq_timing_begin(&job->timing, job->device, job->started);
    if (oq_team_leads(options->team))
        OQ_TRY(oq_output_begin(options->output, options->overwrite, &job->output, err));
    if (job->output && oq_count_saved_blocks(oq_output_progress(job->output), job->source.model.architecture.n_blocks))
        OQ_TRY(oq_finish_checking(job, err));
    job->resume = (oq_resume){.team = options->team, .progress = &job->progress, .is_provisional = job->is_unconfirmed};
    OQ_TRY(oq_resume_open(&job->resume, job->output ? oq_output_progress(job->output) : NULL, job->identity,
                          job->source.model.architecture.n_blocks, options->overwrite, err));
    oq_note(&job->progress, "calibrating on %s (%s) with %zu windows of %zu tokens, %zu of them held out",
            job->device->name, job->device->description, settings->windows, settings->length,
            job->samples.all_held_out);
    if (settings->ranks > 1)
        oq_note(&job->progress, "%zu ranks share the windows", settings->ranks);
    OQ_TRY(oq_settle_widths(job, err));
    if (job->state.streams.tier == OQ_ON_DISK)
        oq_note(&job->progress, "%.1f MB of activations do not fit in memory, so they wait on the output's disk",
                (double)oq_streams_bytes(&job->state.streams) / 1e6);
    if (job->output)
        OQ_TRY(oq_block_writer_open(&job->writer, &job->state.runner, &job->export, oq_output_staging(job->output),
                                    &job->resume, err));
    if (job->state.is_cramped)
        oq_note(&job->progress,
                "note: %s has room for only %zu windows at a time, so the weights may round differently from a larger "
                "card's",
                job->device->name, job->state.runner.shape.windows);
    if (oq_sampled_tokens(settings))
        OQ_TRY(add_sampled_text(job, err));
    return oq_state_open(&job->state, options->team, job->resume.directory.text, &job->progress, err);
}

static oq_status commit(oq_job *job, oq_error *err) {
    oq_enter_stage(&job->timing, OQ_STAGE_WRITING);
    job->report = oq_report_run(job);
    OQ_TRY(oq_export_report(&job->export, job->report, oq_output_staging(job->output), job->options->output, err));
    return oq_output_commit(job->output, err) == OQ_OK ? OQ_OK : OQ_ERR_IO;
}

static oq_status run(oq_job *job, oq_error *err) {
    OQ_TRY(begin(job, err));
    OQ_TRY(oq_survey_model(&job->state, &job->timing, err));
    job->blocks = json_array();
    for (size_t index = 0; index < job->source.model.architecture.n_blocks; index++)
        OQ_TRY(finish_block(job, index, err));
    OQ_TRY(oq_finish_checking(job, err));
    if (job->settings.polish_steps) /* it may read the saved blocks, on any rank */
        OQ_TRY(oq_ranks_agree(job->options->team, oq_block_writer_wait(&job->writer, err), err));
    oq_note_trouble(&job->progress, job->blocks);
    OQ_TRY(oq_calibrate_whole(&job->state, &job->resume, &job->verdict, &job->timing, err));
    oq_note_verdict(&job->progress, &job->verdict);
    if (oq_has_static_scales(&job->settings.scheme)) {
        oq_enter_stage(&job->timing, OQ_STAGE_PEAKS);
        OQ_TRY(oq_write_static_scales(&job->state, job->verdict.kept, &job->writer, err));
    }
    oq_enter_stage(&job->timing, OQ_STAGE_WRITING);
    if (job->output)
        OQ_TRY(oq_write_model(&job->state, job->verdict.kept, &job->writer, err));
    oq_block_writer_close(&job->writer);
    OQ_TRY(keep_source_outputs(job, err));
    oq_state_close(&job->state);
    oq_enter_stage(&job->timing, OQ_STAGE_SCORING);
    OQ_TRY(score_written(job, err));
    oq_store_close(&job->source_outputs.store); /* NFS would keep its directory from being removed */
    OQ_TRY(agree_inputs_are_unchanged(job, err));
    if (job->output)
        OQ_TRY(commit(job, err));
    return oq_broadcast_json(job->options->team, 0, &job->report, err);
}

oq_status oq_job_run(oq_job *job, oq_error *err) {
    double seconds;
    if (oq_is_direct(job))
        return oq_run_direct(job, err);
    if (!job->options->dry_run) {
        oq_status status = run(job, err);
        oq_block_writer_close(&job->writer); /* a block that is on its way is kept, whatever has happened */
        return status;
    }
    OQ_TRY(oq_estimate_seconds(job, &seconds, err));
    job->report = oq_report_plan(job, seconds);
    return job->report ? OQ_OK : OQ_NO_MEMORY(err);
}

static oq_status prepare_and_run(oq_job *job, oq_error *err) {
    job->may_check_late = true;
    job->source.model.takes_unknown = oq_has_method(job->options, "rtn");
    oq_status status = oq_job_prepare(job, err);
    oq_corpus_free(&job->shared->corpus);
    return oq_explain_by_checking(job, status == OQ_OK ? oq_job_run(job, err) : status, err);
}

/* Between GPUs that NCCL does not link, the sums of error feedback would take longer than the products that they save.
 * `own` then gets the options of a process on its own. */
static oq_status run_on_ranks(oq_job *job, oq_calibrate_options *own, oq_error *err) {
    oq_team *team = own->team;
    oq_error unlinked = {""};
    OQ_TRY(oq_job_start(job, err));
    OQ_TRY(oq_ranks_link(team, job->device, &unlinked, err));
    bool alone = *unlinked.message && oq_has_method(own, "best");
    if (*unlinked.message)
        oq_note(&job->progress, "note: %s; %s", unlinked.message,
                alone ? "rank 0 works alone, which is then faster" : "sums pass through the host, which is slower");
    if (!alone)
        return prepare_and_run(job, err);
    own->team = NULL;
    if (own->device.threads == OQ_AUTO)
        oq_take_all_processors();
    oq_watch watch = oq_watch_start(team);
    oq_status status = oq_team_leads(team) ? prepare_and_run(job, err) : OQ_OK;
    OQ_TRY(oq_ranks_agree(team, oq_watch_end(&watch, status, job->caller, err), err));
    return oq_broadcast_json(team, 0, &job->report, err);
}

oq_status oq_calibrate_entry(const oq_calibrate_options *options, const oq_progress *progress, char **json,
                             oq_error *err) {
    oq_shared_work shared = {0};
    oq_calibrate_options own = *options;
    oq_job job = {.options = &own, .caller = progress, .shared = &shared};
    oq_status status = run_on_ranks(&job, &own, err);
    status = oq_ranks_finish(options->team, oq_inputs_explain(status, err), err);
    if (status != OQ_OK && status != OQ_ERR_INPUT && status != OQ_ERR_NUMERIC && oq_has_progress(&job.resume))
        oq_set_message(err, "%s. The finished blocks are kept, and the same command resumes", err->message);
    *json = status == OQ_OK ? oq_json_format(job.report) : NULL;
    oq_job_free(&job);
    oq_shared_work_free(&shared);
    return status == OQ_OK && !*json ? OQ_NO_MEMORY(err) : status;
}
