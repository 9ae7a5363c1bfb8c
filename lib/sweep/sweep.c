/* oq_sweep: calibrates and scores the points that are missing, and writes the results. */
#include <stdio.h>
#include <stdlib.h>

#include "lib/entries.h"
#include "lib/formats/card.h"
#include "lib/notify.h"
#include "lib/sweep/plan.h"
#include "lib/sweep/results.h"
#include "lib/sweep/survey.h"

static bool advance(void *context, const char *stage, double fraction) {
    oq_sweep_job *sweep = context;
    oq_error text;
    oq_set_message(&text, "%s%s", sweep->doing, stage);
    return !oq_watch_sees_failure(&sweep->watch) && oq_goes_on(sweep->caller, text.message, fraction);
}

/* A line for each block of each point would bury the rest. */
static void note(void *context, const char *line) {
    const oq_sweep_job *sweep = context;
    if (json_object_get(sweep->remarks, line) ||
        (*sweep->doing && !oq_is_remark(line) && !strstr(line, "interrupted run")))
        return;
    if (oq_is_remark(line) || !*sweep->doing)
        json_object_set_new_nocheck(sweep->remarks, line, json_true());
    oq_note(sweep->caller, "%s%s", sweep->doing, line);
}

static void keep_note(void *context, const char *line) {
    oq_keep_note(((oq_sweep_job *)context)->notes, line);
    note(context, line);
}

static bool is_own(const oq_sweep_job *sweep, const oq_point *point) {
    return !point->is_finished && point->rank == oq_rank(sweep->options->common->team);
}

/* Only what another point will read is kept, and only on a disk with room to spare. */
static void share_targets(oq_sweep_job *sweep, const oq_point *point, const oq_statistics *stats) {
    size_t users = 0;
    uint64_t outputs = 0;
    oq_error no_room;
    for (const oq_point *other = sweep->points.items; other < sweep->points.items + sweep->points.count; other++) {
        users += is_own(sweep, other) && other->work > 0 && other->targets_key == point->targets_key;
        outputs += other->is_finished ? 0 : other->output_bytes;
    }
    uint64_t bytes =
        outputs + oq_ranks(sweep->options->common->team) *
                      (point->scratch_bytes + oq_reference_bytes_to_come(sweep) + 2 * oq_shared_targets_bytes(stats));
    if (point->targets_key && point->targets_key != sweep->shared.targets.key && users > 1 &&
        oq_output_check_space(sweep->directory.path, bytes, &no_room) == OQ_OK)
        oq_shared_targets_open(&sweep->shared.targets, stats, point->targets_key, sweep->directory.records.text,
                               &no_room);
}

static oq_status calibrate(oq_sweep_job *sweep, const oq_point *point, const char *path, oq_error *err) {
    oq_calibrate_options options = oq_point_options(sweep, point, path);
    oq_job job = {.options = &options, .caller = &sweep->progress, .shared = &sweep->shared};
    oq_status status = oq_job_prepare(&job, err);
    if (status == OQ_OK) {
        share_targets(sweep, point, &job.state.statistics);
        status = oq_job_run(&job, err);
    }
    oq_job_free(&job);
    return status;
}

static oq_status score(oq_sweep_job *sweep, const char *path, json_t *record, oq_error *err) {
    json_t *scores = NULL;
    oq_checkpoint written = {0};
    oq_score_job job = {.device = sweep->shared.device,
                        .model = &written,
                        .reference = &sweep->reference,
                        .windows = sweep->scored,
                        .host_room = sweep->host_room,
                        .kept = &sweep->reference_outputs};
    oq_error no_room;
    uint64_t bytes = oq_reference_bytes_to_come(sweep);
    if (!job.kept->store.device && oq_store_open(&job.kept->store, job.device, OQ_ON_DISK,
                                                 sweep->directory.records.text, bytes, &no_room) != OQ_OK)
        job.kept = NULL;
    oq_status status = oq_checkpoint_open(&written, path, err);
    if (status == OQ_OK)
        status = oq_score(&job, &sweep->noting, &scores, err);
    if (status == OQ_OK)
        status = oq_record_scores(record, sweep->scoring, scores, err);
    json_decref(scores);
    oq_checkpoint_free(&written);
    return status;
}

