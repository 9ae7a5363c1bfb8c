/* Whole calibrations of tiny models, through the public interface. */
#include <zlib.h>

#include "lib/calibrate/method.h"
#include "lib/output/workspace.h"
#include "tests/support/rig.h"
#include "tests/support/scratch.h"
#include "tests/support/tiny_model.h"

typedef struct {
    double kl, worst_ratio; /* of a block's loss to RTN's */
    size_t blocks_with_let, steps;
    unsigned long weights_checksum;
    bool is_rtn;
} outcome;

static unsigned long file_checksum(const char *path) {
    oq_error err;
    oq_mapped_file file;
    assert_ok(oq_map_file(path, &file, &err));
    unsigned long checksum = crc32_z(0, file.data, file.size);
    oq_unmap_file(&file);
    return checksum;
}

static outcome calibrate(oq_calibrate_options options) {
    oq_error err;
    char *text;
    assert_ok(oq_calibrate(&options, NULL, &text, &err));
    json_t *report = json_loads(text, 0, NULL), *blocks;
    outcome result = {.weights_checksum = file_checksum("out/model.safetensors")};
    require(json_unpack(report, "{s:o, s:{s:f}}", "blocks", &blocks, "eval", "kl", &result.kl) == 0);
    require(json_array_size(blocks) == 2);
    const char *kept;
    require(json_unpack(report, "{s:{s:s}}", "whole_model", "kept", &kept) == 0);
    result.is_rtn = strcmp(kept, "rtn") == 0;
    for (size_t i = 0; i < json_array_size(blocks); i++) {
        double loss, rtn_loss;
        int let, steps;
        require(json_unpack(json_array_get(blocks, i), "{s:f, s:f, s:b, s:i}", "loss", &loss, "rtn_loss", &rtn_loss,
                            "let", &let, "steps", &steps) == 0);
        require(loss > 0 && loss <= rtn_loss);
        result.worst_ratio = fmax(result.worst_ratio, loss / rtn_loss);
        result.blocks_with_let += (size_t)let;
        result.steps += (size_t)steps;
    }
    json_decref(report);
    free(text);
    return result;
}

static oq_calibrate_options options_for(tiny_model model) {
    oq_error err;
    assert_ok(tiny_model_write("model", model, &err));
    return rig_options("model");
}

static double rtn_kl(oq_calibrate_options options) {
    options.method = "rtn";
    outcome result = calibrate(options);
    require(result.worst_ratio == 1 && result.steps == 0);
    return result.kl;
}

static void lwc_and_let_train_for_many_steps_on_a_grouped_query_model(void **state) {
    (void)state;
    oq_calibrate_options options = options_for((tiny_model){.config = tiny_llama});
    options.wbits = 3;
    double rtn = rtn_kl(options);
    options.method = "omniquant";
    options.let = OQ_ON;
    options.epochs = 0;
    outcome start = calibrate(options);
    options.epochs = 60;
    outcome trained = calibrate(options);
    assert_int_equal(trained.steps, 2 * 60 * 8);
    assert_int_equal(trained.blocks_with_let, 2);
    require(trained.worst_ratio < start.worst_ratio && trained.kl < 0.85 * rtn);
}

static void originals_are_byte_identical_after_calibration(void **state) {
    (void)state;
    oq_calibrate_options options = options_for((tiny_model){.config = tiny_llama_with_biases, .mixed = true});
    unsigned long on_disk = file_checksum("model/model.safetensors");
    calibrate(options);
    assert_int_equal(file_checksum("model/model.safetensors"), on_disk);

    rig r;
    oq_error err;
    rig_open(&r, options);
    const oq_runner *runner = &r.job.state.runner;
    assert_ok(oq_survey_model(&r.job.state, NULL, &err));
    unsigned long on_device = crc32_z(0, runner->slab, runner->slab_bytes);
    assert_ok(oq_calibrate_block(&r.job.state, NULL, false, NULL, &err));
    require(r.job.state.tuner.result.let && r.job.state.tuner.result.steps > 0);
    assert_int_equal(crc32_z(0, runner->slab, runner->slab_bytes), on_device);
    rig_close(&r);
}

static void models_stored_in_f16_bf16_f32_or_a_mix_all_calibrate(void **state) {
    (void)state;
    const char *const configs[] = {tiny_llama_with_biases, tiny_gpt2};
    for (size_t trial = 0; trial < 8; trial++) {
        tiny_model model = {configs[trial / 4], (oq_float_type)(trial % 4 % 3), .mixed = trial % 4 == 3};
        oq_calibrate_options options = options_for(model);
        double rtn = rtn_kl(options);
        options.epochs = 10;
        outcome result = calibrate(options);
        if (!(result.worst_ratio < 0.9 && result.kl < rtn))
            stop_test("trial %zu: loss %g of RTN's, KL %g against %g", trial, result.worst_ratio, result.kl, rtn);
    }
}

