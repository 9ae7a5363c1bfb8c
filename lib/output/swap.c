#include "lib/output/swap.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lib/io/gguf.h"

bool oq_can_swap_whole(const char *target) {
    oq_path self, parent;
    oq_error ignored;
    struct stat own, above;
    if (oq_path_join(&self, target, ".", &ignored) != OQ_OK || oq_path_join(&parent, target, "../.", &ignored) != OQ_OK)
        return false;
    /* Renaming "." always fails, but with EXDEV only across mounts. That finds a bind mount, which st_dev does not. */
    return stat(self.text, &own) == 0 && stat(parent.text, &above) == 0 && own.st_dev == above.st_dev &&
           own.st_uid == geteuid() && oq_can_write_in(parent.text) && !oq_lies_within(".", target) &&
           rename(self.text, parent.text) != 0 && errno != EXDEV;
}

bool oq_swap_whole(const char *staging, const char *target) {
    struct stat old;
    /* Who may read the directory was the user's choice, so it carries over. */
    if (stat(target, &old) == 0 &&
        (chown(staging, (uid_t)-1, old.st_gid) != 0 || chmod(staging, old.st_mode & 07777) != 0))
        return false;
    return rename(staging, target) == 0 || renameat2(AT_FDCWD, staging, AT_FDCWD, target, RENAME_EXCHANGE) == 0;
}

static const char *name_at(const json_t *names, size_t i) {
    return json_string_value(json_array_get(names, i));
}

static oq_status check_way_is_clear(const char *target, const json_t *old_files, const char *name, oq_error *err) {
    for (size_t end = strcspn(name, "/");; end += 1 + strcspn(name + end + 1, "/")) {
        oq_path prefix, path;
        struct stat info;
        OQ_TRY(oq_path_format(&prefix, err, "%.*s", (int)end, name));
        OQ_TRY(oq_path_join(&path, target, prefix.text, err));
        if (lstat(path.text, &info) != 0 || oq_names_include(old_files, prefix.text))
            return OQ_OK;
        if (name[end] == '\0' || !S_ISDIR(info.st_mode))
            return OQ_FAIL(err, OQ_ERR_INPUT, "%s is in the way of the new output, and omniq did not write it",
                           path.text);
    }
}

oq_status oq_check_no_clash(const char *target, const json_t *old_files, const json_t *new_files, oq_error *err) {
    for (size_t i = 0; i < json_array_size(new_files); i++)
        OQ_TRY(check_way_is_clear(target, old_files, name_at(new_files, i), err));
    return OQ_OK;
}

/* Creates the directories that the file needs, and removes those that it leaves empty. */
static oq_status move_file(const char *from, const char *to, const char *name, oq_error *err) {
    oq_path source, destination;
    OQ_TRY(oq_path_join(&source, from, name, err));
    OQ_TRY(oq_path_join(&destination, to, name, err));
    oq_path folder = destination;
    oq_path_up(&folder);
    OQ_TRY(oq_make_directories(folder.text, err));
    if (rename(source.text, destination.text) != 0)
        return OQ_FAIL(err, OQ_ERR_IO, "cannot move %s to %s: %s", source.text, destination.text, strerror(errno));
    while (oq_path_up(&source) && strlen(source.text) > strlen(from) && rmdir(source.text) == 0)
        continue;
    return OQ_OK;
}

/* Moves the first `count` names, except the report. `moved` counts those that are dealt with. */
static oq_status move_files(const char *from, const char *to, const json_t *names, size_t count, size_t *moved,
                            oq_error *err) {
    for (*moved = 0; *moved < count; ++*moved)
        if (strcmp(name_at(names, *moved), OQ_REPORT_NAME) != 0)
            OQ_TRY(move_file(from, to, name_at(names, *moved), err));
    return OQ_OK;
}

