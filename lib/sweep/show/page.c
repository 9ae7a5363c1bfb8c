#include "lib/sweep/show/show.h"

#include "lib/status.h"
#include "lib/sweep/show/block_chart.h"
#include "lib/sweep/show/size_chart.h"
#include "lib/sweep/show/style.h"

static void print_head(FILE *out, const json_t *results) {
    fputs("<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\"/>\n"
          "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\"/>\n"
          "<meta name=\"color-scheme\" content=\"light dark\"/>\n"
          "<link rel=\"icon\" href=\"data:,\"/>\n" /* or browsers ask the server for one */
          "<title>",
          out);
    oq_print_escaped(out, oq_text_in(results, "model"));
    fputs(": quantization sweep</title>\n<style>\n", out);
    oq_print_page_style(out);
    fputs("</style>\n</head>\n", out);
}

static void print_scoring(FILE *out, const json_t *results) {
    const json_t *eval = json_object_get(results, "eval"), *files = json_object_get(results, "text");
    if (oq_sweep_is_unfinished(results))
        fputs("<p><strong>This sweep has not finished, so points are missing.</strong></p>\n", out);
    else if (!json_is_object(eval))
        fputs("<p>No point worked, so nothing was scored.</p>\n", out);
    if (!json_is_object(eval))
        return;
    double windows = oq_number_in(eval, "windows");
    fprintf(out, "<p>Scored against the float model on %s tokens, in %s window%s of %s, ",
            oq_count_figure(oq_number_in(eval, "tokens")).text, oq_count_figure(windows).text, windows == 1 ? "" : "s",
            oq_count_figure(oq_number_in(eval, "seqlen")).text);
    fputs(json_array_size(files) ? "from " : "held out from the calibration text", out);
    for (size_t i = 0; i < json_array_size(files); i++) {
        const json_t *file = json_array_get(files, i);
        fputs(i ? ", <code>" : "<code>", out);
        oq_print_escaped(out, (oq_span){json_string_value(file), json_string_length(file)});
        fputs("</code>", out);
    }
    fputs(".</p>\n", out);
}

static void print_fact(FILE *out, const char *name, oq_figure value) {
    fprintf(out, "<div><dt>%s</dt><dd>%s</dd></div>\n", name, value.text);
}

static void print_header(FILE *out, const json_t *results) {
    const json_t *reference = json_object_get(results, "reference");
    size_t count = oq_count_own_points(results), worked = 0;
    for (size_t i = 0; i < count; i++)
        worked += oq_point_worked(oq_point_at(results, i));
    oq_figure points = oq_count_figure((double)count);
    if (worked < count)
        snprintf(points.text, sizeof points.text, "%zu of %zu", worked, count);
    fputs("<header>\n<p>Quantization sweep</p>\n<h1>", out);
    oq_print_escaped(out, oq_text_in(results, "model"));
    fputs("</h1>\n", out);
    print_scoring(out, results);
    fputs("<dl class=\"facts\">\n", out);
    print_fact(out, "Float size", oq_size_figure(oq_number_in(reference, "bytes")));
    print_fact(out, "Float perplexity", oq_significant(oq_number_in(reference, "perplexity"), 4));
    print_fact(out, worked < count ? "Points that worked" : "Points", points);
    print_fact(out, "Latest run", oq_time_figure(oq_number_in(results, "seconds")));
    fputs("</dl>\n</header>\n", out);
}

static void print_chart(FILE *out, const oq_series *series, oq_size_chart kind, const char *class, double width) {
    oq_spot legend = {0, 384};
    fprintf(out, "<svg class=\"%s\" viewBox=\"0 0 %.0f %.0f\" role=\"img\" aria-label=\"%s against file size\">\n",
            class, width, legend.y + oq_print_legend(NULL, series, legend, width),
            kind == OQ_KL_CHART ? "KL divergence" : "Perplexity");
    oq_print_size_chart(out, series, kind, (oq_box){2, 0, width, legend.y - 4});
    oq_print_legend(out, series, legend, width);
    fputs("</svg>\n", out);
}

/* Shrunk to a phone, the wide chart's text would be too small, so the style sheet picks one of two. */
static void print_figure(FILE *out, const oq_series *series, oq_size_chart kind) {
    fputs("<figure class=\"card\">\n", out);
    print_chart(out, series, kind, "wide", 526);
    print_chart(out, series, kind, "narrow", 330);
    fputs("</figure>\n", out);
}

