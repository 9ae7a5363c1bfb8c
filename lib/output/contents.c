#include "lib/output/contents.h"

#include <dirent.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "lib/io/json.h"
#include "lib/output/single_file.h"
#include "lib/output/staging.h"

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

static oq_status survey_folder(survey *s, const char *prefix, oq_error *err);

static oq_status survey_entry(survey *s, const char *prefix, const char *entry, oq_error *err) {
    oq_path name, path;
    struct stat info;
    OQ_TRY(oq_path_format(&name, err, "%s%s", prefix, entry));
    OQ_TRY(oq_path_join(&path, s->root, name.text, err));
    if (strcmp(name.text, OQ_WORKSPACE_NAME) == 0)
        return OQ_OK;
    s->occupied |= strcmp(name.text, "lost+found") != 0; /* a fresh volume has one */
    bool found = lstat(path.text, &info) == 0, is_folder = found && S_ISDIR(info.st_mode);
    if (!found || (s->claimed && !names_start_with(s->claimed, name.text, is_folder ? '/' : '\0'))) {
        s->contents->has_others = true;
        return OQ_OK;
    }
    if (!is_folder)
        return json_array_append_new(s->contents->ours, json_string_nocheck(name.text)) ? OQ_NO_MEMORY(err) : OQ_OK;
    OQ_TRY(oq_path_join(&name, name.text, "", err));
    return survey_folder(s, name.text, err);
}

/* `prefix` is empty, or a subdirectory with its final slash. */
static oq_status survey_folder(survey *s, const char *prefix, oq_error *err) {
    oq_path folder;
    OQ_TRY(oq_path_join(&folder, s->root, prefix, err));
    struct dirent **entries;
    int count = scandir(folder.text, &entries, NULL, alphasort);
    if (count < 0)
        return OQ_FAIL(err, OQ_ERR_INPUT, "cannot list %s: %s", folder.text, strerror(errno));
    oq_status status = OQ_OK;
    for (int i = 0; i < count; i++) {
        const char *entry = entries[i]->d_name;
        if (status == OQ_OK && strcmp(entry, ".") != 0 && strcmp(entry, "..") != 0)
            status = survey_entry(s, prefix, entry, err);
        free(entries[i]);
    }
    free(entries);
    return status;
}

oq_status oq_list_files(const char *directory, oq_contents *contents, oq_error *err) {
    *contents = (oq_contents){.ours = json_array()};
    return contents->ours ? survey_folder(&(survey){.root = directory, .contents = contents}, "", err)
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

oq_status oq_examine_target(const oq_target *target, const char *output, bool overwrite, oq_contents *contents,
                            oq_error *err) {
    *contents = (oq_contents){.ours = json_array()};
    if (!contents->ours)
        return OQ_NO_MEMORY(err);
    if (!oq_can_write_in(target->existing.text))
        return OQ_FAIL(err, OQ_ERR_INPUT, "cannot write the output %s: %s: %s; choose another", output,
                       target->existing.text, strerror(errno));
    if (target->is_file)
        return oq_examine_file_target(target, output, overwrite, err);
    if (!oq_is_directory(target->path.text))
        return OQ_OK;
    json_t *report = oq_read_own_report(target->report.text);
    survey s = {target->path.text, report ? json_object_get(report, "files") : json_null(), contents, false};
    oq_status status = survey_folder(&s, "", err);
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
