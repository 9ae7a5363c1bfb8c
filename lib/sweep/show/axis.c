#include "lib/sweep/show/axis.h"

#include <math.h>

#include "lib/sweep/show/markup.h"

/* In pixels. */
#define MARGIN 18.0
#define ROW_HEIGHT 28.0
#define Y_TICK_GAP 24.0
#define X_TICK_GAP 40.0

#define LEAST_SPAN 0.02 /* of the natural logarithm, for values that are all but equal */

void oq_axis_include(oq_axis *axis, double value) {
    if (!(value > 1e-30 && value < 1e30))
        return;
    axis->low = axis->low > 0 ? fmin(axis->low, value) : value;
    axis->high = fmax(axis->high, value);
}

void oq_axis_widen_if_narrow(oq_axis *axis) {
    if (axis->high < 4 * axis->low) {
        axis->low /= 2;
        axis->high *= 2;
    }
}

void oq_axis_lay_out(oq_axis *axis, double start, double end, bool zero_row, bool higher_row) {
    double row = copysign(ROW_HEIGHT, end - start);
    axis->start = zero_row ? start + row : start;
    axis->end = higher_row ? end - row : end;
    axis->below = (start + axis->start) / 2;
    axis->above = (end + axis->end) / 2;
    if (!(axis->low > 0)) {
        axis->low = 0.001;
        axis->high = 1;
    }
    double span = log(axis->high / axis->low), length = fabs(axis->end - axis->start);
    double margin = exp(fmax(span * MARGIN / (length - 2 * MARGIN), (LEAST_SPAN - span) / 2));
    axis->low /= margin;
    axis->high *= margin;
}

bool oq_axis_holds(const oq_axis *axis, double value) {
    return value >= axis->low && value <= axis->high;
}

static double pixels_for(const oq_axis *axis, double ratio) {
    return (axis->end - axis->start) * log(ratio) / log(axis->high / axis->low);
}

double oq_axis_place(const oq_axis *axis, double value) {
    if (oq_axis_holds(axis, value))
        return axis->start + pixels_for(axis, value / axis->low);
    return value > axis->high ? axis->above : axis->below;
}

double oq_round_scale(double least) {
    double power = pow(10, floor(log10(least)));
    return power * (least <= power ? 1 : least <= 2 * power ? 2 : least <= 5 * power ? 5 : 10);
}

/* The first tick above `value`: evenly spaced on a short range, then at 1, 2 and 5, then at powers of ten. */
static double next_tick(const oq_axis *axis, double value, double gap) {
    value *= 1 + 1e-9;
    double least_ratio = exp(gap / fabs(pixels_for(axis, exp(1))));
    if (axis->high < 8 * axis->low) {
        double step = oq_round_scale(axis->high * (1 - 1 / least_ratio));
        double next = step * (floor(value / step) + 1);
        double finer = oq_round_scale(next * (1 - 1 / least_ratio)); /* the low end has room for more */
        return finer < step && fabs(remainder(step / finer, 1)) < 0.01 ? finer * (floor(value / finer) + 1) : next;
    }
    if (least_ratio <= 2)
        return oq_round_scale(value);
    double decades = ceil(log10(least_ratio));
    return pow(10, decades * (floor(log10(value) / decades) + 1));
}

static oq_figure tick_text(double value) {
    oq_figure figure;
    int exponent = (int)floor(log10(value) + 1e-9);
    int length = snprintf(figure.text, sizeof figure.text, "%g", value);
    if (exponent < -4 || exponent > 5 || (length > 6 && exponent < -2))
        snprintf(figure.text, sizeof figure.text, "%ge%d", value / pow(10, exponent), exponent);
    return figure;
}

static void print_y_tick(FILE *out, const char *text, double y, double left, double right) {
    fprintf(out, "<g class=\"y-tick\"><line class=\"grid\" x1=\"%.1f\" x2=\"%.1f\" y1=\"%.1f\" y2=\"%.1f\"/>", left,
            right, y, y);
    fprintf(out, "<text x=\"%.1f\" y=\"%.1f\" text-anchor=\"end\">%s</text></g>\n", left - 6, y + 4, text);
}

/* A shaded band shows that the row is not on the scale. */
static void print_row(FILE *out, const char *text, double y, double left, double right) {
    fprintf(out, "<rect class=\"row\" x=\"%.1f\" y=\"%.1f\" width=\"%.1f\" height=\"%.1f\"/>", left, y - ROW_HEIGHT / 2,
            right - left, ROW_HEIGHT);
    print_y_tick(out, text, y, left, right);
}

void oq_print_y_axis(FILE *out, const oq_axis *axis, double left, double right) {
    if (axis->below != axis->start)
        print_row(out, "0", axis->below, left, right);
    if (axis->above != axis->end)
        print_row(out, "higher", axis->above, left, right);
    double tick = axis->low;
    while ((tick = next_tick(axis, tick, Y_TICK_GAP)) <= axis->high)
        print_y_tick(out, tick_text(tick).text, oq_axis_place(axis, tick), left, right);
}

void oq_print_x_axis(FILE *out, const oq_axis *axis, double top, double bottom) {
    double tick = axis->low;
    while ((tick = next_tick(axis, tick, X_TICK_GAP)) <= axis->high) {
        double x = oq_axis_place(axis, tick);
        fprintf(out, "<g class=\"x-tick\"><line class=\"grid\" x1=\"%.1f\" x2=\"%.1f\" y1=\"%.1f\" y2=\"%.1f\"/>", x, x,
                top, bottom);
        fprintf(out, "<text x=\"%.1f\" y=\"%.1f\" text-anchor=\"middle\">%s</text></g>\n", x, bottom + 17,
                tick_text(tick).text);
    }
}
