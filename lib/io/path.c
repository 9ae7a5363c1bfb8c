#include "lib/io/path.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

oq_status oq_path_format(oq_path *path, oq_error *err, const char *format, ...) {
    oq_path fresh; /* the arguments may point into path */
    va_list args;
    va_start(args, format);
    int length = vsnprintf(fresh.text, sizeof fresh.text, format, args);
    va_end(args);
    if (length < 0 || (size_t)length >= sizeof fresh.text)
        return OQ_FAIL(err, OQ_ERR_INPUT, "the path %.200s... is too long", fresh.text);
    memcpy(path->text, fresh.text, (size_t)length + 1);
    return OQ_OK;
}

oq_status oq_path_join(oq_path *path, const char *directory, const char *name, oq_error *err) {
    size_t length = strlen(directory);
    return oq_path_format(path, err, "%s%s%s", directory, length && directory[length - 1] == '/' ? "" : "/", name);
}

bool oq_path_stays_inside(const char *name) {
    if (name[0] == '\0' || name[0] == '/')
        return false;
    for (const char *part = name; *part; part += strspn(part, "/")) {
        size_t length = strcspn(part, "/");
        if (length == 2 && strncmp(part, "..", 2) == 0)
            return false;
        part += length;
    }
    return true;
}

const char *oq_path_last_name(const char *path, size_t *length) {
    size_t end = strlen(path), start;
    while (end && path[end - 1] == '/')
        end--;
    for (start = end; start && path[start - 1] != '/';)
        start--;
    *length = end - start;
    return path + start;
}

bool oq_is_file(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 && S_ISREG(info.st_mode);
}

bool oq_is_directory(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 && S_ISDIR(info.st_mode);
}

bool oq_directory_has(const char *directory, const char *name) {
    oq_path path;
    oq_error ignored;
    return oq_path_join(&path, directory, name, &ignored) == OQ_OK && oq_is_file(path.text);
}

oq_status oq_each_entry(const char *directory, const char *prefix, oq_entry_visitor *visit, void *context,
                        oq_error *err) {
    oq_path folder, name;
    OQ_TRY(oq_path_join(&folder, directory, prefix, err));
    struct dirent **entries;
    int count = scandir(folder.text, &entries, NULL, alphasort);
    if (count < 0)
        return OQ_FAIL(err, OQ_ERR_INPUT, "cannot list %s: %s", folder.text, strerror(errno));
    oq_status status = OQ_OK;
    for (int i = 0; i < count; i++) {
        const char *entry = entries[i]->d_name;
        if (status == OQ_OK && strcmp(entry, ".") != 0 && strcmp(entry, "..") != 0) {
            status = oq_path_format(&name, err, "%s%s", prefix, entry);
            status = status == OQ_OK ? visit(context, name.text, err) : status;
        }
        free(entries[i]);
    }
    free(entries);
    return status;
}

int oq_open(const char *path, int flags) {
    return (int)TEMP_FAILURE_RETRY(open(path, flags | O_CLOEXEC, 0666));
}
