/* Paths, and what they lead to. */
#ifndef OQ_IO_PATH_H
#define OQ_IO_PATH_H

#include <stdbool.h>

#include "lib/status.h"

typedef struct {
    char text[4096];
} oq_path;

oq_status oq_path_format(oq_path *path, oq_error *err, const char *format, ...) __attribute__((format(printf, 3, 4)));
oq_status oq_path_join(oq_path *path, const char *directory, const char *name, oq_error *err);

/* True for a relative path that cannot leave its directory. Names from indexes and listings must pass this. */
bool oq_path_stays_inside(const char *name);

/* The last name in a path, without final slashes. */
const char *oq_path_last_name(const char *path, size_t *length);

/* Both follow symbolic links. */
bool oq_is_file(const char *path);
bool oq_is_directory(const char *path);
bool oq_directory_has(const char *directory, const char *name);

/* Visits the entries of `directory`/`prefix` in alphabetical order, until one fails. `prefix` is empty, or a
 * subdirectory with its final slash, and begins each name. */
typedef oq_status oq_entry_visitor(void *context, const char *name, oq_error *err);
oq_status oq_each_entry(const char *directory, const char *prefix, oq_entry_visitor *visit, void *context,
                        oq_error *err);

/* open(2), with O_CLOEXEC and the mode 0666. A signal does not make it fail. */
int oq_open(const char *path, int flags);

#endif
