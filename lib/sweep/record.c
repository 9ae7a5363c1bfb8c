#include "lib/sweep/record.h"

#include <errno.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include "lib/formats/privacy.h"
#include "lib/hub/side_files.h"
#include "lib/output/contents.h"
#include "lib/output/staging.h"

#define RECORD_VERSION 2

/* ---- The files ---- */

/* A path that is too long names no file. */
static oq_path path_of(const char *directory, const char *name) {
    oq_path path;
    oq_error too_long;
    if (oq_path_join(&path, directory, name, &too_long) != OQ_OK)
        *path.text = 0;
    return path;
}

/* NULL after the last. */
static const char *file_name(const json_t *report, size_t index) {
    return json_string_value(json_array_get(json_object_get(report, "files"), index));
}

static bool holds_weights(const char *name) {
    return fnmatch("*.safetensors", name, 0) == 0 || fnmatch("*.gguf", name, 0) == 0;
}

static uint32_t add_size_and_time(uint32_t crc, const char *path) {
    struct stat info;
    if (stat(path, &info) != 0)
        return ~crc;
    int64_t facts[] = {info.st_size, info.st_mtim.tv_sec, info.st_mtim.tv_nsec};
    return (uint32_t)crc32_z(crc, (const Bytef *)facts, sizeof facts);
}

uint32_t oq_stamp_files(const char *checkpoint, const json_t *report) {
    uint32_t crc = 0;
    const char *name;
    for (size_t i = 0; (name = file_name(report, i)); i++)
        crc = add_size_and_time(crc, path_of(checkpoint, name).text);
    return crc;
}

static int record_file(json_t *record, const char *checkpoint, const char *name, bool as_written) {
    oq_path path = path_of(checkpoint, name);
    return json_object_set_new(json_object_get(record, "files"), name,
                               json_pack("{s:I, s:I, s:b}", "stamp", (json_int_t)add_size_and_time(0, path.text),
                                         "crc32", (json_int_t)oq_file_crc32(0, path.text), "as_written", as_written));
}

oq_file_state oq_state_of_file(json_t *record, const char *checkpoint, const char *name) {
    json_t *file = json_object_get(json_object_get(record, "files"), name);
    oq_path path = path_of(checkpoint, name);
    if (!oq_is_file(path.text))
        return OQ_FILE_MISSING;
    if (!file)
        return OQ_FILE_UNKNOWN;
    uint32_t stamp = add_size_and_time(0, path.text);
    if (oq_number_in(file, "stamp") != stamp && oq_number_in(file, "crc32") != oq_file_crc32(0, path.text))
        return OQ_FILE_CHANGED;
    json_object_set_new(file, "stamp", json_integer(stamp));
    return json_is_true(json_object_get(file, "as_written")) ? OQ_FILE_AS_WRITTEN : OQ_FILE_UNKNOWN;
}

bool oq_file_is_damaged(json_t *record, const char *checkpoint, const char *name) {
    if (holds_weights(name))
        return oq_state_of_file(record, checkpoint, name) != OQ_FILE_AS_WRITTEN;
    if (strcmp(name, "config.json") != 0 && fnmatch("*.index.json", name, 0) != 0)
        return false;
    json_t *content;
    oq_error broken;
    if (oq_json_read(path_of(checkpoint, name).text, &content, &broken) != OQ_OK)
        return true;
    json_decref(content);
    return false;
}

bool oq_checkpoint_is_intact(json_t *record, const char *checkpoint) {
    const json_t *report = json_object_get(record, "report");
    const char *name;
    for (size_t i = 0; (name = file_name(report, i)); i++)
        if (oq_file_is_damaged(record, checkpoint, name))
            return false;
    return file_name(report, 0) != NULL;
}

/* ---- The scores ---- */

typedef struct {
    char text[16];
} scoring_key;

static scoring_key key_of(uint32_t scoring) {
    scoring_key key;
    snprintf(key.text, sizeof key.text, "%08x", scoring);
    return key;
}

json_t *oq_recorded_scores(const json_t *record, uint32_t scoring) {
    return scoring ? json_object_get(json_object_get(record, "scores"), key_of(scoring).text)
                   : json_object_get(json_object_get(record, "report"), "eval");
}

oq_status oq_record_scores(json_t *record, uint32_t scoring, json_t *scores, oq_error *err) {
    return json_object_set(json_object_get(record, "scores"), key_of(scoring).text, scores) == 0 ? OQ_OK
                                                                                                 : OQ_NO_MEMORY(err);
}

oq_status oq_update_card(json_t *record, const char *checkpoint, uint32_t scoring, oq_scored_text scored,
                         oq_error *err) {
    const json_t *scores = oq_recorded_scores(record, scoring);
    oq_file_state state = oq_state_of_file(record, checkpoint, OQ_CARD_NAME);
    if (!scoring || !scores || oq_number_in(record, "card_scoring") == scoring || state == OQ_FILE_MISSING)
        return OQ_OK;
    if (state == OQ_FILE_CHANGED)
        return OQ_FAIL(err, OQ_ERR_INPUT, "it has been edited");
    bool has_report_scores = !json_object_get(record, "card_scoring");
    OQ_TRY(
        oq_rescore_card(checkpoint, has_report_scores ? json_object_get(record, "report") : NULL, scores, scored, err));
    return (record_file(record, checkpoint, OQ_CARD_NAME, state == OQ_FILE_AS_WRITTEN) |
            json_object_set_new(record, "card_scoring", json_integer(scoring))) == 0
               ? OQ_OK
               : OQ_NO_MEMORY(err);
}

