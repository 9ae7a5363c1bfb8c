#include "lib/calibrate/identity.h"

#include <stdlib.h>
#include <zlib.h>

static json_t *checksum(uint32_t crc32) {
    return json_sprintf("checksum %08x", crc32);
}

/* On a CPU, auto is one setting whatever the processor makes of it, so that a run can move to another. */
static const char *compute_type(const oq_job *job) {
    const char *asked = job->options->device.compute_type;
    return job->device->is_host && asked && strcmp(asked, "f32") == 0 ? "f32 throughout"
                                                                      : oq_compute_type_name(job->device);
}

json_t *oq_job_identity(const oq_job *job) {
    /* A key keeps its place when it is set again, and the other options' values follow from these. */
    static const char *const causes[] = {"--compute-type", "--method",   "--effort", "--seed",
                                         "--seqlen",       "--nsamples", "--format", "--target-bits"};
    const oq_settings *s = &job->settings;
    json_t *text_first = job->options->n_calib ? json_null() : NULL; /* how much built-in text is read follows too */
    json_t *identity =
        json_pack("{s:o, s:o, s:o*, s:I, s:I}", "model", checksum(job->shared->weights_crc32), "config.json",
                  checksum(oq_json_crc32(job->source.model.config)), "calibration text", text_first, "BOS token",
                  (json_int_t)job->samples.bos, "number of ranks", (json_int_t)s->ranks);
    int failed = 0;
    for (size_t i = 0; i < OQ_COUNT(causes); i++)
        failed |= json_object_set(identity, causes[i], json_null());
    failed |= json_object_set_new(identity, "calibration text", checksum(job->samples.crc32));
    oq_calibrate_options settled = oq_settled_options(s);
    settled.device.compute_type = compute_type(job);
    /* Blocks that were saved without these stages are as good to go on from, so only what was asked for counts. */
    settled.fisher_tokens = job->options->fisher_tokens;
    settled.sampled_tokens = job->options->sampled_tokens;
    settled.fresh_tokens = job->options->fresh_tokens;
    settled.polish_steps = (int64_t)s->unsampled_polish_steps;
    failed |= oq_add_options_to_identity(&settled, identity);

    /* Of these two, the settings know more than an option can hold. */
    const char *let = s->let ? "where it helps" : "nowhere";
    failed |= json_object_set_new(identity, "--let", json_string(s->let_required ? "everywhere" : let));
    failed |= json_object_set_new(identity, "--epochs", json_sprintf("%zu in %zu steps", s->epochs, s->first_steps));
    if (!failed)
        return identity;
    json_decref(identity);
    return NULL;
}

oq_status oq_check_ranks_agree(oq_team *team, json_t *identity, oq_error *err) {
    if (!identity)
        return OQ_NO_MEMORY(err);
    json_t *leaders = json_incref(identity);
    oq_error difference;
    oq_status status = oq_broadcast_json(team, 0, &leaders, err);
    if (status == OQ_OK && oq_name_difference(leaders, identity, &difference))
        status = OQ_FAIL(err, OQ_ERR_INPUT, "rank 0 has %s; give all ranks the same files, flags and kind of device",
                         difference.message);
    json_decref(leaders);
    return status;
}

static uint32_t side_files_crc32(const oq_export *export) {
    uint32_t crc = 0;
    for (size_t i = 0; i < json_array_size(export->side_files); i++) {
        const char *name = json_string_value(json_array_get(export->side_files, i));
        oq_path path;
        oq_error too_long;
        crc = (uint32_t)crc32_z(crc, (const Bytef *)name, strlen(name) + 1);
        if (oq_path_join(&path, oq_model_directory_of(&export->source->model, name), name, &too_long) == OQ_OK)
            crc = oq_file_crc32(crc, path.text);
    }
    return crc;
}

json_t *oq_output_identity(const oq_job *job) {
    int64_t shard = job->options->max_shard_size;
    json_t *all = json_copy(job->identity);
    int failed = json_object_set_new(all, "--max-shard-size", shard == OQ_AUTO ? json_null() : json_integer(shard));
    if (job->settings.format == &oq_format_mlx && job->settings.scheme.quantizes_tables) /* no saved block has them */
        failed |= json_object_set_new(all, "storage of the embedding", json_string("packed"));
    failed |= json_object_set_new(all, "set of side files", checksum(side_files_crc32(&job->export)));
    if (!failed)
        return all;
    json_decref(all);
    return NULL;
}

uint32_t oq_job_fingerprint(const oq_job *job) {
    json_t *all = oq_output_identity(job);
    uint32_t crc32 = oq_json_crc32(all);
    json_decref(all);
    return crc32;
}