oq_status oq_swap_files(const char *staging, const char *target, const char *workspace, json_t *old_files,
                        json_t *new_files, oq_error *err) {
    oq_path old, report, saved_report, interim_report;
    OQ_TRY(oq_path_join(&old, workspace, "old", err));
    OQ_TRY(oq_path_join(&report, target, OQ_REPORT_NAME, err));
    OQ_TRY(oq_path_join(&saved_report, old.text, OQ_REPORT_NAME, err));
    OQ_TRY(oq_path_join(&interim_report, workspace, OQ_REPORT_NAME, err));
    bool had_report = oq_names_include(old_files, OQ_REPORT_NAME);
    OQ_TRY(oq_make_directories(old.text, err));
    if (had_report)
        OQ_TRY(oq_copy_file(report.text, saved_report.text, err));
    OQ_TRY(oq_write_interim_report(interim_report.text, old_files, new_files, err));
    OQ_TRY(move_file(workspace, target, OQ_REPORT_NAME, err));

    size_t moved_out, moved_in = 0, moved_back;
    oq_status status = move_files(target, old.text, old_files, json_array_size(old_files), &moved_out, err);
    if (status == OQ_OK)
        status = move_files(staging, target, new_files, json_array_size(new_files), &moved_in, err);
    if (status == OQ_OK)
        status = move_file(staging, target, OQ_REPORT_NAME, err);
    if (status == OQ_OK)
        return OQ_OK;

    oq_error ignored;
    bool restored = move_files(target, staging, new_files, moved_in, &moved_back, &ignored) == OQ_OK &&
                    move_files(old.text, target, old_files, moved_out, &moved_back, &ignored) == OQ_OK &&
                    (had_report ? rename(saved_report.text, report.text) : unlink(report.text)) == 0;
    return restored ? status : OQ_FAIL(err, status, "%s; %s is left incomplete", err->message, target);
}

/* What stops a move within one directory's tree is the thing in the way, such as a mounted or immutable file. */
static oq_status move(const char *from, const char *to, oq_error *err) {
    if (rename(from, to) == 0)
        return OQ_OK;
    return OQ_FAIL(err, OQ_ERR_INPUT, "cannot put the new %s in place: %s", to, strerror(errno));
}

static oq_status claim(const oq_target *target, const char *workspace, oq_error *err) {
    oq_path interim;
    OQ_TRY(oq_path_join(&interim, workspace, OQ_REPORT_NAME, err));
    json_t *files = json_pack("[s]", OQ_GGUF_FILE), *none = json_array();
    oq_status status = oq_write_interim_report(interim.text, none, files, err);
    json_decref(files);
    json_decref(none);
    return status == OQ_OK ? move(interim.text, target->report.text, err) : status;
}

oq_status oq_swap_single_file(const char *staging, const oq_target *target, const char *workspace, oq_error *err) {
    const char *file = target->path.text, *report = target->report.text;
    oq_path new_file, new_report, old_file, old_report;
    OQ_TRY(oq_path_join(&new_file, staging, OQ_GGUF_FILE, err));
    OQ_TRY(oq_path_join(&new_report, staging, OQ_REPORT_NAME, err));
    OQ_TRY(oq_path_join(&old_file, workspace, "old-file", err));
    OQ_TRY(oq_path_join(&old_report, workspace, "old-report", err));
    if (!oq_is_file(new_file.text))
        return OQ_FAIL(err, OQ_ERR_IO, "the new output in %s lacks " OQ_GGUF_FILE, staging);
    struct stat old;
    bool had_file = stat(file, &old) == 0, had_report = oq_is_file(report);
    bool kept_file = had_file && link(file, old_file.text) == 0;
    /* Who may read the file was the user's choice, so it carries over where the filesystem allows. */
    if (had_file && chown(new_file.text, (uid_t)-1, old.st_gid) != 0)
        old.st_mode &= ~(mode_t)S_IRWXG;
    if (had_file)
        chmod(new_file.text, old.st_mode & 0777);
    if (had_report)
        OQ_TRY(oq_copy_file(report, old_report.text, err));
    OQ_TRY(claim(target, workspace, err));

    oq_status status = move(new_file.text, file, err);
    bool restored = true;
    if (status == OQ_OK) {
        status = move(new_report.text, report, err);
        if (status == OQ_OK)
            return OQ_OK;
        restored = had_file == kept_file && rename(file, new_file.text) == 0 &&
                   (!had_file || rename(old_file.text, file) == 0);
    }
    restored = restored && (had_report ? rename(old_report.text, report) : unlink(report)) == 0;
    return restored ? status : OQ_FAIL(err, OQ_ERR_IO, "%s; %s is left without its report", err->message, file);
}