/* ---- The whole ---- */

/* The report may be of a release that wrote paths into it. */
static json_t *without_files(const char *checkpoint, json_t *identity, const json_t *command, json_t *stored_report) {
    oq_origin origin;
    json_t *paths = json_object();
    oq_find_origin(checkpoint, stored_report, &origin);
    json_t *report = oq_public_report(stored_report, &origin, paths);
    json_object_del(report, "load");
    json_t *public_command = oq_command_with_inputs(command, oq_origin_title(&origin),
                                                    json_object_get(json_object_get(report, "calibration"), "files"));
    oq_origin_free(&origin);
    json_decref(paths);
    return json_pack("{s:i, s:o*, s:O, s:{}, s:{}, s:o}", "format_version", RECORD_VERSION, "command", public_command,
                     "identity", identity, "files", "scores", "report", report);
}

oq_status oq_new_record(const char *checkpoint, json_t *identity, json_t *command, bool fresh, json_t **record,
                        oq_error *err) {
    json_t *report;
    OQ_TRY(oq_json_read(path_of(checkpoint, OQ_REPORT_NAME).text, &report, err));
    *record = without_files(checkpoint, identity, command, report);
    int failed = !*record;
    const char *name;
    for (size_t i = 0; !failed && (name = file_name(report, i)); i++)
        failed = record_file(*record, checkpoint, name, fresh || holds_weights(name));
    json_decref(report);
    return failed ? OQ_NO_MEMORY(err) : OQ_OK;
}

/* Version 1 has one checksum for all files but the card. With the source's side files and the recorded report in the
 * place of the checkpoint's, it still vouches for the rest after those were edited. */
static bool version_1_vouches(const json_t *old, const char *checkpoint, const char *model_directory) {
    const json_t *report = json_object_get(old, "report");
    char *report_text = oq_json_format(report);
    uint32_t crc = 0;
    const char *name;
    for (size_t i = 0; report_text && (name = file_name(report, i)); i++) {
        if (strcmp(name, OQ_REPORT_NAME) == 0 && model_directory)
            crc = (uint32_t)crc32_z(crc, (const Bytef *)report_text, strlen(report_text));
        else if (strcmp(name, OQ_CARD_NAME) != 0)
            crc = oq_file_crc32(
                crc, path_of(model_directory && oq_is_side_file(name) ? model_directory : checkpoint, name).text);
    }
    free(report_text);
    return oq_number_in(old, "crc32") == crc;
}

static json_t *from_version_1(const oq_sweep_directory *directory, const char *checkpoint, const json_t *old,
                              bool of_baseline) {
    json_t *report = json_object_get(old, "report"), *scores = json_object_get(old, "scores");
    json_t *record =
        without_files(checkpoint, json_object_get(old, "identity"), json_object_get(old, "command"), report);
    uint32_t scoring = (uint32_t)json_integer_value(json_object_get(old, "scoring"));
    oq_error no_memory;
    if (scoring && scores)
        oq_record_scores(record, scoring, scores, &no_memory);
    if (!record || of_baseline)
        return record;
    bool whole = version_1_vouches(old, checkpoint, NULL);
    bool but_for_edits = whole || version_1_vouches(old, checkpoint, directory->model_directory);
    const char *name;
    for (size_t i = 0; but_for_edits && (name = file_name(report, i)); i++)
        record_file(record, checkpoint, name, holds_weights(name) || (whole && strcmp(name, OQ_CARD_NAME) != 0));
    return record;
}

typedef struct {
    char text[96];
} record_name;

/* A baseline's record must not replace that of a checkpoint of the same name. */
static record_name name_record(const char *point, bool of_baseline) {
    record_name name;
    snprintf(name.text, sizeof name.text, "%s%s.json", point, of_baseline ? OQ_BASELINE_ENDING : "");
    return name;
}

json_t *oq_read_record(const oq_sweep_directory *directory, const char *name, bool of_baseline) {
    json_t *stored = NULL;
    oq_error unreadable;
    if (oq_json_read_if_present(directory->records.text, name_record(name, of_baseline).text, &stored, &unreadable) !=
        OQ_OK)
        return NULL;
    double version = oq_number_in(stored, "format_version");
    json_t *record = version == RECORD_VERSION ? json_incref(stored)
                     : version == 1
                         ? from_version_1(directory, path_of(directory->path, name).text, stored, of_baseline)
                         : NULL;
    json_decref(stored);
    return record;
}

oq_status oq_write_record(const oq_sweep_directory *directory, const char *name, bool of_baseline, const json_t *record,
                          oq_error *err) {
    json_t *stored = NULL;
    oq_error unreadable;
    record_name file = name_record(name, of_baseline);
    if (oq_json_read_if_present(directory->records.text, file.text, &stored, &unreadable) == OQ_OK) {
        bool is_current = json_equal(stored, record);
        json_decref(stored);
        if (is_current)
            return OQ_OK;
    }
    return oq_json_replace(directory->records.text, file.text, record, err);
}

oq_status oq_remove_baseline_record(const oq_sweep_directory *directory, const char *name, oq_error *err) {
    oq_path path = path_of(directory->records.text, name_record(name, true).text);
    if (unlink(path.text) != 0 && errno != ENOENT)
        return OQ_FAIL(err, OQ_ERR_IO, "cannot remove %s: %s", path.text, strerror(errno));
    return OQ_OK;
}

json_t *oq_empty_record(void) {
    return json_pack("{s:i}", "format_version", RECORD_VERSION);
}
