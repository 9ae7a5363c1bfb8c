#include "lib/sweep/results.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/sweep/command.h"
#include "lib/sweep/show/show.h"

#define RESULTS_VERSION 1

static const char *const settings[] = {"wbits", "abits", "group_size", "method", "gguf_type", "target_bits", "format"};
static const char *const sizes[] = {"bytes", "bits_per_weight", "seconds"};
static const char *const scores[] = {"perplexity", "kl",      "top1_agreement", "reference_perplexity",
                                     "tokens",     "windows", "seqlen"};

/* What `from` lacks becomes null. */
static int copy_keys(json_t *to, const json_t *from, const char *const *keys, size_t count) {
    int failed = 0;
    for (size_t i = 0; i < count; i++) {
        json_t *value = json_object_get(from, keys[i]);
        failed |= json_object_set(to, keys[i], value ? value : json_null());
    }
    return failed;
}

json_t *oq_planned_entry(const oq_point *point, const json_t *plan) {
    json_t *entry = json_pack("{s:s}", "name", point->name);
    int failed = copy_keys(entry, plan, settings, OQ_COUNT(settings));
    failed |= json_object_set(entry, "path", json_null());
    failed |= copy_keys(entry, NULL, sizes, OQ_COUNT(sizes));
    failed |= copy_keys(entry, NULL, scores, OQ_COUNT(scores));
    failed |= json_object_update_new(entry, json_pack("{s:n, s:b, s:b, s:o, s:s, s:n}", "error", "reused", false,
                                                      "best", false, "command", oq_point_command(point),
                                                      "omniq_version", oq_version(), "blocks"));
    if (!failed)
        return entry;
    json_decref(entry);
    return NULL;
}

static json_t *list_losses(const json_t *blocks) {
    static const char *const keys[] = {"index", "loss", "rtn_loss"};
    json_t *list = json_array();
    for (size_t i = 0; i < json_array_size(blocks); i++) {
        json_t *block = json_object();
        copy_keys(block, json_array_get(blocks, i), keys, OQ_COUNT(keys));
        json_array_append_new(list, block);
    }
    return list;
}

oq_status oq_enter_result(oq_point *point, oq_point_record record, bool reused, oq_error *err) {
    int failed = copy_keys(point->entry, record.report, sizes, OQ_COUNT(sizes));
    failed |= copy_keys(point->entry, record.scores, scores, OQ_COUNT(scores));
    failed |= json_object_update_new(point->entry, json_pack("{s:s?, s:b, s:O*, s:O*, s:o}", "path",
                                                             point->is_baseline ? NULL : point->name, "reused", reused,
                                                             "command", record.command, "omniq_version",
                                                             json_object_get(record.report, "omniq_version"), "blocks",
                                                             list_losses(json_object_get(record.report, "blocks"))));
    point->is_finished = true;
    return failed ? OQ_NO_MEMORY(err) : OQ_OK;
}

oq_status oq_enter_failure(oq_point *point, const char *message, oq_error *err) {
    point->is_finished = true;
    return json_object_set_new(point->entry, "error", oq_json_text(message)) == 0 ? OQ_OK : OQ_NO_MEMORY(err);
}

oq_status oq_enter_estimate(oq_point *point, const json_t *plan, oq_error *err) {
    return copy_keys(point->entry, plan, sizes, OQ_COUNT(sizes)) == 0 ? OQ_OK : OQ_NO_MEMORY(err);
}

/* With the steps and zero points that a packed format would store. */
static double nominal_width(const json_t *entry) {
    double target = oq_number_in(entry, "target_bits"), bits = oq_number_in(entry, "wbits"),
           group = oq_number_in(entry, "group_size");
    return isnan(target) ? bits + (isnan(group) ? 0 : (16 + bits) / group) : target;
}

/* Fewer bits for activations are a gain of their own. */
static bool beats(const json_t *a, const json_t *b, bool by_width) {
    double sizes_differ =
        by_width ? nominal_width(a) - nominal_width(b) : oq_number_in(a, "bytes") - oq_number_in(b, "bytes");
    double kls_differ = oq_number_in(a, "kl") - oq_number_in(b, "kl");
    return oq_number_in(a, "abits") <= oq_number_in(b, "abits") && sizes_differ <= 0 && kls_differ <= 0 &&
           (sizes_differ < 0 || kls_differ < 0);
}

/* A dense checkpoint's size says nothing, so if there is one, widths decide for all. */
static void mark_best(json_t *entries) {
    bool by_width = false;
    for (size_t i = 0; i < json_array_size(entries); i++)
        by_width |= strcmp(json_string_value(json_object_get(json_array_get(entries, i), "format")), "dense") == 0;
    for (size_t i = 0; i < json_array_size(entries); i++) {
        json_t *entry = json_array_get(entries, i);
        bool best = !isnan(oq_number_in(entry, "kl"));
        for (size_t k = 0; best && k < json_array_size(entries); k++)
            best = !beats(json_array_get(entries, k), entry, by_width);
        json_object_set(entry, "best", json_boolean(best));
    }
}

json_t *oq_collect_results(const oq_sweep_options *options, const oq_points *points, double original_bytes,
                           double seconds) {
    json_t *entries = json_array(), *baselines = json_array(), *text = json_array(), *scored = NULL;
    bool complete = true;
    for (const oq_point *point = points->items; point < points->items + points->count; point++) {
        complete &= point->is_finished;
        bool has_scores = !isnan(oq_number_in(point->entry, "kl"));
        scored = !scored && has_scores ? point->entry : scored;
        if (point->is_finished || (options->common->dry_run && !point->is_baseline))
            json_array_append(point->is_baseline ? baselines : entries, point->entry);
    }
    mark_best(entries);
    for (size_t i = 0; i < options->text.count; i++)
        json_array_append_new(text, oq_json_text(options->text.values[i]));
    json_t *eval = scored ? json_pack("{s:O, s:O, s:O}", "tokens", json_object_get(scored, "tokens"), "windows",
                                      json_object_get(scored, "windows"), "seqlen", json_object_get(scored, "seqlen"))
                          : NULL;
    return json_pack("{s:i, s:s, s:b, s:o, s:o, s:o?, s:{s:I, s:O?}, s:f, s:o*, s:o, s:o}", "format_version",
                     RESULTS_VERSION, "omniq_version", oq_version(), "complete", complete, "model",
                     oq_json_text(options->common->model), "text", text, "eval", eval, "reference", "bytes",
                     (json_int_t)original_bytes, "perplexity", json_object_get(scored, "reference_perplexity"),
                     "seconds", round(seconds * 1e3) / 1e3, "dry_run", options->common->dry_run ? json_true() : NULL,
                     "points", entries, "baselines", baselines);
}

static oq_status write_view(const char *directory, const char *name, void (*print)(FILE *, const json_t *),
                            const json_t *results, oq_error *err) {
    char *text = NULL;
    size_t size = 0;
    FILE *view = open_memstream(&text, &size);
    if (view)
        print(view, results);
    oq_status status =
        view && fclose(view) == 0 ? oq_replace_file(directory, name, text, size, err) : OQ_NO_MEMORY(err);
    free(text);
    return status;
}

oq_status oq_write_results(const char *directory, const json_t *results, oq_error *err) {
    OQ_TRY(oq_json_replace(directory, "results.json", results, err));
    OQ_TRY(write_view(directory, "results.csv", oq_print_sweep_csv, results, err));
    OQ_TRY(write_view(directory, "plot.svg", oq_print_sweep_plot, results, err));
    return write_view(directory, "report.html", oq_print_sweep_page, results, err);
}
