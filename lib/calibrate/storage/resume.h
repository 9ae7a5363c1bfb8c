/* Keeps each finished block on disk, and takes up what an interrupted run has left. Rank 0 writes; all ranks read. */
#ifndef OQ_CALIBRATE_STORAGE_RESUME_H
#define OQ_CALIBRATE_STORAGE_RESUME_H

#include "lib/io/json.h"
#include "lib/run/runner.h"

/* Start from {0}. */
typedef struct {
    oq_team *team;
    const oq_progress *progress;
    oq_path directory;
    json_t *run; /* what run.json holds */
    bool run_is_saved;
    bool is_provisional; /* the identity is, so no saved block counts yet */
    uint32_t identity, previous;
    size_t found, resumed; /* blocks */
} oq_resume;

/* Says how `earlier` differs from `now`, as in "another --wbits (4, now 3)". False if it does not. */
bool oq_name_difference(const json_t *earlier, json_t *now, oq_error *difference);

/* Refuses progress with another identity, or with `overwrite` discards it. Only rank 0 need give the directory. */
oq_status oq_resume_open(oq_resume *resume, const char *directory, json_t *identity, size_t blocks, bool overwrite,
                         oq_error *err);
void oq_resume_close(oq_resume *resume);

/* Refuses the same without `overwrite`, and writes nothing. */
oq_status oq_resume_check(const char *directory, json_t *identity, size_t blocks, oq_error *err);

size_t oq_count_saved_blocks(const char *directory, size_t blocks);

/* Replaces a provisional identity, in the blocks that have been saved under it too. */
oq_status oq_resume_confirm(oq_resume *resume, json_t *identity, size_t blocks, oq_error *err);

/* Whether there is a block for the next run to take up. */
bool oq_has_progress(const oq_resume *resume);

/* The widths that the interrupted run chose, or NULL; and those of this one, which must be set before any block. */
json_t *oq_resumed_widths(const oq_resume *resume);
oq_status oq_resume_set_widths(oq_resume *resume, json_t *widths, oq_error *err);

/* For each block in turn. If the selected one was saved, and is sound, gives its entry in the report; otherwise NULL.
 */
oq_status oq_find_finished_block(oq_resume *resume, const oq_runner *runner, json_t **result, oq_error *err);

/* Follows on rank 0 for one that was not found. `record` is on the host. */
oq_status oq_keep_finished_block(oq_resume *resume, const oq_block *block, const void *record, const json_t *result,
                                 oq_error *err);

#endif
