#include "lib/calibrate/report.h"

#include <stdio.h>

#include "kernels/cpu/cpu.h"
#include "lib/calibrate/identity.h"
#include "lib/formats/card.h"
#include "lib/notify.h"

static double tenths_of_milliseconds(double seconds) {
    return round(seconds * 1e4) / 1e4;
}

/* Takes both objects, and gives the first with the keys of the second added. */
static json_t *joined(json_t *first, json_t *second) {
    if (json_object_update_new(first, second) == 0)
        return first;
    json_decref(first);
    return NULL;
}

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

json_t *oq_report_block(size_t index, const oq_block_result *result, double seconds, const json_t *notes,
                        size_t first_note) {
    json_t *own_notes = json_array();
    for (size_t i = first_note; i < json_array_size(notes); i++)
        json_array_append(own_notes, json_array_get(notes, i));
    json_t *block = json_pack("{s:I, s:f, s:f, s:b, s:b, s:b, s:b, s:f, s:I, s:I, s:f}", "index", (json_int_t)index,
                              "rtn_loss", result->rtn_loss, "loss", result->loss, "lwc", result->lwc, "let",
                              result->let, "second_order", result->second_order, "rounding", result->rounding,
                              "fold_drift", result->drift, "steps", (json_int_t)result->steps, "skipped_steps",
                              (json_int_t)result->skipped_steps, "seconds", tenths_of_milliseconds(seconds));
    json_t *trouble =
        json_pack("{s:I, s:I, s:I, s:o}", "outlier_channels", (json_int_t)result->trouble.outlier_channels,
                  "dead_channels", (json_int_t)result->trouble.dead_channels, "constant_groups",
                  (json_int_t)result->trouble.constant_groups, "notes", own_notes);
    return joined(joined(block, trouble), describe_experts(&result->experts));
}

static json_t *describe_options(const oq_job *job) {
    const oq_settings *settings = &job->settings;
    oq_calibrate_options settled = oq_settled_options(settings);
    settled.lwc_lr = settings->lwc_rate;
    settled.let_lr = settings->let_rate;
    settled.rounding_lr = settings->rounding_rate;
    json_t *options =
        json_pack("{s:{s:I, s:I, s:I}, s:{s:I}}", "calibration", "crc32", (json_int_t)job->samples.crc32, "held_out",
                  (json_int_t)job->samples.all_held_out, "tokens", (json_int_t)(settled.nsamples * settled.seqlen),
                  "training", "lwc_let_steps", (json_int_t)settings->first_steps);
    if (oq_add_options_to_report(&settled, options) == 0)
        return options;
    json_decref(options);
    return NULL;
}

static json_t *describe_sizes(const oq_job *job) {
    const oq_tensor_set *tensors = &job->source.model.tensors;
    json_int_t original_bytes = 0;
    for (size_t i = 0; i < tensors->n_shards; i++)
        original_bytes += (json_int_t)tensors->shards[i].mapping.size;
    return json_pack("{s:I, s:I}", "original_bytes", original_bytes, "original_linear_bytes",
                     (json_int_t)job->settings.original_linear_bytes);
}

static json_t *describe_job(const oq_job *job) {
    json_t *what =
        json_pack("{s:i, s:s, s:o, s:I, s:s}", "format_version", OQ_REPORT_VERSION, "omniq_version", oq_version(),
                  "model", oq_json_text(job->options->model), "model_crc32", (json_int_t)job->shared->weights_crc32,
                  "model_type", job->source.model.family->model_type);
    json_t *how = json_pack("{s:s, s:o, s:s, s:s, s:I, s:I, s:O}", "device", job->device->name, "device_description",
                            oq_json_text(job->device->description), "compute_type", oq_compute_type_name(job->device),
                            "search_type", oq_search_type_name(job->device), "ranks", (json_int_t)job->settings.ranks,
                            "fingerprint", (json_int_t)oq_job_fingerprint(job), "notes", job->notes);
    return joined(joined(joined(joined(what, oq_describe_export(&job->export)), describe_options(job)), how),
                  describe_sizes(job));
}

static json_int_t device_bytes(const oq_job *job) {
    return job->device->is_host ? 0 : (json_int_t)job->peak.device;
}

json_t *oq_report_plan(const oq_job *job, double estimated_seconds) {
    static const char *const homes[] = {[OQ_ON_DEVICE] = "device", "host", "disk"};
    json_int_t host_bytes = (json_int_t)oq_host_bytes(job->device, job->peak);
    return joined(describe_job(job),
                  json_pack("{s:b, s:f, s:I, s:I, s:s}", "dry_run", true, "seconds",
                            tenths_of_milliseconds(estimated_seconds), "peak_memory_bytes", host_bytes,
                            "device_memory_bytes", device_bytes(job), "streams", homes[job->bench.stream_tier]));
}

static json_t *finite_or_null(double value) {
    return isfinite(value) ? json_real(fmax(value, 0)) : json_null();
}

static json_t *describe_verdict(const oq_job *job) {
    static const char *const names[] = {[OQ_RTN_MODEL] = "rtn", "blockwise", "polished"};
    const oq_verdict *verdict = &job->verdict;
    return json_pack("{s:s, s:o, s:o, s:o, s:I}", "kept", names[job->settings.learns ? verdict->kept : OQ_RTN_MODEL],
                     "rtn_kl", finite_or_null(verdict->kl[OQ_RTN_MODEL]), "blockwise_kl",
                     finite_or_null(verdict->kl[OQ_BLOCKWISE_MODEL]), "polished_kl",
                     finite_or_null(verdict->kl[OQ_POLISHED_MODEL]), "polish_steps", (json_int_t)verdict->polish_steps);
}

json_t *oq_report_run(const oq_job *job) {
    oq_stage_cost total;
    json_t *stages = oq_describe_stages(&job->stages, &total);
    return joined(describe_job(job),
                  json_pack("{s:I, s:f, s:o, s:{s:I, s:I}, s:I, s:I, s:O, s:o, s:O?}", "resumed_blocks",
                            (json_int_t)job->resume.resumed, "seconds", tenths_of_milliseconds(total.seconds), "stages",
                            stages, "product_flops", "compute_type",
                            (json_int_t)(total.counts.product_flops - total.counts.shortcut_flops), "search_type",
                            (json_int_t)total.counts.shortcut_flops, "peak_memory_bytes",
                            (json_int_t)oq_host_peak_bytes(), "device_memory_bytes", device_bytes(job), "blocks",
                            job->blocks, "whole_model", describe_verdict(job), "eval", job->scores));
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
        {"constant_groups", "constant groups of weights, whose steps come from their one value"},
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
