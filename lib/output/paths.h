/* Where an output really is, however it was spelled. */
#ifndef OQ_OUTPUT_PATHS_H
#define OQ_OUTPUT_PATHS_H

#include "lib/io/files.h"

/* Every output holds this report, with an integer `format_version` and `files`, the relative paths of all that was
 * written, itself included. Overwriting replaces those files and no others. */
#define OQ_REPORT_NAME "omniq-report.json"

/* An output that ends in .gguf, in any case, is that file itself. It is staged like any other, and then only
 * model.gguf and the report, which must list it, are moved. */
bool oq_output_is_file(const char *output);

/* Where the report ends up: in the directory, or beside the file as OUT.omniq-report.json. */
oq_status oq_output_report_path(const char *output, oq_path *report, oq_error *err);

/* Absolute paths without links, "." or "..". */
typedef struct {
    oq_path path;
    bool is_file; /* and then the last part of the path is as it was given, even if it is a link */
    oq_path report;
    oq_path existing; /* the output if it is a directory, or else its nearest ancestor that exists */
    oq_path beside;   /* the two places where a run may keep its work */
    oq_path inside;
} oq_target;

#define OQ_WORKSPACE_NAME ".omniq-staging"

/* Refuses an output that is not, and cannot become, a directory, or a file in one. */
oq_status oq_target_resolve(const char *output, oq_target *target, oq_error *err);

/* Drops the last part of an absolute path. False if it was the root. */
bool oq_path_up(oq_path *path);

/* True if `path` exists and is `directory` or lies under it. Goes by identity, so links and mounts cannot hide it. */
bool oq_lies_within(const char *path, const char *directory);

bool oq_can_write_in(const char *directory);

#endif
