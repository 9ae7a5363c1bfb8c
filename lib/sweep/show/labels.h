/* Puts names beside the markers of a chart, where they cover nothing. */
#ifndef OQ_SWEEP_SHOW_LABELS_H
#define OQ_SWEEP_SHOW_LABELS_H

#include "lib/sweep/show/markup.h"

typedef struct {
    double x, y;
} oq_spot;

typedef struct {
    double left, top, right, bottom;
} oq_box;

/* What has been drawn so far, in cells of two pixels. Start with only `frame` set; no label leaves it. */
typedef struct {
    oq_box frame;
    uint8_t cells[256][384];
} oq_label_map;

void oq_reserve_marker(oq_label_map *map, oq_spot centre, double radius);
void oq_reserve_line(oq_label_map *map, oq_spot from, oq_spot to);

/* Prints nothing if there is no room nearby. */
void oq_print_label(FILE *out, oq_label_map *map, oq_spot marker, oq_span text, const char *class);

#endif
