/* An output that is one GGUF file, with its report beside it. */
#ifndef OQ_OUTPUT_SINGLE_FILE_H
#define OQ_OUTPUT_SINGLE_FILE_H

#include "lib/output/paths.h"

/* Refuses unless each of the two is absent, or is omniq's and may be replaced. */
oq_status oq_examine_file_target(const oq_target *target, const char *output, bool overwrite, oq_error *err);

/* Moves the two out of `staging`, and on failure puts all back as it was. The file is replaced in one step. Meanwhile
 * an interim report claims it, so that if the process dies, the next run may replace it. */
oq_status oq_swap_single_file(const char *staging, const oq_target *target, const char *workspace, oq_error *err);

#endif
