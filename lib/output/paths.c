#include "lib/output/paths.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

_Static_assert(sizeof(oq_path) >= PATH_MAX, "realpath fills an oq_path");

bool oq_output_is_file(const char *output) {
    const char *extension = strrchr(output, '.');
    return extension && strcasecmp(extension, ".gguf") == 0;
}

static oq_status report_path(const char *output, bool is_file, oq_path *report, oq_error *err) {
    return is_file ? oq_path_format(report, err, "%s." OQ_REPORT_NAME, output)
                   : oq_path_join(report, output, OQ_REPORT_NAME, err);
}

oq_status oq_output_report_path(const char *output, oq_path *report, oq_error *err) {
    return report_path(output, oq_output_is_file(output), report, err);
}

bool oq_path_up(oq_path *path) {
    char *slash = strrchr(path->text, '/');
    if (!slash || slash[1] == '\0')
        return false;
    slash[slash == path->text] = '\0';
    return true;
}

static oq_status descend(oq_path *path, const char *part, size_t length, const char *output, oq_error *err) {
    oq_path next;
    struct stat info;
    bool in_file_output = oq_output_is_file(output), is_file = in_file_output && !part[length];
    if (length + (is_file ? strlen("." OQ_REPORT_NAME) : 0) > NAME_MAX)
        return OQ_FAIL(err, OQ_ERR_INPUT, "the output %.300s has too long a name; choose a shorter one", output);
    OQ_TRY(oq_path_format(&next, err, "%s%s%.*s", path->text, path->text[1] ? "/" : "", (int)length, part));
    if (is_file || (lstat(next.text, &info) != 0 && errno == ENOENT)) {
        *path = next;
        return OQ_OK;
    }
    if (!realpath(next.text, path->text))
        return OQ_FAIL(err, OQ_ERR_INPUT, "cannot write the output %s: %s: %s; choose another", output, next.text,
                       errno == ENOENT ? "a link to nothing" : strerror(errno));
    if (!oq_is_directory(path->text))
        return OQ_FAIL(err, OQ_ERR_INPUT, "the output %s must be %sa directory, but %s is a file; choose another",
                       output, in_file_output ? "in " : "", next.text);
    return OQ_OK;
}

oq_status oq_target_resolve(const char *output, oq_target *target, oq_error *err) {
    oq_path *path = &target->path;
    if (*output == '\0')
        return OQ_FAIL(err, OQ_ERR_INPUT, "the output's name is empty; name a directory");
    if (!realpath(*output == '/' ? "/" : ".", path->text))
        return OQ_FAIL(err, OQ_ERR_INPUT, "cannot find the current directory: %s", strerror(errno));
    for (const char *part = output + strspn(output, "/"); *part; part += strspn(part, "/")) {
        size_t length = strcspn(part, "/");
        if (length == 2 && strncmp(part, "..", 2) == 0)
            oq_path_up(path);
        else if (length != 1 || *part != '.')
            OQ_TRY(descend(path, part, length, output, err));
        part += length;
    }
    target->is_file = oq_output_is_file(output);
    OQ_TRY(report_path(path->text, target->is_file, &target->report, err));
    target->existing = *path;
    while (!oq_is_directory(target->existing.text) && oq_path_up(&target->existing))
        continue;
    const char *name = strrchr(path->text, '/') + 1;
    OQ_TRY(oq_path_format(&target->beside, err, "%.*s.%.200s" OQ_WORKSPACE_NAME, (int)(name - path->text), path->text,
                          name));
    return oq_path_join(&target->inside, path->text, OQ_WORKSPACE_NAME, err);
}

bool oq_lies_within(const char *path, const char *directory) {
    oq_path ancestor;
    struct stat wanted, found;
    if (stat(directory, &wanted) != 0 || !realpath(path, ancestor.text))
        return false;
    do {
        if (stat(ancestor.text, &found) == 0 && found.st_dev == wanted.st_dev && found.st_ino == wanted.st_ino)
            return true;
    } while (oq_path_up(&ancestor));
    return false;
}

bool oq_can_write_in(const char *directory) {
    return faccessat(AT_FDCWD, directory, W_OK | X_OK, AT_EACCESS) == 0;
}