static void print_charts(FILE *out, const oq_series *series) {
    fputs("<h2>Quality against size</h2>\n"
          "<p>KL divergence measures how far a model\u2019s predictions stray from the float model\u2019s. "
          "The best trade-offs are the points that cannot be bettered in size or KL without losing in the other. RTN "
          "is plain rounding to nearest, at the same settings.</p>\n<div class=\"charts\">\n",
          out);
    print_figure(out, series, OQ_KL_CHART);
    print_figure(out, series, OQ_PERPLEXITY_CHART);
    fputs("</div>\n", out);
}

static const char *const headings[] = {"Size", "Of float",      "Bits/weight", "Perplexity",
                                       "KL",   "RTN\u2019s KL", "Same top-1",  "Time"};

/* Without a marker if it is beyond the last. */
static void print_name(FILE *out, oq_span name, size_t marker, const json_t *point) {
    bool best = oq_flag_in(point, "best");
    fputs("<tr><th scope=\"row\"><svg viewBox=\"-10 -10 20 20\" aria-hidden=\"true\">", out);
    if (marker <= OQ_FLOAT_MARKER)
        oq_print_marker(out, marker, best);
    fputs("</svg><span class=\"name\">", out);
    oq_print_escaped(out, name);
    fprintf(out, "</span>%s%s%s</th>", best ? " <span class=\"badge\">best trade-off</span>" : "",
            oq_flag_in(point, "fell_back_to_rtn") ? " <span class=\"note\">fell back to plain rounding</span>" : "",
            oq_flag_in(point, "earlier") ? " <span class=\"note\">(earlier run)</span>" : "");
}

static void print_cells(FILE *out, const json_t *results, const json_t *point) {
    double bytes = oq_number_in(point, "bytes"),
           float_bytes = oq_number_in(json_object_get(results, "reference"), "bytes");
    const oq_figure cells[OQ_COUNT(headings)] = {
        oq_size_figure(bytes),
        oq_decimals(100 * bytes / float_bytes, 0, "%"),
        oq_decimals(oq_number_in(point, "bits_per_weight"), 2, ""),
        oq_significant(oq_number_in(point, "perplexity"), 4),
        oq_significant(oq_number_in(point, "kl"), 3),
        oq_significant(oq_number_in(oq_rtn_twin(results, point), "kl"), 3),
        oq_decimals(100 * oq_number_in(point, "top1_agreement"), 1, "%"),
        oq_time_figure(oq_number_in(point, "seconds")),
    };
    for (size_t i = 0; i < OQ_COUNT(headings); i++)
        fprintf(out, "<td data-heading=\"%s\">%s</td>", headings[i], cells[i].text);
    fputs("</tr>\n", out);
}

static void print_failure(FILE *out, const json_t *point) {
    print_name(out, oq_text_in(point, "name"), SIZE_MAX, NULL);
    fprintf(out, "<td class=\"error\" colspan=\"%zu\"><strong>Failed:</strong> ", OQ_COUNT(headings));
    oq_print_escaped(out, oq_text_in(point, "error"));
    fputs("</td></tr>\n", out);
}

static void print_table(FILE *out, const oq_series *series) {
    const json_t *results = series->results;
    fputs("<table>\n<thead><tr><th scope=\"col\">Point</th>", out);
    for (size_t i = 0; i < OQ_COUNT(headings); i++)
        fprintf(out, "<th scope=\"col\">%s</th>", headings[i]);
    fputs("</tr></thead>\n<tbody>\n", out);
    print_name(out, OQ_SPAN("float model"), OQ_FLOAT_MARKER, NULL);
    print_cells(out, results, json_object_get(results, "reference"));
    for (size_t i = 0; i < oq_count_own_points(results); i++) {
        const json_t *point = oq_point_at(results, i);
        if (oq_point_worked(point)) {
            print_name(out, oq_text_in(point, "name"), oq_marker_of(series, i), point);
            print_cells(out, results, point);
        } else {
            print_failure(out, point);
        }
    }
    fputs("</tbody>\n</table>\n", out);
}

