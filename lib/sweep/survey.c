#include "lib/sweep/survey.h"

#include <dirent.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>

#include "lib/calibrate/identity.h"
#include "lib/notify.h"
#include "lib/output/contents.h"
#include "lib/sweep/results.h"

#define REMEDY "choose another directory, or add --overwrite to compute the listed points again"

static bool agree_on(const json_t *a, const json_t *b, const char *const *keys, size_t count) {
    for (size_t i = 0; i < count; i++) {
        const json_t *first = json_object_get(a, keys[i]), *second = json_object_get(b, keys[i]);
        if (first != second && !json_equal(first, second))
            return false;
    }
    return true;
}

static const char *recorded_file(const json_t *record, size_t index) {
    return json_string_value(json_array_get(json_object_get(json_object_get(record, "report"), "files"), index));
}

/* ---- The listed points ---- */

/* A kept point's scores serve a baseline too. */
static void survey_baseline(const oq_sweep_job *sweep, oq_point *point) {
    for (int own = 1; own >= 0 && !point->record && !sweep->options->common->overwrite; own--) {
        json_t *record = oq_read_record(&sweep->directory, point->name, own);
        if (json_equal(json_object_get(record, "identity"), point->identity) &&
            (own || oq_recorded_scores(record, sweep->scoring)))
            point->record = json_incref(record);
        json_decref(record);
    }
    point->course = oq_recorded_scores(point->record, sweep->scoring) ? OQ_KEEP : OQ_REPLACE;
}

/* --overwrite leaves this in the record, so that the same command resumes without the flag. It lapses when the files
 * or the settings change. */
static json_t *consent_to_replace(const oq_point *point, const char *checkpoint, const json_t *found) {
    return json_pack("{s:I, s:I}", "fingerprint", (json_int_t)oq_json_crc32(point->identity), "stamp",
                     (json_int_t)oq_stamp_files(checkpoint, found));
}

/* For an output of which the sweep has no record. */
static oq_status refuse_other_output(const oq_sweep_job *sweep, const oq_point *point, const json_t *found,
                                     oq_error *err) {
    const char *what = oq_number_in(found, "model_crc32") != sweep->shared.weights_crc32 ? "another model"
                       : json_object_get(found, "exported_from") ? "another checkpoint, by omniq-export"
                       : oq_number_in(json_object_get(found, "calibration"), "crc32") != sweep->shared.corpus.crc32
                           ? "another calibration text"
                           : "other settings or side files (see its " OQ_REPORT_NAME ")";
    return OQ_FAIL(err, OQ_ERR_INPUT, "%s in %s holds a finished output that was made from %s; move it away, " REMEDY,
                   point->name, sweep->directory.path, what);
}

/* Damaged files are set aside, but a new output would take the place of the edited ones too. */
static oq_status check_repair(const oq_sweep_job *sweep, const oq_point *point, json_t *record, const char *checkpoint,
                              oq_error *err) {
    const char *name, *damaged = NULL, *edited = NULL;
    for (size_t i = 0; (name = recorded_file(record, i)); i++) {
        oq_file_state state = oq_state_of_file(record, checkpoint, name);
        if (state != OQ_FILE_UNKNOWN && oq_file_is_damaged(record, checkpoint, name))
            damaged = name;
        else if (!edited && (state == OQ_FILE_CHANGED || state == OQ_FILE_UNKNOWN))
            edited = name;
    }
    if (edited && damaged)
        return OQ_FAIL(err, OQ_ERR_INPUT,
                       "%s of %s in %s is damaged or missing, and computing it again would replace %s, which may have "
                       "been edited; move the point away, " REMEDY,
                       damaged, point->name, sweep->directory.path, edited);
    if (edited)
        return OQ_FAIL(err, OQ_ERR_INPUT,
                       "the weights or the config of %s in %s have changed since it was scored; move it away, " REMEDY,
                       point->name, sweep->directory.path);
    return OQ_OK;
}

static void note_kept_files(oq_sweep_job *sweep, const oq_point *point, const char *checkpoint, const json_t *found) {
    static const char *const with_paths[] = {"model", "calibration"};
    if (oq_state_of_file(point->record, checkpoint, "config.json") == OQ_FILE_CHANGED)
        oq_note(&sweep->noting, "note: config.json of %s has been edited, which its scores may not reflect",
                point->name);
    if (found && !agree_on(found, json_object_get(point->record, "report"), with_paths, OQ_COUNT(with_paths)))
        oq_note(sweep->caller,
                "warning: " OQ_REPORT_NAME " of %s may hold local paths, as earlier releases wrote them; look at it "
                "before you publish it",
                point->name);
}

