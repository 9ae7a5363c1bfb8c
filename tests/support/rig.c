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
    assert_ok(oq_open_device(&options.device, NULL, &job->device, &err));
    assert_ok(oq_checkpoint_open(&job->source, options.model, &err));
    assert_ok(oq_choose_settings(&options, &job->source.model, job->device, &job->settings, &err));
    assert_ok(oq_read_samples(&options, &job->source.model, NULL, &job->settings, &job->samples, &err));
    oq_choose_schedule(&options, job->samples.n_training, &job->settings);
    assert_ok(oq_workbench_plan(&job->bench, job->device, &job->source, &job->settings, &job->samples, &err));
    assert_ok(oq_workbench_open(&job->bench, NULL, &err));
    r->block = &job->bench.runner.block;
}

void rig_close(rig *r) {
    oq_workbench_close(&r->job.bench);
    oq_export_free(&r->job.export);
    oq_samples_free(&r->job.samples);
    oq_checkpoint_free(&r->job.source);
    oq_device_close(r->job.device);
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