static void print_points(FILE *out, const oq_series *series) {
    fputs("<h2>Points</h2>\n<p>Size is that of the weight files; bits per weight are those of the quantized layers as "
          "stored. Same top-1 is how often the likeliest token is also the float model\u2019s.</p>\n",
          out);
    print_table(out, series);
}

static void print_blocks(FILE *out, const json_t *results) {
    bool started = false;
    for (size_t i = 0; i < oq_count_own_points(results); i++) {
        const json_t *point = oq_point_at(results, i);
        if (!json_array_size(json_object_get(point, "blocks")))
            continue;
        if (!started)
            fputs("<h2>Error per block</h2>\n<p>The loss at each block\u2019s output on held-out calibration windows: "
                  "solid for the calibrated block, dashed for RTN. Each chart has its own logarithmic scale, and gives "
                  "the geometric mean of the ratio.</p>\n<div class=\"blocks\">\n",
                  out);
        started = true;
        oq_print_block_chart(out, point);
    }
    fputs(started ? "</div>\n" : "", out);
}

static bool has_note(const json_t *point, const json_t *note) {
    const json_t *notes = json_object_get(point, "notes");
    for (size_t i = 0; i < json_array_size(notes); i++)
        if (json_equal(json_array_get(notes, i), note))
            return true;
    return false;
}

static size_t count_with_note(const json_t *results, size_t points, const json_t *note) {
    size_t count = 0;
    for (size_t i = 0; i < points; i++)
        count += has_note(oq_point_at(results, i), note);
    return count;
}

/* With the names of the points that have it, unless all do. */
static void print_note(FILE *out, const json_t *results, const json_t *note, bool *started) {
    size_t points = oq_count_own_points(results), left = count_with_note(results, points, note);
    fputs(*started ? "<li>" : "<h2>Notes</h2>\n<ul class=\"notes\">\n<li>", out);
    *started = true;
    for (size_t i = 0; left < points && i < points; i++)
        if (has_note(oq_point_at(results, i), note)) {
            fputs("<span class=\"name\">", out);
            oq_print_escaped(out, oq_text_in(oq_point_at(results, i), "name"));
            fputs(--left ? "</span>, " : "</span> \u2013 ", out);
        }
    oq_print_escaped(out, (oq_span){json_string_value(note), json_string_length(note)});
    fputs("</li>\n", out);
}

static void print_notes(FILE *out, const json_t *results) {
    const json_t *notes = json_object_get(results, "notes");
    bool started = false;
    for (size_t k = 0; k < json_array_size(notes); k++)
        print_note(out, results, json_array_get(notes, k), &started);
    for (size_t i = 0; i < oq_count_own_points(results); i++) {
        notes = json_object_get(oq_point_at(results, i), "notes");
        for (size_t k = 0; k < json_array_size(notes); k++)
            if (!count_with_note(results, i, json_array_get(notes, k)) && !has_note(results, json_array_get(notes, k)))
                print_note(out, results, json_array_get(notes, k), &started);
    }
    fputs(started ? "</ul>\n" : "", out);
}

static void print_commands(FILE *out, const json_t *results) {
    fputs("<h2>Commands</h2>\n<p>Each makes one point on its own, given the paths of the model and the text.</p>\n<dl "
          "class=\"commands\">\n",
          out);
    for (size_t i = 0; i < oq_count_own_points(results); i++) {
        fputs("<dt class=\"name\">", out);
        oq_print_escaped(out, oq_text_in(oq_point_at(results, i), "name"));
        fputs("</dt><dd><pre>", out);
        oq_print_escaped(out, oq_text_in(oq_point_at(results, i), "command"));
        fputs("</pre></dd>\n", out);
    }
    fputs("</dl>\n", out);
}

void oq_print_sweep_page(FILE *out, const json_t *results) {
    oq_series series = oq_find_series(results);
    print_head(out, results);
    fputs("<body class=\"omniq\">\n<main>\n", out);
    print_header(out, results);
    if (series.count)
        print_charts(out, &series);
    print_points(out, &series);
    print_notes(out, results);
    print_blocks(out, results);
    print_commands(out, results);
    fputs("<footer>Made by omniq ", out);
    oq_print_escaped(out, oq_text_in(results, "omniq_version"));
    fputs(".</footer>\n</main>\n</body>\n</html>\n", out);
}
