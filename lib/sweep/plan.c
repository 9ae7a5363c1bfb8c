#include <stdio.h>
#include <zlib.h>

#include "lib/calibrate/identity.h"
#include "lib/calibrate/options.h"
#include "lib/calibrate/report.h"
#include "lib/formats/gguf/recipes.h"
#include "lib/notify.h"
#include "lib/sweep/sweep.h"

oq_calibrate_options oq_point_options(const oq_sweep_job *sweep, const oq_point *point, const char *output) {
    const oq_calibrate_options *common = sweep->options->common;
    oq_calibrate_options options = point->options;
    options.output = output;
    options.dry_run = !output;
    options.overwrite = true;
    if (common->team)
        options.max_memory = (int64_t)oq_host_room(common->team, common->max_memory);
    return options;
}

static void name_point(oq_point *point, const oq_settings *settings) {
    const oq_scheme *scheme = &settings->scheme;
    char width[32], activations[8] = "", group[24] = "-channel";
    if (point->options.target_bits != OQ_AUTO)
        snprintf(width, sizeof width, "t%.9g", point->options.target_bits);
    else
        snprintf(width, sizeof width, "w%d", scheme->grid.bits);
    if (scheme->activations.bits)
        snprintf(activations, sizeof activations, "a%c", '0' + scheme->activations.bits);
    if (scheme->grid.group_size)
        snprintf(group, sizeof group, "-g%zu", scheme->grid.group_size);
    if (point->options.gguf_type)
        snprintf(point->name, sizeof point->name, "%s-%s", scheme->recipe->name, settings->method);
    else
        snprintf(point->name, sizeof point->name, "%.20s%s%.12s-%s", width, activations, group, settings->method);
}

static oq_status take_plan(oq_sweep_job *sweep, oq_point *point, oq_job *job, oq_error *err) {
    OQ_TRY(oq_job_prepare(job, err));
    name_point(point, &job->settings);
    point->identity = oq_output_identity(job);
    point->targets_key = oq_targets_key(&job->bench);
    point->work = job->bench.work.calibration + job->bench.work.scoring;
    point->output_bytes = job->export.weight_file_bytes + job->export.side_file_bytes;
    point->scratch_bytes = oq_job_scratch_bytes(job);
    if (sweep->options->common->dry_run)
        OQ_TRY(oq_job_run(job, err));
    else
        job->report = oq_report_plan(job, 0);
    sweep->original_bytes = oq_number_in(job->report, "original_bytes");
    point->entry = job->report ? oq_planned_entry(point, job->report) : NULL;
    if (!point->entry || !point->identity)
        return OQ_NO_MEMORY(err);
    return sweep->options->common->dry_run ? oq_enter_estimate(point, job->report, err) : OQ_OK;
}

static oq_status check_point(oq_sweep_job *sweep, oq_point *point, oq_error *err) {
    oq_calibrate_options options = oq_point_options(sweep, point, NULL);
    oq_job job = {.options = &options, .caller = &sweep->progress, .shared = &sweep->shared};
    oq_status status = take_plan(sweep, point, &job, err);
    oq_job_free(&job);
    if (status == OQ_ERR_INPUT || status == OQ_ERR_UNSUPPORTED)
        oq_add_context(err, "with %s", oq_describe_point(point).message);
    return status;
}

/* Two values may mean the same, as auto and 128 can. */
static void drop_repeats(oq_points *points) {
    size_t kept = 0;
    for (size_t i = 0; i < points->count; i++) {
        bool repeats = false;
        for (size_t k = 0; k < kept; k++)
            repeats |= strcmp(points->items[k].name, points->items[i].name) == 0;
        if (repeats)
            oq_point_free(&points->items[i]);
        else
            points->items[kept++] = points->items[i];
    }
    points->count = kept;
}

static oq_status check_points(oq_sweep_job *sweep, oq_error *err) {
    oq_team *team = sweep->options->common->team;
    if (!oq_team_leads(team)) /* rank 0 goes first, so that a model is downloaded once */
        OQ_TRY(oq_team_agree(team, OQ_OK, err));
    for (size_t i = 0; i < sweep->points.count; i++)
        OQ_TRY(check_point(sweep, &sweep->points.items[i], err));
    drop_repeats(&sweep->points);
    return oq_team_leads(team) ? oq_team_agree(team, OQ_OK, err) : OQ_OK;
}

