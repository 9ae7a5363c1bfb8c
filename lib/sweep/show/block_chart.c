#include "lib/sweep/show/block_chart.h"

#include <math.h>

#include "lib/sweep/show/axis.h"
#include "lib/sweep/show/labels.h"
#include "lib/sweep/show/points.h"

#define WIDTH 320
#define HEIGHT 170
#define MOST_DOTS 12 /* more would clutter the line */

static const oq_box frame = {54, 6, WIDTH - 6, HEIGHT - 24};

static double place_block(const json_t *blocks, size_t index) {
    return frame.left + (frame.right - frame.left) * ((double)index + 0.5) / (double)json_array_size(blocks);
}

static oq_axis fit_axis(const json_t *blocks) {
    oq_axis axis = {0};
    bool has_zero = false;
    for (size_t i = 0; i < json_array_size(blocks); i++) {
        const json_t *block = json_array_get(blocks, i);
        double loss = oq_number_in(block, "loss"), rtn_loss = oq_number_in(block, "rtn_loss");
        oq_axis_include(&axis, loss);
        oq_axis_include(&axis, rtn_loss);
        has_zero |= loss == 0 || rtn_loss == 0;
    }
    oq_axis_widen_if_narrow(&axis);
    oq_axis_lay_out(&axis, frame.bottom, frame.top, has_zero, false);
    return axis;
}

static void print_block_numbers(FILE *out, const json_t *blocks) {
    size_t count = json_array_size(blocks), step = (size_t)lround(oq_round_scale(fmax((double)count / 7, 1)));
    fprintf(out, "<path class=\"axis\" d=\"M%.1f %.1fH%.1f\"/>\n", frame.left, frame.bottom, frame.right);
    fprintf(out, "<text x=\"%.1f\" y=\"%.1f\" text-anchor=\"end\">block</text>", frame.left - 8, frame.bottom + 19);
    for (size_t i = 0; i < count; i += step)
        fprintf(out, "<text x=\"%.1f\" y=\"%.1f\" text-anchor=\"middle\">%zu</text>", place_block(blocks, i),
                frame.bottom + 19, i);
}

static void print_curve(FILE *out, const json_t *blocks, const oq_axis *axis, const char *key, const char *class) {
    size_t count = json_array_size(blocks);
    fprintf(out, "\n<polyline class=\"%s-line\" points=\"", class);
    for (size_t i = 0; i < count; i++) {
        double loss = oq_number_in(json_array_get(blocks, i), key);
        if (!isnan(loss))
            fprintf(out, "%.1f,%.1f ", place_block(blocks, i), oq_axis_place(axis, loss));
    }
    fputs("\"/>", out);
    for (size_t i = 0; count <= MOST_DOTS && i < count; i++) {
        double loss = oq_number_in(json_array_get(blocks, i), key);
        if (!isnan(loss))
            fprintf(out, "<circle class=\"%s-dot\" cx=\"%.1f\" cy=\"%.1f\" r=\"3\"/>", class, place_block(blocks, i),
                    oq_axis_place(axis, loss));
    }
}

/* Geometric, because the losses of deep blocks are orders of magnitude above those of the first. */
static double mean_ratio(const json_t *blocks) {
    double sum = 0, count = 0;
    for (size_t i = 0; i < json_array_size(blocks); i++) {
        const json_t *block = json_array_get(blocks, i);
        double log_ratio = log(oq_number_in(block, "loss") / oq_number_in(block, "rtn_loss"));
        if (isfinite(log_ratio)) {
            sum += log_ratio;
            count++;
        }
    }
    return count > 0 ? exp(sum / count) : NAN;
}

void oq_print_block_chart(FILE *out, const json_t *point) {
    const json_t *blocks = json_object_get(point, "blocks");
    oq_axis axis = fit_axis(blocks);
    double ratio = mean_ratio(blocks);
    fputs("<figure class=\"card\"><figcaption><span class=\"name\">", out);
    oq_print_escaped(out, oq_text_in(point, "name"));
    fputs("</span>", out);
    if (oq_flag_in(point, "fell_back_to_rtn"))
        fputs(" <span class=\"note\">RTN was written</span>", out);
    else if (!oq_point_is_rtn(point) && !isnan(ratio))
        fprintf(out, " <span class=\"note\">%s\u00d7 RTN\u2019s loss</span>", oq_significant(ratio, 2).text);
    fprintf(out, "</figcaption>\n<svg viewBox=\"0 0 %d %d\" role=\"img\" aria-label=\"The loss of each block\">\n",
            WIDTH, HEIGHT);
    oq_print_y_axis(out, &axis, frame.left, frame.right);
    print_block_numbers(out, blocks);
    print_curve(out, blocks, &axis, "rtn_loss", "rtn");
    if (!oq_point_is_rtn(point))
        print_curve(out, blocks, &axis, "loss", "loss");
    fputs("</svg></figure>\n", out);
}
