/* One calibration, from its options to its report. */
#ifndef OQ_CALIBRATE_JOB_H
#define OQ_CALIBRATE_JOB_H

#include "lib/calibrate/method.h"
#include "lib/eval/score.h"
#include "lib/formats/export.h"
#include "lib/output/staging.h"

/* What calibrations of one model on one text have in common. Start from {0}; the first job fills it in. */
typedef struct {
    oq_device *device;
    oq_path model_directory;
    oq_corpus corpus;
    bool weights_checked;
    uint32_t weights_crc32;
    json_t *notes;             /* on all of these */
    oq_shared_targets targets; /* if the caller opens them */
    oq_samples sampled;        /* of the last job that sampled any, */
    uint32_t sampled_key;      /* or 0 */
} oq_shared_work;

/* Start from {0} and the first three. Do not move it once prepared, and free it after a failure too. */
typedef struct {
    const oq_calibrate_options *options;
    const oq_progress *caller;
    oq_shared_work *shared;

    oq_progress progress; /* passes everything on, and collects the `notes` */
    oq_progress sharing;  /* the same, for work that later jobs will not repeat */
    json_t *notes;
    double started;
    oq_timing timing;

    oq_device *device;
    oq_checkpoint source;
    oq_settings settings;
    oq_samples samples;
    json_t *identity;
    bool may_check_late, is_unconfirmed; /* the caller may set the first; see checking.h */
    oq_background checking;
    _Atomic bool stops_checking;
    uint32_t checked_crc32; /* the checking thread's own, until it ends */
    oq_export export;
    oq_state state;
    size_t host_room;
    oq_footprint peak;
    oq_verdict verdict;

    oq_output *output; /* on rank 0 */
    oq_resume resume;
    oq_block_writer writer;
    oq_reference_outputs source_outputs; /* for the held-out windows, from the block loop to the scoring */
    json_t *blocks, *scores, *report;
} oq_job;

/* Of this rank's held-out windows, against the source. */
oq_score_job oq_job_scoring(const oq_job *job, const oq_checkpoint *written);

void oq_job_free(oq_job *job);
void oq_shared_work_free(oq_shared_work *shared);

#endif
