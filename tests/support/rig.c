#include "tests/support/rig.h"

#include "lib/calibrate/stages/sampling.h"
#include "tests/support/testing.h"
#include "tests/support/tiny_model.h"

oq_calibrate_options rig_options(const char *model) {
    static oq_path tokens;
    static const char *const calib[] = {tokens.text};
    oq_error err;
    assert_ok(oq_path_join(&tokens, model, "tokens.npy", &err));
    oq_calibrate_options options = oq_calibrate_defaults();
    options.model = model;
    options.output = "out";
    options.overwrite = true;
    options.device.device = "cpu";
    options.device.threads = 1;
    options.calib = calib;
    options.n_calib = 1;
    options.batch_size = 2;
    return options;
}

void rig_open(rig *r, oq_calibrate_options options) {
    oq_error err;
    *r = (rig){.options = options};
    oq_job *job = &r->job;
    *job = (oq_job){.options = &r->options, .shared = &r->shared};
    r->options.output = NULL;
    r->options.dry_run = true;
    assert_ok(oq_job_prepare(job, &err));
    if (oq_sampled_tokens(&job->settings))
        assert_ok(oq_sample_windows(job->device, &job->source, &job->settings, &job->samples, NULL, NULL, &err));
    assert_ok(oq_state_open(&job->state, NULL, NULL, NULL, &err));
    r->block = &job->state.runner.block;
    r->trainer = &job->state.tuner.trainer;
}

void rig_close(rig *r) {
    oq_job_free(&r->job);
    oq_shared_work_free(&r->shared);
}

void rig_randomize(rig *r, uint64_t seed) {
    for (size_t i = 0; i < r->block->n_parameters; i++)
        r->block->parameters[i] = i < r->block->n_logits ? 2 + 0.7F * tiny_noise(seed, i) : 0.3F * tiny_noise(seed, i);
}

void rig_load_batch(rig *r) {
    const oq_streams *s = &r->job.state.streams;
    float *input = oq_block_input(r->block);
    oq_stream_read(&s->quantized, 0, r->job.settings.batch, input);
    for (size_t i = 0; i < r->job.settings.batch * s->runner->window_bytes / sizeof(float); i++)
        s->target[i] = input[i] + 0.5F * tiny_noise(77, i);
}

void rig_step(rig *r, oq_weight_mode mode, oq_transforms transforms, float rate) {
    size_t windows = r->job.settings.batch;
    oq_block_build_weights(r->block, mode, transforms);
    oq_trainer_forward(r->trainer, windows, windows, OQ_EXACT);
    oq_block_backward(r->block, windows, OQ_EXACT, false);
    oq_trainer_update(r->trainer, rate, rate);
}
