/* A sweep's directory: a checkpoint for each point, and in a hidden folder what is known about each. */
#ifndef OQ_SWEEP_DIRECTORY_H
#define OQ_SWEEP_DIRECTORY_H

#include "lib/output/workspace.h"
#include "lib/sweep/points.h"

/* Start from {0}. */
typedef struct {
    const char *path;
    oq_path records;
    oq_workspace workspace; /* keeps a second sweep out */
} oq_sweep_directory;

/* Refuses one that has something else in it, or that is not apart from the model. `model_directory` may be NULL. Writes
 * nothing. */
oq_status oq_sweep_directory_check(oq_sweep_directory *directory, const char *path, const char *model_directory,
                                   oq_error *err);

oq_status oq_sweep_directory_take(oq_sweep_directory *directory, oq_error *err);
void oq_sweep_directory_leave(oq_sweep_directory *directory);

oq_status oq_point_path(const oq_sweep_directory *directory, const oq_point *point, oq_path *path, oq_error *err);

/* What an earlier sweep left of a point. Each is NULL unless it still holds. */
typedef struct {
    json_t *report, *command; /* of the run that wrote the files; the report names its release */
    json_t *scores;
} oq_point_record;

/* `scoring` is a checksum of what the points are scored on. */
oq_point_record oq_recall_point(const oq_sweep_directory *directory, const oq_point *point, uint32_t scoring);
oq_status oq_remember_point(const oq_sweep_directory *directory, const oq_point *point, uint32_t scoring,
                            oq_point_record record, oq_error *err);
oq_status oq_forget_point(const oq_sweep_directory *directory, const oq_point *point, oq_error *err);
void oq_point_record_free(oq_point_record *record);

/* That of the checkpoint which lies where the point's will, or NULL. */
json_t *oq_earlier_identity(const oq_sweep_directory *directory, const oq_point *point);

#endif
