/* Text and numbers on their way into HTML or SVG. */
#ifndef OQ_SWEEP_SHOW_MARKUP_H
#define OQ_SWEEP_SHOW_MARKUP_H

#include <stdint.h>
#include <stdio.h>

#include "lib/io/span.h"

/* Safe in an element and in a quoted attribute. What XML forbids becomes U+FFFD. */
void oq_print_escaped(FILE *out, oq_span text);

/* The same, but with an ellipsis in place of the middle if the text is wider than `columns`. */
void oq_print_shortened(FILE *out, oq_span text, size_t columns);

/* The width in a monospaced font. */
size_t oq_count_columns(oq_span text);

typedef struct {
    char text[48];
} oq_figure;

/* Each of these gives a dash for NaN. */
oq_figure oq_significant(double value, int digits);
oq_figure oq_decimals(double value, int decimals, const char *unit);
oq_figure oq_size_figure(double bytes);
oq_figure oq_time_figure(double seconds);
oq_figure oq_count_figure(double count);

typedef struct {
    double bytes;
    const char *name;
} oq_size_unit;

oq_size_unit oq_unit_for(double bytes);

#endif
