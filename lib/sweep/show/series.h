/* Groups the points of a sweep by method and activation width, and gives each group a shape and a colour. */
#ifndef OQ_SWEEP_SHOW_SERIES_H
#define OQ_SWEEP_SHOW_SERIES_H

#include "lib/sweep/show/labels.h"
#include "lib/sweep/show/points.h"

/* A series' number, or one of the references. */
enum { OQ_MOST_SERIES = 6, OQ_BASELINE_MARKER = OQ_MOST_SERIES, OQ_FLOAT_MARKER };

typedef struct {
    const json_t *results;
    const json_t *first_points[OQ_MOST_SERIES];
    size_t count;
    bool by_abits; /* unless that would take more shapes than there are */
} oq_series;

oq_series oq_find_series(const json_t *results);

/* For the point that oq_point_at gives. */
size_t oq_marker_of(const oq_series *series, size_t index);

/* The best trade-offs get a ring. */
#define OQ_RING_RADIUS 9.0
void oq_print_marker(FILE *out, size_t marker, bool ringed);

/* Fills rows from `corner` to `right`, and returns their height. With a NULL `out` it only measures. */
double oq_print_legend(FILE *out, const oq_series *series, oq_spot corner, double right);

#endif
