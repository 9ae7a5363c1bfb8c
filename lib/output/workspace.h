/* A hidden directory that one run holds at a time. The system drops the hold when the run dies. */
#ifndef OQ_OUTPUT_WORKSPACE_H
#define OQ_OUTPUT_WORKSPACE_H

#include "lib/io/files.h"

#define OQ_PROGRESS_NAME "progress"

typedef struct {
    oq_path path, progress; /* the second is a directory in it that the next holder inherits */
    int lock;
    bool held;
} oq_workspace;

/* Creates the directory, or empties one that nobody holds, but for its progress. `output` is for the message. */
oq_status oq_workspace_take(oq_workspace *workspace, const char *path, const char *output, oq_error *err);

/* Removes it with all that it holds. Does nothing unless it was taken. */
void oq_workspace_remove(oq_workspace *workspace);

/* The same, but if there is any progress, that stays. */
void oq_workspace_leave(oq_workspace *workspace);

/* Like rm -rf. */
bool oq_remove_tree(const char *path);

#endif
