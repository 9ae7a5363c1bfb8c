/* The ways in which finished files take the place of an output. */
#ifndef OQ_OUTPUT_SWAP_H
#define OQ_OUTPUT_SWAP_H

#include "lib/output/contents.h"

/* False for a directory that has to stay itself: a mount point, the working directory, another user's, or one whose
 * parent cannot be written. */
bool oq_can_swap_whole(const char *target);

/* One atomic step, after which any old output is at `staging`. False, with nothing moved, if the filesystem cannot. */
bool oq_swap_whole(const char *staging, const char *target);

/* Refuses if one of `new_files` would take the place of something in `target` that is not among `old_files`. */
oq_status oq_check_no_clash(const char *target, const json_t *old_files, const json_t *new_files, oq_error *err);

/* Moves the old files out to `workspace` and the new ones in, undoing it all on failure. Meanwhile an interim report
 * claims both sets, so that if the process dies, the next run knows what it may remove. */
oq_status oq_swap_files(const char *staging, const char *target, const char *workspace, json_t *old_files,
                        json_t *new_files, oq_error *err);

/* Moves a GGUF file and its report out of `staging`, and on failure puts all back as it was. The file is replaced in
 * one step. Meanwhile an interim report claims it, so that if the process dies, the next run may replace it. */
oq_status oq_swap_single_file(const char *staging, const oq_target *target, const char *workspace, oq_error *err);

#endif
