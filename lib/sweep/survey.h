/* What earlier commands have left in a sweep's directory, and what may be done with it. */
#ifndef OQ_SWEEP_SURVEY_H
#define OQ_SWEEP_SURVEY_H

#include "lib/sweep/job.h"

/* Sets the point's `course` and `record`. Refuses if it would replace finished work that it was not asked to. Writes
 * nothing. */
oq_status oq_survey_point(oq_sweep_job *sweep, oq_point *point, oq_error *err);

/* Adds to `earlier` the points that this command does not list, if their scores compare with its own. */
oq_status oq_find_earlier_points(oq_sweep_job *sweep, oq_error *err);

/* Once the directory is held: stores what the survey found, and clears the way for a repair. */
oq_status oq_settle_point(oq_sweep_job *sweep, oq_point *point, oq_error *err);

/* Gives the point's card its scores, and stores its record. */
oq_status oq_remember_point(oq_sweep_job *sweep, const oq_point *point, oq_error *err);

#endif
