#include "lib/output/contents.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>

#include "lib/io/gguf.h"
#include "lib/io/json.h"

typedef struct {
    const char *root;
    const json_t *claimed; /* the files that count as ours; NULL if all do */
    oq_contents *contents;
    bool occupied;
} survey;

/* With `end` a slash, asks whether `name` is a directory on the way to one of the names. */
static bool names_start_with(const json_t *names, const char *name, char end) {
    size_t length = strlen(name);
    for (size_t i = 0; i < json_array_size(names); i++) {
        const char *candidate = json_string_value(json_array_get(names, i));
        if (candidate && strncmp(candidate, name, length) == 0 && candidate[length] == end)
            return true;
    }
    return false;
}

bool oq_names_include(const json_t *names, const char *name) {
    return names_start_with(names, name, '\0');
}

static oq_status survey_entry(void *context, const char *name, oq_error *err) {
    survey *s = context;
    oq_path path, prefix;
    struct stat info;
    OQ_TRY(oq_path_join(&path, s->root, name, err));
    if (strcmp(name, OQ_WORKSPACE_NAME) == 0)
        return OQ_OK;
    s->occupied |= strcmp(name, "lost+found") != 0; /* a fresh volume has one */
    bool found = lstat(path.text, &info) == 0, is_folder = found && S_ISDIR(info.st_mode);
    if (!found || (s->claimed && !names_start_with(s->claimed, name, is_folder ? '/' : '\0'))) {
        s->contents->has_others = true;
        return OQ_OK;
    }
    if (!is_folder)
        return json_array_append_new(s->contents->ours, json_string_nocheck(name)) ? OQ_NO_MEMORY(err) : OQ_OK;
    OQ_TRY(oq_path_join(&prefix, name, "", err));
    return oq_each_entry(s->root, prefix.text, survey_entry, s, err);
}

oq_status oq_list_files(const char *directory, oq_contents *contents, oq_error *err) {
    *contents = (oq_contents){.ours = json_array()};
    return contents->ours
               ? oq_each_entry(directory, "", survey_entry, &(survey){.root = directory, .contents = contents}, err)
               : OQ_NO_MEMORY(err);
}

json_t *oq_read_own_report(const char *path) {
    oq_error ignored;
    json_t *report;
    if (oq_json_read(path, &report, &ignored) != OQ_OK)
        return NULL;
    if (json_is_integer(json_object_get(report, "format_version")) &&
        oq_names_include(json_object_get(report, "files"), OQ_REPORT_NAME))
        return report;
    json_decref(report);
    return NULL;
}

static const char *name_kind(mode_t mode) {
    if (S_ISDIR(mode))
        return "a directory";
    return S_ISLNK(mode) ? "a link" : "a pipe or a device";
}

/* Refuses unless the GGUF file and the report beside it are each absent, or are omniq's and may be replaced. */
static oq_status examine_file_target(const oq_target *target, const char *output, bool overwrite, oq_error *err) {
    struct stat file, beside;
    bool has_file = lstat(target->path.text, &file) == 0, has_report = lstat(target->report.text, &beside) == 0;
    if (has_file && !S_ISREG(file.st_mode))
        return OQ_FAIL(err, OQ_ERR_INPUT, "the output %s must be a file, but it is %s; choose another", output,
                       name_kind(file.st_mode));
    json_t *report = has_report && S_ISREG(beside.st_mode) ? oq_read_own_report(target->report.text) : NULL;
    bool ours = oq_names_include(json_object_get(report, "files"), OQ_GGUF_FILE);
    bool unfinished = json_is_true(json_object_get(report, "unfinished"));
    json_decref(report);
    if (has_file && !ours)
        return OQ_FAIL(err, OQ_ERR_INPUT,
                       "the output %s exists, and no %s." OQ_REPORT_NAME " shows that omniq wrote it, so even "
                       "--overwrite leaves it alone; choose another name",
                       output, output);
    if (has_report && !ours)
        return OQ_FAIL(err, OQ_ERR_INPUT, "%s is in the way of the new output, and omniq did not write it",
                       target->report.text);
    if (has_file && !overwrite && !unfinished)
        return OQ_FAIL(err, OQ_ERR_INPUT, "the output %s already exists; add --overwrite to replace it", output);
    return OQ_OK;
}

oq_status oq_examine_target(const oq_target *target, const char *output, bool overwrite, oq_contents *contents,
                            oq_error *err) {
    *contents = (oq_contents){.ours = json_array()};
    if (!contents->ours)
        return OQ_NO_MEMORY(err);
    if (!oq_can_write_in(target->existing.text))
        return OQ_FAIL(err, OQ_ERR_INPUT, "cannot write the output %s: %s: %s; choose another", output,
                       target->existing.text, strerror(errno));
    if (target->is_file)
        return examine_file_target(target, output, overwrite, err);
    if (!oq_is_directory(target->path.text))
        return OQ_OK;
    json_t *report = oq_read_own_report(target->report.text);
    survey s = {target->path.text, report ? json_object_get(report, "files") : json_null(), contents, false};
    oq_status status = oq_each_entry(s.root, "", survey_entry, &s, err);
    if (status == OQ_OK && s.occupied && !report)
        status = OQ_FAIL(err, OQ_ERR_INPUT,
                         "the output %s is not empty, and no " OQ_REPORT_NAME " shows that omniq wrote it, so even "
                         "--overwrite leaves it alone; choose a new or empty directory",
                         output);
    else if (status == OQ_OK && s.occupied && !overwrite && !json_is_true(json_object_get(report, "unfinished")))
        status = OQ_FAIL(err, OQ_ERR_INPUT, "the output %s already exists; add --overwrite to replace it", output);
    json_decref(report);
    return status;
}

oq_status oq_write_interim_report(const char *path, json_t *old_files, json_t *new_files, oq_error *err) {
    json_t *report = json_pack("{s:i, s:b, s:[s]}", "format_version", 1, "unfinished", 1, "files", OQ_REPORT_NAME);
    json_t *files = json_object_get(report, "files");
    bool built = json_array_extend(files, old_files) == 0 && json_array_extend(files, new_files) == 0;
    oq_status status = built ? oq_json_write(path, report, err) : OQ_NO_MEMORY(err);
    json_decref(report);
    return status;
}
