/* A logarithmic axis: where a value lies on it, and its ticks. */
#ifndef OQ_SWEEP_SHOW_AXIS_H
#define OQ_SWEEP_SHOW_AXIS_H

#include <stdbool.h>
#include <stdio.h>

/* Start from {0}, include the values, and then lay it out. */
typedef struct {
    double low, high;    /* the values at its ends */
    double start, end;   /* and their coordinates */
    double below, above; /* the coordinates of values beyond the ends, such as 0 */
} oq_axis;

/* Passes over what has no logarithm. */
void oq_axis_include(oq_axis *axis, double value);

/* For errors, where a narrow range would blow up differences that mean little. */
void oq_axis_widen_if_narrow(oq_axis *axis);

/* Leaves a margin around the values. A row labelled "0" or "higher" takes its room from the axis. */
void oq_axis_lay_out(oq_axis *axis, double start, double end, bool zero_row, bool higher_row);

bool oq_axis_holds(const oq_axis *axis, double value);
double oq_axis_place(const oq_axis *axis, double value);

/* Labelled grid lines, which run from one coordinate of the other axis to another. */
void oq_print_y_axis(FILE *out, const oq_axis *axis, double left, double right);
void oq_print_x_axis(FILE *out, const oq_axis *axis, double top, double bottom);

/* The least of 1, 2 and 5 times a power of ten that reaches `least`. */
double oq_round_scale(double least);

#endif
