/* One calibration, from its options to its report. */
#ifndef OQ_CALIBRATE_JOB_H
#define OQ_CALIBRATE_JOB_H

#include "lib/calibrate/finish.h"
#include "lib/formats/export.h"
#include "lib/output/staging.h"

typedef struct {
    const oq_calibrate_options *options;
    const oq_progress *progress;
    double started;

    oq_device *device;
    oq_checkpoint source;
    uint32_t weights_crc32;
    oq_settings settings;
    oq_samples samples;
    oq_export export;
    oq_workbench bench;
    oq_footprint peak;
    oq_verdict verdict;

    oq_output *output;
    json_t *blocks, *scores, *report;
} oq_job;

#endif
