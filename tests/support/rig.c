#include "tests/support/rig.h"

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
    assert_ok(oq_workbench_open(&job->bench, NULL, NULL, NULL, &err));
    r->block = &job->bench.runner.block;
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
    oq_workbench *bench = &r->job.bench;
    float *input = oq_block_input(r->block);
    oq_stream_read(&bench->quantized, 0, r->job.settings.batch, input);
    for (size_t i = 0; i < r->job.settings.batch * bench->runner.window_bytes / sizeof(float); i++)
        bench->trainer.target[i] = input[i] + 0.5F * tiny_noise(77, i);
}