/* The identity leaves out the steps that fresh text adds by default, so that points made without any still count. */
static bool is_polished_otherwise(const oq_point *point, const json_t *found) {
    const json_t *training = json_object_get(found, "training");
    return json_object_get(training, "sampled_tokens") &&
           oq_number_in(training, "polish_steps") != (double)point->polish_steps;
}

/* `found` is the report that lies at the point's place, or NULL. */
static oq_status choose_course(oq_sweep_job *sweep, oq_point *point, const char *checkpoint, const json_t *found,
                               oq_error *err) {
    static const char *const run_keys[] = {"fingerprint", "seconds", "peak_memory_bytes"};
    json_t *record = point->record;
    oq_error difference;
    bool differs = oq_name_difference(json_object_get(record, "identity"), point->identity, &difference);
    if (is_polished_otherwise(point, found) && (!differs || strstr(difference.message, "--polish-steps"))) {
        differs = true;
        oq_set_message(&difference, "another --polish-steps (%.0f, against %zu here)",
                       oq_number_in(json_object_get(found, "training"), "polish_steps"), point->polish_steps);
    }
    point->course = OQ_KEEP;
    if (!differs && oq_checkpoint_is_intact(record, checkpoint)) {
        note_kept_files(sweep, point, checkpoint, found);
        return OQ_OK;
    }
    if (!found || json_is_true(json_object_get(found, "unfinished"))) {
        point->course = OQ_COMPUTE;
        return OQ_OK;
    }
    if (agree_on(found, json_object_get(record, "report"), run_keys, OQ_COUNT(run_keys))) {
        point->course = OQ_REPAIR;
        return differs ? OQ_FAIL(err, OQ_ERR_INPUT,
                                 "%s in %s is finished, and was made with %s; give that run's settings, list only the "
                                 "other points, " REMEDY,
                                 point->name, sweep->directory.path, difference.message)
                       : check_repair(sweep, point, record, checkpoint, err);
    }
    if (oq_number_in(found, "fingerprint") != oq_json_crc32(point->identity) || is_polished_otherwise(point, found))
        return refuse_other_output(sweep, point, found, err);
    /* It is this very point, from its own command or from a sweep that was killed before it could take note. */
    point->record = NULL;
    json_decref(record);
    return oq_new_record(checkpoint, point->identity, json_object_get(point->entry, "command"), false, &point->record,
                         err);
}

static oq_status check_progress(const oq_sweep_job *sweep, const oq_point *point, const char *checkpoint,
                                oq_error *err) {
    oq_path progress;
    OQ_TRY(oq_output_find_progress(checkpoint, &progress, err));
    return oq_resume_check(progress.text, point->job_identity, sweep->n_blocks, err);
}

oq_status oq_survey_point(oq_sweep_job *sweep, oq_point *point, oq_error *err) {
    oq_path checkpoint, report;
    if (point->is_baseline) {
        survey_baseline(sweep, point);
        return OQ_OK;
    }
    OQ_TRY(oq_point_path(&sweep->directory, point, &checkpoint, err));
    OQ_TRY(oq_output_report_path(checkpoint.text, &report, err));
    json_t *found = oq_read_own_report(report.text), *consent = consent_to_replace(point, checkpoint.text, found);
    oq_status status = OQ_OK;
    point->record = oq_read_record(&sweep->directory, point->name, false);
    if (sweep->options->common->overwrite || json_equal(json_object_get(point->record, "replace"), consent)) {
        point->course = OQ_REPLACE;
        point->record = point->record ? point->record : oq_empty_record();
        status = json_object_set(point->record, "replace", consent) == 0 ? OQ_OK : OQ_NO_MEMORY(err);
    } else {
        json_object_del(point->record, "replace");
        status = choose_course(sweep, point, checkpoint.text, found, err);
    }
    json_decref(found);
    json_decref(consent);
    OQ_TRY(status);
    return point->course == OQ_COMPUTE || point->course == OQ_REPAIR
               ? check_progress(sweep, point, checkpoint.text, err)
               : OQ_OK;
}

oq_status oq_remember_point(oq_sweep_job *sweep, const oq_point *point, oq_error *err) {
    oq_path checkpoint;
    oq_error reason;
    OQ_TRY(oq_point_path(&sweep->directory, point, &checkpoint, err));
    if (!point->is_baseline && !point->is_earlier &&
        oq_update_card(point->record, checkpoint.text, sweep->scoring, sweep->text_names, &reason) != OQ_OK)
        oq_note(&sweep->noting, "note: the model card of %s does not get the scores on this --text: %s", point->name,
                reason.message);
    return oq_write_record(&sweep->directory, point->name, point->is_baseline, point->record, err);
}

