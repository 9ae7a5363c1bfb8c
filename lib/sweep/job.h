/* One sweep: first all its points are planned, and then those that are missing are computed. */
#ifndef OQ_SWEEP_JOB_H
#define OQ_SWEEP_JOB_H

#include "lib/calibrate/calibrate.h"
#include "lib/formats/context.h"
#include "lib/ranks/watch.h"
#include "lib/sweep/record.h"

typedef struct {
    const oq_sweep_options *options;
    const oq_progress *caller;
    oq_progress progress; /* names the point in each stage, and passes each remark on once */
    oq_progress noting;   /* the same, and keeps in `notes` the remarks that are no one point's */
    json_t *remarks, *notes;
    oq_watch watch;
    char doing[96];
    double started, original_bytes;

    oq_sweep_directory directory;
    oq_points points, earlier;
    json_t *calib, *text; /* arrays of the paths as typed */
    oq_scored_text text_names;
    char title[256];        /* the model's name in what is published */
    oq_path base_directory; /* the model's, or an adapter's base's */
    size_t n_blocks;
    oq_context context; /* of the points, if their format shortens it */
    oq_shared_work shared;
    oq_checkpoint reference;
    oq_windows scored; /* none, without --text */
    uint32_t scoring;  /* a checksum of those */
    size_t host_room;
    oq_reference_outputs reference_outputs;
} oq_sweep_job;

#endif