/* A baseline is made again for each new text, and is the same each time, so its other scores still hold. */
static oq_status record_point(oq_sweep_job *sweep, oq_point *point, const char *path, oq_error *err) {
    json_t *record = NULL;
    oq_status status =
        oq_new_record(path, point->identity, json_object_get(point->entry, "command"), true, &record, err);
    if (point->is_baseline)
        json_object_update(json_object_get(record, "scores"), json_object_get(point->record, "scores"));
    json_decref(point->record);
    point->record = record;
    return status == OQ_OK ? oq_remember_point(sweep, point, err) : status;
}

static oq_status compute(oq_sweep_job *sweep, oq_point *point, oq_error *err) {
    oq_path path;
    OQ_TRY(oq_point_path(&sweep->directory, point, &path, err));
    if (point->course != OQ_KEEP) {
        OQ_TRY(calibrate(sweep, point, path.text, err));
        OQ_TRY(record_point(sweep, point, path.text, err));
    }
    if (sweep->scored.count) {
        OQ_TRY(score(sweep, path.text, point->record, err));
        OQ_TRY(oq_remember_point(sweep, point, err));
    }
    if (point->is_baseline)
        oq_remove_tree(path.text);
    return oq_enter_own_result(sweep, point, false, err);
}

/* Fails only if the whole sweep must end. */
static oq_status run_point(oq_sweep_job *sweep, oq_point *point, oq_error *err) {
    oq_error problem;
    oq_status status = compute(sweep, point, &problem);
    if (status == OQ_OK)
        oq_note(sweep->caller, "%sKL %.4g at %.1f MB", sweep->doing, oq_number_in(point->entry, "kl"),
                oq_number_in(point->entry, "bytes") / 1e6);
    if (status == OQ_OK)
        return OQ_OK;
    if (status == OQ_ERR_CANCELLED)
        return OQ_FAIL(err, status, "stopped at %s", point->name);
    oq_note(sweep->caller, "%sfailed: %s", sweep->doing, problem.message);
    return oq_enter_failure(point, problem.message, err);
}

static oq_status write_results(oq_sweep_job *sweep, oq_error *err) {
    if (!oq_team_leads(sweep->options->common->team))
        return OQ_OK;
    json_t *results = oq_collect_results(sweep);
    oq_status status = oq_publish_results(sweep, results, err);
    json_decref(results);
    return status;
}

/* Points that can use the targets at hand come first. */
static oq_point *next_point(const oq_sweep_job *sweep) {
    oq_point *first = NULL;
    for (oq_point *point = sweep->points.items; point < sweep->points.items + sweep->points.count; point++) {
        if (is_own(sweep, point) && (!point->targets_key || point->targets_key == sweep->shared.targets.key))
            return first && !sweep->shared.targets.key ? first : point;
        first = !first && is_own(sweep, point) ? point : first;
    }
    return first;
}

/* The old results may describe checkpoints that are about to be replaced. */
static oq_status take_directory(oq_sweep_job *sweep, oq_error *err) {
    OQ_TRY(oq_sweep_directory_take(&sweep->directory, err));
    for (size_t i = 0; i < sweep->points.count; i++)
        OQ_TRY(oq_settle_point(sweep, &sweep->points.items[i], err));
    for (size_t i = 0; i < sweep->earlier.count; i++)
        OQ_TRY(oq_settle_point(sweep, &sweep->earlier.items[i], err));
    return write_results(sweep, err);
}

/* With --overwrite it would start over. */
static const char *same_command(const oq_sweep_job *sweep) {
    return sweep->options->common->overwrite ? "the same command without --overwrite" : "the same command";
}

static oq_status begin(oq_sweep_job *sweep, oq_error *err) {
    oq_team *team = sweep->options->common->team;
    size_t missing = 0;
    for (size_t i = 0; i < sweep->points.count; i++)
        missing += !sweep->points.items[i].is_finished;
    if (oq_team_leads(team))
        OQ_TRY(take_directory(sweep, err));
    OQ_TRY(oq_ranks_agree(team, OQ_OK, err));
    if (!oq_is_directory(sweep->directory.records.text))
        return OQ_FAIL(err, OQ_ERR_INPUT, "cannot see %s; put it on a disk that all nodes share",
                       sweep->directory.path);
    OQ_TRY(oq_ranks_agree(team, OQ_OK, err));
    oq_note(sweep->caller, "%zu of %zu points to compute on %s (%s)%s", missing, sweep->points.count,
            sweep->shared.device->name, sweep->shared.device->description,
            team ? "; the progress shown is rank 0's" : "");
    return OQ_OK;
}

