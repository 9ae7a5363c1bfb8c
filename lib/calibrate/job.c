#include "lib/calibrate/job.h"

oq_score_job oq_job_scoring(const oq_job *job, const oq_checkpoint *written) {
    const oq_samples *samples = &job->samples;
    return (oq_score_job){.device = job->device,
                          .model = written,
                          .reference = &job->source,
                          .host_room = job->host_room,
                          .windows = oq_windows_slice(samples->windows, samples->n_training,
                                                      samples->windows.count - samples->n_training),
                          .team = job->options->team};
}

void oq_job_free(oq_job *job) {
    oq_block_writer_close(&job->writer);
    oq_store_close(&job->source_outputs.store);
    json_t *values[] = {job->report, job->scores, job->blocks, job->identity, job->notes};
    for (size_t i = 0; i < OQ_COUNT(values); i++)
        json_decref(values[i]);
    oq_state_close(&job->state);
    oq_export_free(&job->export);
    oq_resume_close(&job->resume);
    oq_output_close(job->output);
    oq_samples_free(&job->samples);
    oq_checkpoint_free(&job->source);
}

void oq_shared_work_free(oq_shared_work *shared) {
    oq_store_close(&shared->targets.store);
    oq_samples_free(&shared->sampled);
    oq_corpus_free(&shared->corpus);
    oq_device_close(shared->device);
    json_decref(shared->notes);
}
