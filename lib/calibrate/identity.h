/* All that decides a calibration's weights, so that work is never mixed with that of another. */
#ifndef OQ_CALIBRATE_IDENTITY_H
#define OQ_CALIBRATE_IDENTITY_H

#include "lib/calibrate/job.h"

/* An object whose keys name things as users know them, with causes before their effects. NULL without memory. */
json_t *oq_job_identity(const oq_job *job);

/* Says how `earlier` differs from `now`, as in "another --wbits (4, now 3)". False if it does not. */
bool oq_name_difference(const json_t *earlier, json_t *now, oq_error *difference);

/* The same for all that decides the output's files. */
uint32_t oq_job_fingerprint(const oq_job *job);

#endif