static oq_status read_text(oq_sweep_job *sweep, oq_error *err) {
    const oq_sweep_options *options = sweep->options;
    const oq_model *model = &sweep->reference.model;
    oq_windows *windows = &sweep->scored;
    oq_corpus corpus;
    OQ_TRY(oq_checkpoint_open(&sweep->reference, sweep->shared.model_directory.text, err));
    oq_text_options reading = {options->eval_text_field, &sweep->progress};
    OQ_TRY(oq_read_corpus_files(options->text.values, options->text.count, reading, model, &corpus, err));
    if (corpus.crc32 == sweep->shared.corpus.crc32)
        oq_note(&sweep->progress,
                "warning: --text is the calibration text, so the scores will flatter the calibrated points");
    oq_status status = oq_cut_scored_windows(&corpus, model, options->eval_seqlen, "--eval-seqlen",
                                             options->eval_windows, &sweep->progress, windows, err);
    oq_corpus_free(&corpus);
    OQ_TRY(status);
    sweep->scoring = (uint32_t)crc32_z((uint32_t)windows->length, (const Bytef *)windows->ids,
                                       windows->count * windows->length * sizeof *windows->ids);
    oq_footprint need;
    sweep->host_room = oq_host_room(options->common->team, options->common->max_memory);
    OQ_TRY(oq_score_footprint(&(oq_score_job){.device = sweep->shared.device,
                                              .model = &sweep->reference,
                                              .reference = &sweep->reference,
                                              .windows = *windows,
                                              .host_room = sweep->host_room},
                              &need, err));
    return oq_check_fit(sweep->shared.device, need, sweep->host_room,
                        "use a smaller --eval-seqlen, or raise --max-memory", err);
}

/* Each point runs on one rank alone, so nothing later would notice a table that mixes models, texts or devices. */
static oq_status check_ranks_agree(const oq_sweep_job *sweep, oq_error *err) {
    const oq_calibrate_options *common = sweep->options->common;
    int baselines = 0;
    for (size_t i = 0; i < sweep->points.count; i++)
        baselines += sweep->points.items[i].is_baseline;
    json_t *whole = json_pack("{s:s, s:o, s:b, s:b, s:i, s:i}", "kind of device",
                              sweep->shared.device->is_host ? "CPU" : "GPU", "output", oq_json_text(common->output),
                              "--dry-run", common->dry_run, "--overwrite", common->overwrite, "number of points",
                              (int)sweep->points.count - baselines, "number of baselines", baselines);
    oq_status status = oq_check_ranks_agree(common->team, whole, err);
    json_decref(whole);
    OQ_TRY(status);
    for (size_t i = 0; i < sweep->points.count; i++)
        OQ_TRY(oq_check_ranks_agree(common->team, sweep->points.items[i].identity, err));
    json_t *scoring = json_pack("{s:o}", "text to score on", json_sprintf("checksum %08x", sweep->scoring));
    status = oq_check_ranks_agree(common->team, scoring, err);
    json_decref(scoring);
    return status;
}

static oq_status recall(oq_sweep_job *sweep, oq_point *point, oq_error *err) {
    oq_team *team = sweep->options->common->team;
    oq_point_record record = {0};
    if (oq_team_leads(team) && !sweep->options->common->overwrite)
        record = oq_recall_point(&sweep->directory, point, sweep->scoring);
    oq_status status = record.scores ? oq_enter_result(point, record, true, err) : OQ_OK;
    point->work = record.report ? 0 : point->work;
    oq_point_record_free(&record);
    OQ_TRY(status);
    OQ_TRY(oq_team_broadcast(team, 0, &point->is_finished, sizeof point->is_finished, err));
    return oq_team_broadcast(team, 0, &point->work, sizeof point->work, err);
}

/* The longest first, each to the rank that has the least so far. */
static void deal_out(oq_points *points, size_t ranks) {
    for (size_t i = 0; i < points->count; i++)
        points->items[i].rank = points->items[i].is_finished ? 0 : SIZE_MAX;
    for (size_t turn = 0; turn < points->count; turn++) {
        oq_point *longest = NULL;
        for (oq_point *point = points->items; point < points->items + points->count; point++)
            longest = point->rank == SIZE_MAX && (!longest || point->work > longest->work) ? point : longest;
        double least = INFINITY;
        size_t idlest = 0;
        for (size_t rank = 0; longest && rank < ranks; rank++) {
            double load = 0;
            for (const oq_point *point = points->items; point < points->items + points->count; point++)
                load += point->rank == rank && !point->is_finished ? point->work + 1 : 0;
            idlest = load < least ? rank : idlest;
            least = fmin(load, least);
        }
        if (longest)
            longest->rank = idlest;
    }
}

/* A point's name holds only some of its settings, so a rerun may replace hours of work. */
static oq_status check_replacement(const oq_sweep_job *sweep, const oq_point *point, oq_error *err) {
    json_t *earlier = oq_earlier_identity(&sweep->directory, point);
    oq_error difference;
    bool differs = earlier && oq_name_difference(earlier, point->identity, &difference);
    bool same_model = json_equal(json_object_get(earlier, "model"), json_object_get(point->identity, "model"));
    json_decref(earlier);
    if (differs && !same_model && !sweep->options->common->overwrite)
        return OQ_FAIL(err, OQ_ERR_INPUT,
                       "%s in %s was made from %s; choose another directory, or add --overwrite to replace it",
                       point->name, sweep->directory.path, difference.message);
    if (differs)
        oq_note(sweep->caller, "replacing %s, which had %s", point->name, difference.message);
    return OQ_OK;
}

