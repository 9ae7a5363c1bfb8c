/* sampled-text MODEL TOKENS.npy BITS SEED: prints the windows that `--effort standard` samples on a CPU, one on each
 * line, so that another tool can be given the same text. */
#include <stdio.h>
#include <stdlib.h>

#include "lib/calibrate/prepare.h"
#include "lib/calibrate/stages/sampling.h"

static void print_windows(oq_windows windows, size_t first, size_t end) {
    for (size_t i = first * windows.length; i < end * windows.length; i++)
        printf("%d%c", windows.ids[i], (i + 1) % windows.length ? ' ' : '\n');
}

static oq_status sample(oq_job *job, oq_error *err) {
    oq_samples *samples = &job->samples;
    OQ_TRY(oq_job_prepare(job, err));
    if (!oq_sampled_tokens(&job->settings))
        return OQ_FAIL(err, OQ_ERR_INPUT, "this run samples no text");
    OQ_TRY(oq_sample_windows(job->device, &job->source, &job->settings, samples, NULL, NULL, err));
    print_windows(samples->windows, samples->n_given, samples->n_training);
    return OQ_OK;
}

int main(int argc, char **argv) {
    oq_error err = {"usage: sampled-text MODEL TOKENS.npy BITS SEED"};
    oq_status status = OQ_ERR_INPUT;
    if (argc == 5) {
        const char *calib[] = {argv[2]};
        oq_calibrate_options options = oq_calibrate_defaults();
        options.model = argv[1];
        options.calib = calib;
        options.n_calib = 1;
        options.wbits = strtol(argv[3], NULL, 10);
        options.seed = strtol(argv[4], NULL, 10);
        options.effort = "standard";
        options.format = "dense";
        options.device.device = "cpu";
        options.dry_run = true;
        oq_shared_work shared = {0};
        oq_job job = {.options = &options, .shared = &shared};
        status = sample(&job, &err);
        oq_job_free(&job);
        oq_shared_work_free(&shared);
    }
    if (status != OQ_OK)
        fprintf(stderr, "%s\n", err.message);
    return status != OQ_OK;
}
