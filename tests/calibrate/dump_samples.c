/* dump-samples MODEL: has the model write a few texts, and prints their ids and the uniform number that drew each as
 * JSON, for tests/python/test_sampling.py. */
#include "kernels/philox.h"
#include "lib/run/sampler.h"
#include "tests/support/rig.h"
#include "tests/support/testing.h"

enum { TEXTS = 5, LENGTH = 20, OPENING = 3 };

int main(int argc, char **argv) {
    oq_error err;
    rig r;
    require(argc == 2);
    oq_calibrate_options options = rig_options(argv[1]);
    options.sampled_tokens = 0;
    options.device.compute_type = "f32";
    rig_open(&r, options);

    int32_t ids[TEXTS][LENGTH];
    uint32_t draws[LENGTH][TEXTS];
    for (size_t text = 0; text < TEXTS; text++)
        for (size_t i = 0; i < LENGTH; i++) {
            ids[text][i] = i < OPENING ? (int32_t)(7 * text + i) : -1;
            draws[i][text] = oq_philox_word(text, i);
        }
    oq_sampler sampler;
    assert_ok(oq_sampler_plan(&sampler, r.job.device, &r.job.source, TEXTS + 1, LENGTH, &err));
    assert_ok(oq_sampler_open(&sampler, &err));
    for (size_t i = 1; i < LENGTH; i++)
        assert_ok(oq_sample_position(&sampler, (oq_windows){&ids[0][0], TEXTS, LENGTH, NULL}, i, draws[i], &err));
    oq_sampler_close(&sampler);

    json_t *tokens = json_array();
    for (size_t text = 0; text < TEXTS; text++)
        for (size_t i = 0; i < LENGTH; i++)
            json_array_append_new(tokens, json_pack("[i, f]", ids[text][i], draws[i][text] * 0x1p-32));
    require(json_dumpf(tokens, stdout, JSON_COMPACT) == 0);
    json_decref(tokens);
    rig_close(&r);
    return 0;
}
