#include "lib/output/single_file.h"

#include <errno.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lib/io/gguf.h"
#include "lib/output/contents.h"
#include "lib/output/staging.h"

oq_status oq_examine_file_target(const oq_target *target, const char *output, bool overwrite, oq_error *err) {
    struct stat file, beside;
    bool has_file = lstat(target->path.text, &file) == 0, has_report = lstat(target->report.text, &beside) == 0;
    if (has_file && !S_ISREG(file.st_mode))
        return OQ_FAIL(err, OQ_ERR_INPUT, "the output %s must be a file, but it is %s; choose another", output,
                       S_ISDIR(file.st_mode)   ? "a directory"
                       : S_ISLNK(file.st_mode) ? "a link"
                                               : "a pipe or a device");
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
