/* An output that appears whole or not at all: a directory is filled under a hidden name, then moved into place. */
#ifndef OQ_OUTPUT_STAGING_H
#define OQ_OUTPUT_STAGING_H

#include <stdbool.h>
#include <stdint.h>

#include "lib/output/paths.h"

typedef struct oq_output oq_output;

/* Refuses, with OQ_ERR_INPUT, an output that cannot be written or would harm the model, one of the `inputs` or
 * anything else that omniq did not write. Writes nothing. `model_directory` may be NULL. */
oq_status oq_output_check(const char *output, const char *model_directory, const char *const *inputs, size_t n_inputs,
                          bool overwrite, oq_error *err);

/* Refuses, with OQ_ERR_INPUT, if fewer than `bytes` are free. An old output stays until the new one is whole, so its
 * size does not count as free; an earlier run's progress does. */
oq_status oq_output_check_space(const char *output, uint64_t bytes, oq_error *err);

/* Creates missing parents and an empty staging directory. Refuses, with OQ_ERR_INPUT, while another run is writing
 * the same output, and clears what a killed one left, but for its progress. */
oq_status oq_output_begin(const char *output, bool overwrite, oq_output **result, oq_error *err);

/* The directory to fill. */
const char *oq_output_staging(const oq_output *output);

/* A directory, which need not exist yet, whose files outlast any run that does not commit. A commit removes it only if
 * the run has asked for it or overwrites, so that an export spares the blocks of an interrupted calibration. */
const char *oq_output_progress(oq_output *output);

/* Where an earlier run would have left that directory. Writes nothing. */
oq_status oq_output_find_progress(const char *output, oq_path *progress, oq_error *err);

/* The staging directory must hold the report, and no input may have changed. If something that omniq did not write is
 * now in the way, this is OQ_ERR_INPUT, and the finished files are kept under a new name that the message gives. */
oq_status oq_output_commit(oq_output *output, oq_error *err);

/* Frees. Without a commit, removes the staging directory and, unless there is progress, the parents that begin created.
 * NULL is fine. */
void oq_output_close(oq_output *output);

#endif
