#include "lib/sweep/show/show.h"

#include "lib/sweep/show/size_chart.h"
#include "lib/sweep/show/style.h"

#define WIDTH 720.0
#define MARGIN 20.0
#define CHART_TOP 70.0
#define CHART_BOTTOM 450.0
#define HEADING_COLUMNS 50

static void print_heading(FILE *out, const json_t *results) {
    const json_t *eval = json_object_get(results, "eval");
    fprintf(out, "<text class=\"heading\" x=\"%.0f\" y=\"34\">", MARGIN);
    oq_print_shortened(out, oq_text_in(results, "model"), HEADING_COLUMNS);
    fprintf(out, "</text>\n<text x=\"%.0f\" y=\"54\">", MARGIN);
    if (oq_sweep_is_unfinished(results))
        fputs("This sweep has not finished, so points are missing", out);
    else if (json_is_object(eval))
        fprintf(out, "Quantized with omniq and compared with the float model on %s tokens, in windows of %s",
                oq_count_figure(oq_number_in(eval, "tokens")).text, oq_count_figure(oq_number_in(eval, "seqlen")).text);
    else
        fputs("No point of the sweep worked, so there is nothing to plot", out);
    fputs("</text>\n", out);
}

void oq_print_sweep_plot(FILE *out, const json_t *results) {
    oq_series series = oq_find_series(results);
    oq_spot legend = {MARGIN, CHART_BOTTOM + 4};
    double height =
        series.count ? legend.y + oq_print_legend(NULL, &series, legend, WIDTH - MARGIN) + 14 : CHART_TOP + 4;
    fprintf(out,
            "<svg xmlns=\"http://www.w3.org/2000/svg\" class=\"omniq\" width=\"%.0f\" height=\"%.0f\" "
            "viewBox=\"0 0 %.0f %.0f\" role=\"img\">\n<title>KL divergence against file size for ",
            WIDTH, height, WIDTH, height);
    oq_print_escaped(out, oq_text_in(results, "model"));
    fputs("</title>\n<style>\n", out);
    oq_print_chart_style(out);
    /* An image learns the system's colour scheme but not the page's, so it brings the background that its ink needs. */
    fprintf(out, "</style>\n<rect class=\"paper\" x=\"0.5\" y=\"0.5\" width=\"%.0f\" height=\"%.0f\" rx=\"8\"/>\n",
            WIDTH - 1, height - 1);
    print_heading(out, results);
    if (series.count) {
        oq_print_size_chart(out, &series, OQ_KL_CHART, (oq_box){MARGIN, CHART_TOP, WIDTH - MARGIN, CHART_BOTTOM});
        oq_print_legend(out, &series, legend, WIDTH - MARGIN);
    }
    fputs("</svg>\n", out);
}
