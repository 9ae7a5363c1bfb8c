/* The calibrations that a sweep consists of, and the command line of each. */
#ifndef OQ_SWEEP_POINTS_H
#define OQ_SWEEP_POINTS_H

#include "lib/io/json.h"
#include "lib/omniq.h"

typedef enum {
    OQ_COMPUTE, /* nothing finished lies in its place */
    OQ_KEEP,    /* its files are there, though they may need scoring */
    OQ_REPAIR,
    OQ_REPLACE,
} oq_course;

typedef struct {
    oq_calibrate_options options; /* without an output */
    bool is_baseline;             /* plain rounding that was not asked for: it is scored, and not kept */
    bool is_earlier;              /* not in this command's lists; it has only a name, a record and an entry */

    /* Known once it has been checked. */
    char name[64];
    json_t *identity;     /* of its files */
    size_t polish_steps;  /* which that does not always tell */
    json_t *job_identity; /* of its saved blocks */
    uint32_t targets_key;
    double work;
    uint64_t output_bytes, scratch_bytes;
    json_t *entry; /* in the results */

    oq_course course;
    json_t *record; /* NULL, or what is stored of it */
    bool is_finished;
    size_t rank;
} oq_point;

typedef struct {
    oq_point *items;
    size_t count;
} oq_points;

/* Every combination of the lists, and then the baselines. Free them after a failure too. */
oq_status oq_list_points(const oq_sweep_options *options, oq_points *points, oq_error *err);
void oq_point_free(oq_point *point);
void oq_points_free(oq_points *points);

/* The flags that tell a point from the others, for a message. */
oq_error oq_describe_point(const oq_point *point);

/* The omniq-calibrate command that writes the same files to a directory of the point's name. NULL without memory. */
json_t *oq_point_command(const oq_point *point);

/* Such a command with another model and another array of --calib files. NULL if it is no text. */
json_t *oq_command_with_inputs(const json_t *command, const char *model, const json_t *calib);

#endif