static void no_block_ends_worse_than_rtn_whatever_the_settings(void **state) {
    (void)state;
    oq_calibrate_options options = options_for((tiny_model){.config = tiny_gpt2, .type = OQ_F16});
    options.format = "dense";
    for (int bits = 2; bits <= 8; bits++) {
        options.wbits = bits;
        options.symmetric = bits % 2;
        options.group_size = bits % 3 ? OQ_GROUP_CHANNEL : 12;
        options.let = bits > 5 ? OQ_ON : OQ_DEFAULT;
        options.alpha = bits > 6 ? 1 : OQ_AUTO;
        options.lwc_lr = options.let_lr = options.rounding_lr = pow(10, bits - 3);
        require(calibrate(options).worst_ratio <= 1);
    }
}

/* With so little to learn from, calibration now and then harms the whole, though it helps each block. */
static void the_whole_model_is_never_worse_than_rtn(void **state) {
    (void)state;
    oq_calibrate_options options = options_for((tiny_model){.config = tiny_llama});
    options.nsamples = 4;
    size_t fallbacks = 0, trials = 40;
    for (size_t seed = 0; seed < trials; seed++) {
        options.seed = (int64_t)seed;
        options.method = "rtn";
        outcome rtn = calibrate(options);
        options.method = seed % 4 ? "omniquant" : "best";
        outcome learned = calibrate(options);
        require(learned.kl <= rtn.kl && learned.is_rtn == (learned.weights_checksum == rtn.weights_checksum));
        fallbacks += learned.is_rtn;
    }
    require(fallbacks > 0 && fallbacks < trials / 2);
}

static void a_run_repeats_exactly_and_every_setting_counts(void **state) {
    (void)state;
    oq_calibrate_options base = options_for((tiny_model){.config = tiny_llama}), changed[16];
    base.wbits = 2; /* so that training always improves on the start, and its settings show */
    for (size_t i = 0; i < OQ_COUNT(changed); i++)
        changed[i] = base;
    changed[1].seed = 3;
    changed[2].epochs = 5;
    changed[3].batch_size = 4;
    changed[4].lwc = OQ_OFF;
    changed[5].let = OQ_OFF;
    changed[6].lwc_lr = 0.02;
    changed[7].let_lr = 0.002;
    changed[8].alpha = 0.5;
    changed[9].aug_loss = true;
    changed[10].nsamples = 8;
    changed[11].effort = "thorough";
    changed[12].method = "omniquant";
    changed[13].second_order = OQ_OFF;
    changed[14].rounding_steps = 10;
    changed[15].rounding_lr = 0.01;

    unsigned long checksum = calibrate(base).weights_checksum;
    for (size_t i = 0; i < OQ_COUNT(changed); i++)
        if ((calibrate(changed[i]).weights_checksum == checksum) != (i == 0))
            stop_test("change %zu", i);
}

static void held_out_windows_are_apart_from_the_training_ones(void **state) {
    (void)state;
    rig r;
    rig_open(&r, options_for((tiny_model){.config = tiny_llama}));
    oq_windows windows = r.job.samples.windows;
    size_t sampled = r.job.settings.sampled_windows;
    require(sampled > 0);
    assert_int_equal(windows.count, TINY_WINDOWS + sampled);
    assert_int_equal(r.job.samples.n_training, TINY_WINDOWS - 1 + sampled);
    for (size_t i = 0; i < windows.count; i++)
        for (size_t k = 0; k < i; k++)
            assert_memory_not_equal(windows.ids + i * TINY_LENGTH, windows.ids + k * TINY_LENGTH,
                                    TINY_LENGTH * sizeof(int32_t));
    rig_close(&r);
}

