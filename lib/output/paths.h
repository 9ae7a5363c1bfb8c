/* Where an output really is, however it was spelled. */
#ifndef OQ_OUTPUT_PATHS_H
#define OQ_OUTPUT_PATHS_H

#include "lib/io/files.h"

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