uint64_t oq_reference_bytes_to_come(const oq_sweep_job *sweep) {
    if (sweep->reference_outputs.shelf.device)
        return 0;
    return sweep->scored.count * sweep->scored.length * sweep->reference.model.architecture.width * sizeof(float);
}

static oq_status check_space(const oq_sweep_job *sweep, oq_error *err) {
    uint64_t kept = 0, passing = 0;
    for (const oq_point *point = sweep->points.items; point < sweep->points.items + sweep->points.count; point++) {
        oq_path path;
        OQ_TRY(oq_point_path(&sweep->directory, point, &path, err));
        bool adds = !point->is_baseline && !oq_is_directory(path.text);
        uint64_t meanwhile = point->work > 0 ? point->scratch_bytes + (adds ? 0 : point->output_bytes) : 0;
        meanwhile += point->is_finished ? 0 : oq_reference_bytes_to_come(sweep);
        kept += adds ? point->output_bytes : 0;
        passing = meanwhile > passing ? meanwhile : passing;
    }
    return oq_output_check_space(sweep->directory.path, kept + passing * oq_ranks(sweep->options->common->team), err);
}

static oq_status check_output(const oq_sweep_job *sweep, const oq_point *point, oq_error *err) {
    const oq_sweep_options *options = sweep->options;
    oq_path path;
    OQ_TRY(oq_point_path(&sweep->directory, point, &path, err));
    OQ_TRY(oq_output_check(path.text, sweep->shared.model_directory.text, options->common->calib,
                           options->common->n_calib, true, err));
    OQ_TRY(oq_output_check(path.text, NULL, options->text.values, options->text.count, true, err));
    return check_replacement(sweep, point, err);
}

static oq_status check_outputs(const oq_sweep_job *sweep, oq_error *err) {
    for (const oq_point *point = sweep->points.items; point < sweep->points.items + sweep->points.count; point++)
        if (point->work > 0)
            OQ_TRY(check_output(sweep, point, err));
    return check_space(sweep, err);
}

static oq_status check_options(const oq_sweep_options *options, oq_error *err) {
    const oq_calibrate_options *common = options->common;
    if (!common)
        return OQ_FAIL(err, OQ_ERR_INPUT, "give the sweep its `common` options");
    OQ_TRY(oq_check_model_named(common->model, err));
    if (!common->output || !*common->output)
        return OQ_FAIL(err, OQ_ERR_INPUT, "name the sweep's directory with -o DIR");
    const char *for_text = options->eval_seqlen != OQ_AUTO    ? "--eval-seqlen"
                           : options->eval_windows != OQ_AUTO ? "--eval-windows"
                           : options->eval_text_field         ? "--eval-text-field"
                                                              : NULL;
    if (for_text && !options->text.count)
        return OQ_FAIL(err, OQ_ERR_INPUT, "%s would have no effect without --text; add that, or leave it out",
                       for_text);
    OQ_TRY(oq_check_range("--eval-seqlen", options->eval_seqlen, 2, 1 << 20, err));
    OQ_TRY(oq_check_range("--max-memory", common->max_memory, 1, INT64_MAX, err));
    return oq_check_range("--eval-windows", options->eval_windows, 1, INT32_MAX, err);
}

oq_status oq_plan_sweep(oq_sweep_job *sweep, oq_error *err) {
    const oq_sweep_options *options = sweep->options;
    OQ_TRY(check_options(options, err));
    const oq_calibrate_options *common = options->common;
    OQ_TRY(oq_sweep_directory_check(&sweep->directory, common->output, NULL, err));
    OQ_TRY(oq_list_points(options, &sweep->points, err));

    OQ_TRY(oq_open_device(&common->device, common->team, &sweep->progress, &sweep->shared.device, err));
    OQ_TRY(check_points(sweep, err));
    OQ_TRY(oq_sweep_directory_check(&sweep->directory, common->output, sweep->shared.model_directory.text, err));
    if (options->text.count)
        OQ_TRY(read_text(sweep, err));
    OQ_TRY(check_ranks_agree(sweep, err));
    for (size_t i = 0; i < sweep->points.count; i++)
        OQ_TRY(recall(sweep, &sweep->points.items[i], err));
    deal_out(&sweep->points, oq_ranks(common->team));
    return oq_team_leads(common->team) ? check_outputs(sweep, err) : OQ_OK;
}