/* What looks like damage may be somebody's work, such as a GGUF file with new metadata. */
static oq_status set_damage_aside(oq_sweep_job *sweep, const oq_point *point, oq_error *err) {
    oq_path checkpoint;
    const char *name;
    OQ_TRY(oq_point_path(&sweep->directory, point, &checkpoint, err));
    for (size_t i = 0; (name = recorded_file(point->record, i)); i++)
        if (oq_state_of_file(point->record, checkpoint.text, name) == OQ_FILE_CHANGED)
            OQ_TRY(oq_set_file_aside(&sweep->directory, point->name, name, sweep->caller, err));
    return OQ_OK;
}

oq_status oq_settle_point(oq_sweep_job *sweep, oq_point *point, oq_error *err) {
    if (point->course == OQ_KEEP)
        return point->is_finished ? oq_remember_point(sweep, point, err) : OQ_OK;
    if (point->course == OQ_REPAIR)
        return set_damage_aside(sweep, point, err);
    if (point->is_baseline)
        return sweep->options->common->overwrite ? oq_remove_baseline_record(&sweep->directory, point->name, err)
                                                 : OQ_OK;
    return point->course == OQ_REPLACE ? oq_write_record(&sweep->directory, point->name, false, point->record, err)
                                       : OQ_OK;
}

/* ---- The others ---- */

static bool is_listed(const oq_points *points, const oq_point *point) {
    for (const oq_point *other = points->items; other < points->items + points->count; other++)
        if (strcmp(other->name, point->name) == 0 && (point->is_baseline || !other->is_baseline))
            return true;
    return false;
}

static bool compares(const oq_sweep_job *sweep, const json_t *record) {
    static const char *const model[] = {"model", "config.json"};
    static const char *const held_out[] = {"calibration text", "BOS token", "--seed", "--seqlen", "--nsamples"};
    const json_t *earlier = json_object_get(record, "identity"), *now = sweep->points.items[0].identity;
    return oq_recorded_scores(record, sweep->scoring) && agree_on(earlier, now, model, OQ_COUNT(model)) &&
           (sweep->scoring || agree_on(earlier, now, held_out, OQ_COUNT(held_out)));
}

/* Takes the point that a record's file is for into the sweep's `earlier`, or its name into `left_out`. */
static oq_status consider(oq_sweep_job *sweep, const char *file, bool of_baseline, oq_error *left_out, oq_error *err) {
    oq_point *point = &sweep->earlier.items[sweep->earlier.count];
    const char *ending = of_baseline ? OQ_BASELINE_ENDING ".json" : ".json";
    oq_path checkpoint;
    if ((fnmatch("*" OQ_BASELINE_ENDING ".json", file, 0) == 0) != of_baseline)
        return OQ_OK;
    *point = (oq_point){.is_baseline = of_baseline, .is_earlier = true, .course = OQ_KEEP};
    snprintf(point->name, sizeof point->name, "%.*s", (int)(strlen(file) - strlen(ending)), file);
    OQ_TRY(oq_point_path(&sweep->directory, point, &checkpoint, err));
    if (is_listed(&sweep->points, point) || is_listed(&sweep->earlier, point) ||
        (!of_baseline && !oq_is_directory(checkpoint.text)))
        return OQ_OK;
    point->record = oq_read_record(&sweep->directory, point->name, of_baseline);
    if (compares(sweep, point->record) && (of_baseline || oq_checkpoint_is_intact(point->record, checkpoint.text))) {
        sweep->earlier.count++;
        point->entry = oq_planned_entry(point, json_object_get(point->record, "report"), json_null());
        return point->entry ? oq_enter_result(point, sweep->scoring, true, err) : OQ_NO_MEMORY(err);
    }
    if (!of_baseline)
        oq_set_message(left_out, "%s%s%s", left_out->message, *left_out->message ? ", " : "", point->name);
    json_decref(point->record);
    return OQ_OK;
}

static int is_record(const struct dirent *entry) {
    return fnmatch("*.json", entry->d_name, FNM_PERIOD) == 0;
}

oq_status oq_find_earlier_points(oq_sweep_job *sweep, oq_error *err) {
    struct dirent **files;
    int count = scandir(sweep->directory.records.text, &files, is_record, versionsort);
    if (count < 0)
        return OQ_OK;
    oq_error left_out = {""};
    sweep->earlier.items = calloc((size_t)count + 1, sizeof(oq_point));
    oq_status status = sweep->earlier.items ? OQ_OK : OQ_NO_MEMORY(err);
    for (int of_baseline = 0; of_baseline < 2; of_baseline++)
        for (int i = 0; i < count && status == OQ_OK; i++)
            status = consider(sweep, files[i]->d_name, of_baseline, &left_out, err);
    for (int i = 0; i < count; i++)
        free(files[i]);
    free(files);
    if (*left_out.message)
        oq_note(&sweep->noting,
                "note: these earlier points stay in the directory but not in the results, since they have no scores on "
                "this text, are of another model or have changed: %s",
                left_out.message);
    return status;
}
