#include "lib/calibrate/report/outcome.h"

#include <stdio.h>

#include "lib/notify.h"

static json_t *describe_experts(const oq_expert_use *use) {
    if (!use->count)
        return json_object();
    json_t *tokens = json_array(), *starved = json_array();
    for (size_t i = 0; i < use->count; i++) {
        json_array_append_new(tokens, json_integer((json_int_t)use->tokens[i]));
        if (use->tokens[i] < use->enough)
            json_array_append_new(starved, json_integer((json_int_t)i));
    }
    return json_pack("{s:o, s:o}", "expert_tokens", tokens, "starved_experts", starved);
}

json_t *oq_report_block(const oq_block_result *result, const oq_statistics *stats, bool learns, double seconds,
                        const json_t *notes, size_t first_note) {
    const oq_runner *runner = stats->streams->runner;
    oq_odd_channels odd = learns ? oq_find_odd_channels(stats) : (oq_odd_channels){0};
    json_t *own_notes = json_array();
    for (size_t i = first_note; i < json_array_size(notes); i++)
        json_array_append(own_notes, json_array_get(notes, i));
    json_t *block =
        json_pack("{s:I, s:f, s:f, s:b, s:b, s:b, s:b, s:f, s:I, s:I, s:f, s:I, s:I, s:I, s:o}", "index",
                  (json_int_t)runner->index, "rtn_loss", result->rtn_loss, "loss", result->loss, "lwc", result->lwc,
                  "let", result->let, "second_order", result->second_order, "rounding", result->rounding, "fold_drift",
                  result->drift, "steps", (json_int_t)result->steps, "skipped_steps", (json_int_t)result->skipped_steps,
                  "seconds", round(seconds * 1e4) / 1e4, "outlier_channels", (json_int_t)odd.outliers, "dead_channels",
                  (json_int_t)odd.dead, "constant_groups", (json_int_t)runner->constant_groups, "notes", own_notes);
    if (json_object_update_new(block, describe_experts(&stats->experts)) == 0)
        return block;
    json_decref(block);
    return NULL;
}

static json_t *finite_or_null(double value) {
    return isfinite(value) ? json_real(fmax(value, 0)) : json_null();
}

json_t *oq_report_verdict(const oq_verdict *verdict, bool learns) {
    static const char *const names[] = {[OQ_RTN_MODEL] = "rtn", "blockwise", "polished"};
    return json_pack("{s:s, s:o, s:o, s:o, s:I}", "kept", names[learns ? verdict->kept : OQ_RTN_MODEL], "rtn_kl",
                     finite_or_null(verdict->kl[OQ_RTN_MODEL]), "blockwise_kl",
                     finite_or_null(verdict->kl[OQ_BLOCKWISE_MODEL]), "polished_kl",
                     finite_or_null(verdict->kl[OQ_POLISHED_MODEL]), "polish_steps", (json_int_t)verdict->polish_steps);
}

void oq_note_block(const oq_progress *progress, size_t index, const oq_block_result *result) {
    const char *const names[] = {"LWC", "LET", "error feedback", "learned rounding"};
    const bool kept[] = {result->lwc, result->let, result->second_order, result->rounding};
    char list[64] = "plain rounding";
    for (size_t i = 0, used = 0; i < OQ_COUNT(names); i++)
        if (kept[i])
            used += (size_t)snprintf(list + used, sizeof list - used, "%s%s", used ? ", " : "", names[i]);
    oq_note(progress, "block %zu: loss %.3g with %s (RTN %.3g)", index, result->loss, list, result->rtn_loss);
}

void oq_note_experts(const oq_progress *progress, size_t index, const oq_expert_use *use) {
    size_t starved = 0;
    for (size_t i = 0; i < use->count; i++)
        starved += use->tokens[i] < use->enough;
    if (starved)
        oq_note(progress,
                "note: in block %zu, %zu of %zu experts saw fewer than %zu tokens, so they are rounded without "
                "training; more text, or more varied text, would reach them",
                index, starved, use->count, (size_t)use->enough);
}

void oq_note_trouble(const oq_progress *progress, const json_t *blocks) {
    static const struct {
        const char *key, *what;
    } kinds[] = {
        {"outlier_channels", "outlier channels, over a thousand times the usual size, which make rounding harder"},
        {"dead_channels", "dead channels, which no token of the text reached"},
        {"constant_groups", "constant groups of weights, whose scales come from their one value"},
    };
    for (size_t k = 0; k < OQ_COUNT(kinds); k++) {
        json_int_t total = 0, affected = 0;
        for (size_t i = 0; i < json_array_size(blocks); i++) {
            json_int_t count = json_integer_value(json_object_get(json_array_get(blocks, i), kinds[k].key));
            total += count;
            affected += count > 0;
        }
        if (total)
            oq_note(progress, "note: %s: %lld, in %lld of the blocks", kinds[k].what, total, affected);
    }
}

void oq_note_verdict(const oq_progress *progress, const oq_verdict *verdict) {
    const double *kl = verdict->kl;
    if (verdict->kept == OQ_RTN_MODEL)
        oq_note(
            progress,
            "note: as a whole, plain rounding does better on the held-out windows (KL %.3g against %.3g), so that is "
            "what is written; more text may help",
            kl[OQ_RTN_MODEL], fmin(kl[OQ_BLOCKWISE_MODEL], kl[OQ_POLISHED_MODEL]));
    else if (verdict->kept == OQ_POLISHED_MODEL)
        oq_note(progress, "whole model: KL %.3g, from %.3g before polishing (RTN %.3g)", kl[OQ_POLISHED_MODEL],
                kl[OQ_BLOCKWISE_MODEL], kl[OQ_RTN_MODEL]);
    else if (isfinite(kl[OQ_RTN_MODEL]))
        oq_note(progress, "whole model: KL %.3g (RTN %.3g)", kl[OQ_BLOCKWISE_MODEL], kl[OQ_RTN_MODEL]);
}
