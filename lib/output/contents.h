/* Which files in an output directory omniq wrote, and so may replace. */
#ifndef OQ_OUTPUT_CONTENTS_H
#define OQ_OUTPUT_CONTENTS_H

#include <jansson.h>

#include "lib/output/paths.h"

typedef struct {
    json_t *ours;    /* an array of relative paths, none of which passes through a link */
    bool has_others; /* there is more, which must stay where it is */
} oq_contents;

/* Refuses an output that is the model directory, contains it or lies inside it. */
oq_status oq_check_apart(const oq_target *target, const char *output, const char *model, oq_error *err);

/* Refuses an output that may not be written. `contents->ours` is to be released even then, and is empty
 * for an output that is a file. */
oq_status oq_examine_target(const oq_target *target, const char *output, bool overwrite, oq_contents *contents,
                            oq_error *err);

/* Every file under `directory`, as `ours`. It too is to be released even on failure. */
oq_status oq_list_files(const char *directory, oq_contents *contents, oq_error *err);

/* NULL unless the file is a report of ours. */
json_t *oq_read_own_report(const char *path);

bool oq_names_include(const json_t *names, const char *name);

/* Writes a report that claims these files and marks the output as unfinished. */
oq_status oq_write_interim_report(const char *path, json_t *old_files, json_t *new_files, oq_error *err);

#endif