static oq_status run_own_points(oq_sweep_job *sweep, oq_error *err) {
    size_t own = 0, done = 0;
    for (size_t i = 0; i < sweep->points.count; i++)
        own += is_own(sweep, &sweep->points.items[i]);
    for (oq_point *point = next_point(sweep); point; point = next_point(sweep)) {
        snprintf(sweep->doing, sizeof sweep->doing, "[%zu/%zu] %s: ", ++done, own, point->name);
        OQ_TRY(run_point(sweep, point, err));
        OQ_TRY(write_results(sweep, err));
    }
    return OQ_OK;
}

static oq_status exchange_entries(oq_sweep_job *sweep, oq_error *err) {
    oq_team *team = sweep->options->common->team;
    for (oq_point *point = sweep->points.items; point < sweep->points.items + sweep->points.count; point++) {
        OQ_TRY(oq_broadcast_json(team, point->rank, &point->entry, err));
        OQ_TRY(oq_broadcast(team, point->rank, &point->is_finished, sizeof point->is_finished, err));
    }
    return OQ_OK;
}

static oq_status run_points(oq_sweep_job *sweep, oq_error *err) {
    oq_team *team = sweep->options->common->team;
    OQ_TRY(begin(sweep, err));
    sweep->watch = oq_watch_start(team);
    oq_status status = oq_watch_end(&sweep->watch, run_own_points(sweep, err), sweep->caller, err);
    OQ_TRY(exchange_entries(sweep, err));
    if (status == OQ_ERR_CANCELLED)
        oq_set_message(err, "%s. The finished points and blocks are kept, and %s resumes", err->message,
                       same_command(sweep));
    status = oq_ranks_agree(team, status, err);
    oq_error also;
    if (status != OQ_OK) /* with what the other ranks have finished */
        write_results(sweep, &also);
    return status;
}

static oq_status run(oq_sweep_job *sweep, json_t **results, oq_error *err) {
    OQ_TRY(oq_plan_sweep(sweep, err));
    const oq_calibrate_options *common = sweep->options->common;
    if (!common->dry_run)
        OQ_TRY(run_points(sweep, err));
    if (oq_team_leads(common->team)) {
        *results = oq_collect_results(sweep);
        OQ_TRY(*results ? OQ_OK : OQ_NO_MEMORY(err));
        if (!common->dry_run)
            OQ_TRY(oq_publish_results(sweep, *results, err));
    }
    return oq_broadcast_json(common->team, 0, results, err);
}

static oq_status sum_up_failures(const oq_sweep_job *sweep, const json_t *results, oq_error *err) {
    const json_t *entries = json_object_get(results, "points"), *first = NULL;
    size_t failures = 0;
    for (size_t i = json_array_size(entries); i--;)
        if (json_is_string(json_object_get(json_array_get(entries, i), "error"))) {
            first = json_array_get(entries, i);
            failures++;
        }
    return first
               ? OQ_FAIL(err, OQ_ERR_PARTIAL, "%zu of %zu points failed, and %s tries them again. The first was %s: %s",
                         failures, json_array_size(entries), same_command(sweep),
                         json_string_value(json_object_get(first, "name")),
                         json_string_value(json_object_get(first, "error")))
               : OQ_OK;
}

oq_status oq_sweep_entry(const oq_sweep_options *options, const oq_progress *progress, char **json, oq_error *err) {
    oq_sweep_job sweep = {
        .options = options, .caller = progress, .remarks = json_object(), .notes = json_array(), .started = oq_now()};
    json_t *results = NULL;
    sweep.progress = (oq_progress){advance, note, &sweep};
    sweep.noting = (oq_progress){advance, keep_note, &sweep};
    oq_status status = oq_ranks_finish(options->common ? options->common->team : NULL, run(&sweep, &results, err), err);
    *json = status == OQ_OK ? oq_json_format(results) : NULL;
    if (status == OQ_OK)
        status = *json ? sum_up_failures(&sweep, results, err) : OQ_NO_MEMORY(err);
    json_t *values[] = {results, sweep.remarks, sweep.notes, sweep.calib, sweep.text, sweep.text_names.files};
    for (size_t i = 0; i < OQ_COUNT(values); i++)
        json_decref(values[i]);
    free(sweep.scored.ids);
    oq_store_close(&sweep.reference_outputs.store);
    oq_checkpoint_free(&sweep.reference);
    oq_shared_work_free(&sweep.shared);
    oq_points_free(&sweep.points);
    oq_points_free(&sweep.earlier);
    oq_sweep_directory_leave(&sweep.directory);
    return status;
}
