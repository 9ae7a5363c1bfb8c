#include "lib/sweep/directory.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include "lib/output/contents.h"
#include "lib/output/staging.h"

#define RECORDS_NAME ".omniq-sweep"
#define RECORD_VERSION 1

oq_status oq_sweep_directory_check(oq_sweep_directory *directory, const char *path, const char *model_directory,
                                   oq_error *err) {
    oq_target target;
    oq_contents contents;
    directory->path = path;
    if (oq_output_is_file(path))
        return OQ_FAIL(err, OQ_ERR_INPUT,
                       "a sweep writes a directory, not the file %s; ask for GGUF with --gguf-type or --format gguf",
                       path);
    OQ_TRY(oq_path_join(&directory->records, path, RECORDS_NAME, err));
    OQ_TRY(oq_target_resolve(path, &target, err));
    if (model_directory)
        OQ_TRY(oq_check_apart(&target, path, model_directory, err));
    if (!oq_can_write_in(target.existing.text))
        return OQ_FAIL(err, OQ_ERR_INPUT, "cannot write the output %s: %s: %s; choose another", path,
                       target.existing.text, strerror(errno));
    if (oq_is_directory(directory->records.text))
        return OQ_OK;
    oq_status status = oq_examine_target(&target, path, false, &contents, err);
    json_decref(contents.ours);
    return status == OQ_ERR_INPUT
               ? OQ_FAIL(err, status,
                         "the output %s is not empty, and is not a sweep's; choose a new or empty directory", path)
               : status;
}

oq_status oq_sweep_directory_take(oq_sweep_directory *directory, oq_error *err) {
    oq_path path;
    OQ_TRY(oq_make_directories(directory->records.text, err));
    OQ_TRY(oq_path_join(&path, directory->records.text, "running", err));
    return oq_workspace_take(&directory->workspace, path.text, directory->path, err);
}

void oq_sweep_directory_leave(oq_sweep_directory *directory) {
    oq_workspace_remove(&directory->workspace);
}

oq_status oq_point_path(const oq_sweep_directory *directory, const oq_point *point, oq_path *path, oq_error *err) {
    return oq_path_join(path, point->is_baseline ? directory->records.text : directory->path, point->name, err);
}

static uint32_t add_size_and_time(uint32_t crc, const char *path) {
    struct stat info;
    if (stat(path, &info) != 0)
        return ~crc;
    int64_t facts[] = {info.st_size, info.st_mtim.tv_sec, info.st_mtim.tv_nsec};
    return (uint32_t)crc32_z(crc, (const Bytef *)facts, sizeof facts);
}

/* Of all but the model card, which is the user's to edit. */
static uint32_t checksum_files(const char *checkpoint, const json_t *report, uint32_t (*add)(uint32_t, const char *)) {
    const json_t *files = json_object_get(report, "files");
    uint32_t crc = 0;
    for (size_t i = 0; i < json_array_size(files); i++) {
        const char *name = json_string_value(json_array_get(files, i));
        oq_path path;
        oq_error too_long;
        if (name && strcmp(name, "README.md") != 0 && oq_path_join(&path, checkpoint, name, &too_long) == OQ_OK)
            crc = add(crc, path.text);
    }
    return crc;
}

/* Contents are read only if a size or a time has changed, as they do in a copy. */
static bool is_intact(const char *checkpoint, const json_t *record) {
    const json_t *report = json_object_get(record, "report");
    return oq_number_in(record, "stamp") == checksum_files(checkpoint, report, add_size_and_time) ||
           oq_number_in(record, "crc32") == checksum_files(checkpoint, report, oq_file_crc32);
}

typedef struct {
    char text[96];
} record_name;

/* A baseline's record must not replace that of a checkpoint of the same name. */
static record_name name_record(const oq_point *point, bool of_baseline) {
    record_name name;
    snprintf(name.text, sizeof name.text, "%s%s.json", point->name, of_baseline ? "-baseline" : "");
    return name;
}

/* NULL if it is missing or damaged. */
static json_t *read_record(const oq_sweep_directory *directory, record_name name) {
    json_t *record = NULL;
    oq_error unreadable;
    if (oq_json_read_if_present(directory->records.text, name.text, &record, &unreadable) != OQ_OK)
        return NULL;
    if (oq_number_in(record, "format_version") == RECORD_VERSION)
        return record;
    json_decref(record);
    return NULL;
}

static oq_point_record recall(const oq_sweep_directory *directory, const oq_point *point, record_name name,
                              uint32_t scoring) {
    oq_point_record recalled = {0};
    oq_path checkpoint;
    oq_error too_long;
    if (oq_point_path(directory, point, &checkpoint, &too_long) != OQ_OK)
        return recalled;
    json_t *record = read_record(directory, name), *report = json_object_get(record, "report"),
           *scores = oq_number_in(record, "scoring") == scoring ? json_object_get(record, "scores") : NULL;
    if (json_equal(json_object_get(record, "identity"), point->identity) &&
        (point->is_baseline ? scores != NULL : is_intact(checkpoint.text, record)))
        recalled = (oq_point_record){json_incref(report), json_incref(json_object_get(record, "command")),
                                     json_incref(scores)};
    json_decref(record);
    return recalled;
}

/* A point's scores serve a baseline too. */
oq_point_record oq_recall_point(const oq_sweep_directory *directory, const oq_point *point, uint32_t scoring) {
    oq_point_record own = recall(directory, point, name_record(point, point->is_baseline), scoring);
    return own.scores || !point->is_baseline ? own : recall(directory, point, name_record(point, false), scoring);
}

oq_status oq_remember_point(const oq_sweep_directory *directory, const oq_point *point, uint32_t scoring,
                            oq_point_record record, oq_error *err) {
    oq_path checkpoint;
    OQ_TRY(oq_point_path(directory, point, &checkpoint, err));
    json_t *all = json_pack("{s:i, s:O*, s:O, s:I, s:I, s:I, s:O*, s:O}", "format_version", RECORD_VERSION, "command",
                            record.command, "identity", point->identity, "stamp",
                            (json_int_t)checksum_files(checkpoint.text, record.report, add_size_and_time), "crc32",
                            (json_int_t)checksum_files(checkpoint.text, record.report, oq_file_crc32), "scoring",
                            (json_int_t)scoring, "scores", record.scores, "report", record.report);
    oq_status status = oq_json_replace(directory->records.text, name_record(point, point->is_baseline).text, all, err);
    json_decref(all);
    return status;
}

oq_status oq_forget_point(const oq_sweep_directory *directory, const oq_point *point, oq_error *err) {
    oq_path path;
    OQ_TRY(oq_path_join(&path, directory->records.text, name_record(point, point->is_baseline).text, err));
    if (unlink(path.text) != 0 && errno != ENOENT)
        return OQ_FAIL(err, OQ_ERR_IO, "cannot remove %s: %s", path.text, strerror(errno));
    return OQ_OK;
}

json_t *oq_earlier_identity(const oq_sweep_directory *directory, const oq_point *point) {
    oq_path checkpoint;
    oq_error too_long;
    if (point->is_baseline || oq_point_path(directory, point, &checkpoint, &too_long) != OQ_OK ||
        !oq_is_directory(checkpoint.text))
        return NULL;
    json_t *record = read_record(directory, name_record(point, false));
    json_t *identity = json_incref(json_object_get(record, "identity"));
    json_decref(record);
    return identity;
}

void oq_point_record_free(oq_point_record *record) {
    json_decref(record->report);
    json_decref(record->command);
    json_decref(record->scores);
    *record = (oq_point_record){0};
}
