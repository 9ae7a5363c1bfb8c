#include "lib/calibrate/report.h"

#include "kernels/cpu/host_memory.h"
#include "lib/calibrate/identity.h"
#include "lib/calibrate/report/outcome.h"
#include "lib/formats/card.h"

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

static json_t *describe_options(const oq_job *job) {
    const oq_settings *settings = &job->settings;
    oq_calibrate_options settled = oq_settled_options(settings);
    settled.lwc_lr = settings->lwc_rate;
    settled.let_lr = settings->let_rate;
    settled.rounding_lr = settings->rounding_rate;
    json_t *options =
        json_pack("{s:{s:I, s:I, s:I}, s:{s:I}}", "calibration", "crc32", (json_int_t)job->samples.crc32, "held_out",
                  (json_int_t)job->samples.all_held_out, "tokens", (json_int_t)settled.nsamples * settled.seqlen,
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
                            "device_memory_bytes", device_bytes(job), "streams", homes[job->state.streams.tier]));
}

json_t *oq_report_run(const oq_job *job) {
    oq_stage_cost total;
    json_t *stages = oq_describe_stages(&job->timing, &total);
    return joined(describe_job(job),
                  json_pack("{s:I, s:f, s:o, s:{s:I, s:I}, s:I, s:I, s:O, s:o, s:O?}", "resumed_blocks",
                            (json_int_t)job->resume.resumed, "seconds", tenths_of_milliseconds(total.seconds), "stages",
                            stages, "product_flops", "compute_type",
                            (json_int_t)(total.counts.product_flops - total.counts.shortcut_flops), "search_type",
                            (json_int_t)total.counts.shortcut_flops, "peak_memory_bytes",
                            (json_int_t)oq_host_peak_bytes(), "device_memory_bytes", device_bytes(job), "blocks",
                            job->blocks, "whole_model", oq_report_verdict(&job->verdict, job->settings.learns), "eval",
                            job->scores));
}