static void training_windows_spread_over_learned_positions(void **state) {
    (void)state;
    rig r;
    rig_open(&r, options_for((tiny_model){.config = tiny_gpt2}));
    const oq_samples *samples = &r.job.samples;
    const oq_checkpoint *source = &r.job.source;
    size_t width = source->model.architecture.width, room = source->model.architecture.max_positions - TINY_LENGTH;
    const uint32_t *skips = samples->windows.skips;
    require(skips[0] == 0 && skips[samples->n_training] == 0);
    require(skips[samples->n_training - 1] > room / 2 && skips[samples->n_training - 1] <= room);
    const float *stream = (const float *)r.job.state.streams.quantized.store.data;
    for (size_t i = 0; i < (size_t)TINY_WINDOWS * TINY_LENGTH; i++) {
        size_t position = i % TINY_LENGTH ? i % TINY_LENGTH + skips[i / TINY_LENGTH] : 0;
        require(stream[i * width] ==
                oq_load_float(source->outer[OQ_EMBEDDING]->data, OQ_F32, (size_t)samples->windows.ids[i] * width) +
                    oq_load_float(source->outer[OQ_POSITIONS]->data, OQ_F32, position * width));
    }
    rig_close(&r);
}

/* Counts the calls that would make the host wait for a GPU. */
static const oq_backend *real_ops;
static size_t waits;

static void counted_upload(oq_device *device, void *to, const void *host, size_t bytes) {
    waits++;
    real_ops->upload(device, to, host, bytes);
}

static oq_status counted_download(oq_device *device, void *host, const void *from, size_t bytes, oq_error *err) {
    waits++;
    return real_ops->download(device, host, from, bytes, err);
}

static void steps_neither_wait_for_the_device_nor_allocate(void **state) {
    (void)state;
    size_t waits_with[2], steps_with[2];
    for (size_t i = 0; i < 2; i++) {
        rig r;
        oq_error err;
        oq_calibrate_options options = options_for((tiny_model){.config = tiny_llama});
        options.let = OQ_ON;
        options.wbits = 3; /* so that LET wins both times, and its fold is checked */
        options.epochs = 2;
        options.rounding_steps = i ? 30 : 2;
        options.batch_size = i ? 1 : 15;
        rig_open(&r, options);
        assert_ok(oq_survey_model(&r.job.state, NULL, &err));
        real_ops = r.job.device->ops;
        oq_backend counting = *real_ops;
        counting.upload = counted_upload;
        counting.download = counted_download;
        counting.allocate = NULL;
        counting.sync = NULL;
        r.job.device->ops = &counting;
        waits = 0;
        assert_ok(oq_calibrate_block(&r.job.state, NULL, false, NULL, &err));
        r.job.device->ops = real_ops;
        waits_with[i] = waits;
        steps_with[i] = r.job.state.tuner.result.steps;
        rig_close(&r);
    }
    assert_int_equal(steps_with[1], 15 * steps_with[0]);
    assert_int_equal(waits_with[1], waits_with[0]);
}

static bool count_down(void *context, const char *stage, double fraction) {
    require(*stage && fraction >= 0 && fraction <= 1 + 1e-9);
    return --*(int *)context > 0;
}

static void a_run_stopped_at_any_point_writes_no_output_and_resumes_to_the_same_one(void **state) {
    (void)state;
    oq_calibrate_options options = options_for((tiny_model){.config = tiny_llama});
    options.nsamples = 4;
    options.epochs = 1;
    options.rounding_steps = options.polish_steps = 2;
    unsigned long unbroken = calibrate(options).weights_checksum;
    oq_error err;
    char *text;
    int calls = 1;
    for (;; calls++) {
        int left = calls;
        require(oq_remove_tree("out"));
        oq_status status = oq_calibrate(&options, &(oq_progress){count_down, NULL, &left}, &text, &err);
        if (status == OQ_OK)
            break;
        assert_int_equal(status, OQ_ERR_CANCELLED);
        require(!oq_is_directory("out"));
        require(oq_is_directory(".out.omniq-staging") == oq_is_file(".out.omniq-staging/progress/block-0"));
        require(oq_is_directory(".out.omniq-staging") == (strstr(err.message, "resumes") != NULL));
        assert_int_equal(calibrate(options).weights_checksum, unbroken);
        require(!oq_is_directory(".out.omniq-staging"));
    }
    require(calls > 30);
    free(text);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(lwc_and_let_train_for_many_steps_on_a_grouped_query_model),
        scratch_test(originals_are_byte_identical_after_calibration),
        scratch_test(models_stored_in_f16_bf16_f32_or_a_mix_all_calibrate),
        scratch_test(no_block_ends_worse_than_rtn_whatever_the_settings),
        scratch_test(the_whole_model_is_never_worse_than_rtn),
        scratch_test(a_run_repeats_exactly_and_every_setting_counts),
        scratch_test(held_out_windows_are_apart_from_the_training_ones),
        scratch_test(training_windows_spread_over_learned_positions),
        scratch_test(steps_neither_wait_for_the_device_nor_allocate),
        scratch_test(a_run_stopped_at_any_point_writes_no_output_and_resumes_to_the_same_one),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
