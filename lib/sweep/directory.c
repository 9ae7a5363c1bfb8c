#include "lib/sweep/directory.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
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
static json_int_t checksum_files(const char *checkpoint, const json_t *report,
                                 uint32_t (*add)(uint32_t, const char *)) {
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

static json_int_t integer_at(const json_t *object, const char *key) {
    return json_integer_value(json_object_get(object, key));
}

/* Contents are read only if a size or a time has changed, as they do in a copy. */
static bool is_intact(const char *checkpoint, const json_t *record) {
    const json_t *report = json_object_get(record, "report");
    return integer_at(record, "stamp") == checksum_files(checkpoint, report, add_size_and_time) ||
           integer_at(record, "crc32") == checksum_files(checkpoint, report, oq_file_crc32);
}

oq_point_record oq_recall_point(const oq_sweep_directory *directory, const oq_point *point, uint32_t scoring) {
    oq_point_record recalled = {0};
    oq_path checkpoint;
    oq_error unreadable;
    json_t *record = NULL;
    char name[sizeof point->name + sizeof ".json"];
    snprintf(name, sizeof name, "%s.json", point->name);
    if (oq_json_read_if_present(directory->records.text, name, &record, &unreadable) != OQ_OK ||
        oq_point_path(directory, point, &checkpoint, &unreadable) != OQ_OK)
        return recalled;
    json_t *report = json_object_get(record, "report"),
           *scores = integer_at(record, "scoring") == scoring ? json_object_get(record, "scores") : NULL;
    if (integer_at(record, "format_version") == RECORD_VERSION &&
        integer_at(report, "fingerprint") == oq_json_crc32(point->identity) &&
        (point->is_baseline ? scores != NULL : is_intact(checkpoint.text, record)))
        recalled = (oq_point_record){json_incref(report), json_incref(scores)};
    json_decref(record);
    return recalled;
}

oq_status oq_remember_point(const oq_sweep_directory *directory, const oq_point *point, uint32_t scoring,
                            oq_point_record record, oq_error *err) {
    oq_path checkpoint;
    char name[sizeof point->name + sizeof ".json"];
    snprintf(name, sizeof name, "%s.json", point->name);
    OQ_TRY(oq_point_path(directory, point, &checkpoint, err));
    json_t *all = json_pack("{s:i, s:I, s:I, s:I, s:O*, s:O}", "format_version", RECORD_VERSION, "stamp",
                            checksum_files(checkpoint.text, record.report, add_size_and_time), "crc32",
                            checksum_files(checkpoint.text, record.report, oq_file_crc32), "scoring",
                            (json_int_t)scoring, "scores", record.scores, "report", record.report);
    oq_status status = oq_json_replace(directory->records.text, name, all, err);
    json_decref(all);
    return status;
}

void oq_point_record_free(oq_point_record *record) {
    json_decref(record->report);
    json_decref(record->scores);
    *record = (oq_point_record){0};
}
