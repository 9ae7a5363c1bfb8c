#include "lib/calibrate/checking.h"

#include "lib/calibrate/identity.h"

static bool goes_on(void *context, const char *stage, double fraction) {
    (void)stage, (void)fraction;
    return !((oq_job *)context)->stops_checking;
}

static oq_status check_quietly(void *context, oq_error *err) {
    oq_job *job = context;
    return oq_checkpoint_check_values(&job->source, &(oq_progress){goes_on, NULL, job}, &job->checked_crc32, err);
}

static oq_status identify(oq_job *job, oq_error *err) {
    json_decref(job->identity);
    job->identity = oq_job_identity(job);
    return oq_check_ranks_agree(job->options->team, job->identity, err);
}

oq_status oq_start_checking(oq_job *job, oq_error *err) {
    const oq_calibrate_options *options = job->options;
    oq_shared_work *shared = job->shared;
    if (job->may_check_late && !job->device->is_host && !options->team && !options->dry_run &&
        options->target_bits == OQ_AUTO) {
        OQ_TRY(identify(job, err));
        job->is_unconfirmed = true;
        oq_background_start(&job->checking, job->device, check_quietly, job);
        return OQ_OK;
    }
    if (!shared->weights_checked)
        OQ_TRY(oq_checkpoint_check_values(&job->source, &job->sharing, &shared->weights_crc32, err));
    shared->weights_checked = true;
    return identify(job, err);
}

oq_status oq_finish_checking(oq_job *job, oq_error *err) {
    if (!job->is_unconfirmed)
        return OQ_OK;
    job->is_unconfirmed = false;
    OQ_TRY(oq_background_finish(&job->checking, err));
    job->shared->weights_crc32 = job->checked_crc32;
    OQ_TRY(identify(job, err));
    if (!job->resume.is_provisional)
        return OQ_OK;
    OQ_TRY(oq_block_writer_wait(&job->writer, err));
    return oq_resume_confirm(&job->resume, job->identity, job->source.model.architecture.n_blocks, err);
}

oq_status oq_explain_by_checking(oq_job *job, oq_status status, oq_error *err) {
    oq_error found;
    job->stops_checking = status == OQ_ERR_CANCELLED;
    if (status == OQ_OK || oq_finish_checking(job, &found) != OQ_ERR_INPUT)
        return status;
    *err = found;
    return OQ_ERR_INPUT;
}
