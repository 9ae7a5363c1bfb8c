/* All that decides a calibration's weights, so that work is never mixed with that of another. */
#ifndef OQ_CALIBRATE_IDENTITY_H
#define OQ_CALIBRATE_IDENTITY_H

#include "lib/calibrate/job.h"

/* An object whose keys name things as users know them, with causes before their effects. NULL without memory. */
json_t *oq_job_identity(const oq_job *job);

/* Refuses unless rank 0's `identity` is the same as this rank's. NULL means that memory ran out. */
oq_status oq_check_ranks_agree(oq_team *team, json_t *identity, oq_error *err);

/* The job's identity and all else that decides the output's files, and a checksum of that. */
json_t *oq_output_identity(const oq_job *job);
uint32_t oq_job_fingerprint(const oq_job *job);

#endif
