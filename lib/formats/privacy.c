#include "lib/formats/privacy.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* What a folder on the way to a path is called, since even its last name is private. */
#define FOLDER "..."

static size_t without_final_slashes(const char *path, size_t length) {
    while (length && path[length - 1] == '/')
        length--;
    return length;
}

json_t *oq_last_name(const char *path) {
    size_t length;
    const char *start = oq_path_last_name(path, &length);
    char *name = strndup(start, length);
    json_t *text = name ? oq_json_text(name) : NULL;
    free(name);
    return text;
}

json_t *oq_last_names(const json_t *paths) {
    json_t *names = json_array();
    for (size_t i = 0; i < json_array_size(paths); i++)
        if (json_is_string(json_array_get(paths, i)))
            json_array_append_new(names, oq_last_name(json_string_value(json_array_get(paths, i))));
    return names;
}

static void add_spelling(json_t *paths, const char *spelling, json_t *name) {
    json_t *text = oq_json_text(spelling); /* as a message in JSON spells it */
    char *path = text ? strdup(json_string_value(text)) : NULL;
    for (bool whole = true; path; whole = false) {
        path[without_final_slashes(path, strlen(path))] = 0;
        if (*path && (whole || !json_object_get(paths, path)))
            json_object_set_new(paths, path, whole ? json_incref(name) : json_string(FOLDER));
        char *slash = strrchr(path, '/');
        if (!slash)
            break;
        *slash = 0;
    }
    free(path);
    json_decref(text);
}

void oq_add_private_path(json_t *paths, const char *path, const char *name) {
    oq_path real;
    if (!path)
        return;
    json_t *shown = name ? oq_json_text(name) : oq_last_name(path);
    add_spelling(paths, path, shown);
    if (realpath(path, real.text))
        add_spelling(paths, real.text, shown);
    json_decref(shown);
}

/* The length of the longest listed path that the text starts with. One without a slash could be an ordinary word. */
static size_t match_path(const char *text, json_t *paths, const char **name) {
    size_t longest = 0;
    const char *path;
    json_t *shown;
    json_object_foreach(paths, path, shown) {
        size_t length = strlen(path);
        if (length > longest && strncmp(text, path, length) == 0 && !isalnum((unsigned char)text[length]) &&
            memchr(text, '/', length + 1)) {
            longest = length;
            *name = json_string_value(shown);
        }
    }
    return longest;
}

/* Prints the last name of the path that the text starts with, if it does, and gives the path's length. */
static size_t print_last_name(FILE *out, const char *text, json_t *paths) {
    const char *name = "";
    size_t known = match_path(text, paths, &name), end = known + strcspn(text + known, " \n");
    const char *slash = memrchr(text + known, '/', without_final_slashes(text + known, end - known));
    if (known && !slash) {
        fputs(name, out);
        return known + strspn(text + known, "/");
    }
    if (!slash || (!known && (*text != '/' || slash == text)))
        return 0;
    return (size_t)(slash + 1 - text);
}

json_t *oq_public_text(const char *message, json_t *paths) {
    char *text = NULL;
    size_t size;
    FILE *out = open_memstream(&text, &size);
    for (const char *at = message; out && *at;) {
        size_t length = at == message || strchr(" \n'\"`(=[", at[-1]) ? print_last_name(out, at, paths) : 0;
        if (!length)
            fputc(*at, out);
        at += length ? length : 1;
    }
    json_t *result = out && fclose(out) == 0 ? oq_json_text(text) : NULL;
    free(text);
    return result;
}

static bool is_left_alone(const char *key) {
    static const char *const keys[] = {"text_field",   "revision", "ignore",  "hub_name",
                                       "adapter_base", "files",    "command", "load"};
    for (size_t i = 0; i < OQ_COUNT(keys); i++)
        if (strcmp(key, keys[i]) == 0)
            return true;
    return false;
}

json_t *oq_public_json(json_t *value, json_t *paths) {
    if (json_is_string(value))
        return oq_public_text(json_string_value(value), paths);
    json_t *copy = json_copy(value), *item;
    const char *key;
    int failed = 0;
    for (size_t i = 0; i < json_array_size(value); i++)
        failed |= json_array_set_new(copy, i, oq_public_json(json_array_get(value, i), paths));
    json_object_foreach(value, key, item) {
        if (!is_left_alone(key))
            failed |= json_object_set_new(copy, key, oq_public_json(item, paths));
    }
    return oq_json_unless(failed, copy);
}

json_t *oq_public_report(json_t *report, const oq_origin *origin, json_t *paths) {
    const json_t *files = json_object_get(json_object_get(report, "calibration"), "files");
    oq_add_private_path(paths, json_string_value(json_object_get(report, "model")), oq_origin_title(origin));
    for (size_t i = 0; i < json_array_size(files); i++)
        oq_add_private_path(paths, json_string_value(json_array_get(files, i)), NULL);
    json_t *copy = oq_public_json(report, paths);
    if (json_object_set_new(copy, "model", json_string(oq_origin_title(origin))) == 0 &&
        (!files || json_object_set_new(json_object_get(copy, "calibration"), "files", oq_last_names(files)) == 0))
        return copy;
    json_decref(copy);
    return NULL;
}
