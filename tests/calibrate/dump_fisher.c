/* dump-fisher MODEL: measures the Fisher information on all training windows, and prints it with their ids and skips as
 * JSON, for tests/python/test_fisher.py. */
#include "tests/support/rig.h"
#include "tests/support/testing.h"

static json_t *matrix_of(const oq_state *state, oq_fisher_part part) {
    float *values = calloc(part.rows * part.rows, sizeof *values);
    json_t *matrix = json_array();
    require(values);
    oq_fisher_matrix(&state->fisher, state->runner.device, part, (oq_share){0, part.rows}, values);
    for (size_t i = 0; i < part.rows * part.rows; i++)
        json_array_append_new(matrix, json_real(i % part.rows <= i / part.rows ? values[i] : 0));
    free(values);
    return matrix;
}

int main(int argc, char **argv) {
    oq_error err;
    rig r;
    require(argc == 2);
    oq_calibrate_options options = rig_options(argv[1]);
    options.method = "best";
    options.fisher_tokens = 1000000;
    options.sampled_tokens = 0;
    options.batch_size = 3;
    options.device.compute_type = "f32";
    rig_open(&r, options);
    oq_state *state = &r.job.state;
    assert_ok(oq_survey_model(state, NULL, &err));

    json_t *ids = json_array(), *skips = json_array(), *matrices = json_object();
    oq_windows windows = r.job.samples.windows;
    windows.count = r.job.samples.n_training;
    for (size_t i = 0; i < windows.count * windows.length; i++)
        json_array_append_new(ids, json_integer(windows.ids[i]));
    for (size_t i = 0; i < windows.count; i++)
        json_array_append_new(skips, json_integer(windows.skips[i]));
    for (size_t index = 0; index < r.job.source.model.architecture.n_blocks; index++) {
        assert_ok(oq_runner_select(&state->runner, index, &err));
        oq_fisher_select(&state->fisher, &state->runner);
        for (oq_value i = 0; i < r.block->graph.count; i++) {
            oq_fisher_part part = oq_fisher_part_of(&r.block->graph, i);
            if (part.rows)
                json_object_set_new(matrices, r.block->graph.nodes[i].layers[0].name, matrix_of(state, part));
        }
    }
    json_t *all = json_pack("{s:o, s:o, s:o}", "ids", ids, "skips", skips, "matrices", matrices);
    require(json_dumpf(all, stdout, JSON_COMPACT) == 0);
    json_decref(all);
    rig_close(&r);
    return 0;
}
