/* Choosing a device, and how the CUDA back end behaves around its ops. The card is the emulated one.
 * usage: test-device EMULATED-MODULE STALE-MODULE */
#include <dlfcn.h>
#include <stdio.h>

#include "tests/kernels/harness.h"
#include "tests/support/scratch.h"

static char *emulated_module, *stale_module;
static oq_error err;

static int reset_card(void **state) {
    static const char *const settings[] = {
        "OMNIQ_EMULATED_GPUS",  "OMNIQ_EMULATED_CAPABILITY",      "OMNIQ_EMULATED_MEMORY_MIB",
        "OMNIQ_EMULATED_ORDER", "OMNIQ_EMULATED_FAULT_AT_LAUNCH", "OMNIQ_CUDA_PROFILE"};
    for (size_t i = 0; i < OQ_COUNT(settings); i++)
        unsetenv(settings[i]);
    setenv("OMNIQ_CUDA_MODULE", emulated_module, 1);
    return scratch_enter(state);
}

static oq_device *opened(const char *name, const char *compute_type) {
    oq_device *device;
    assert_ok(oq_device_open(&(oq_device_request){.name = name, .compute_type = compute_type}, &device, &err));
    return device;
}

static void expect_device(const char *name, const char *compute_type, const char *chosen, oq_float_type type) {
    oq_device *device = opened(name, compute_type);
    assert_string_equal(device->name, chosen);
    assert_int_equal(device->compute_type, type);
    assert_string_equal(device->note, "");
    oq_device_close(device);
}

static void expect_refusal(const char *name, const char *compute_type, oq_status status, const char *words) {
    oq_device *device;
    oq_status got = oq_device_open(&(oq_device_request){.name = name, .compute_type = compute_type}, &device, &err);
    assert_refused(got, words);
    assert_int_equal(got, status);
}

/* `cuda` is refused with these words, and `auto` takes the CPU and gives them as its reason. */
static void expect_fallback(const char *words) {
    expect_refusal("cuda", NULL, OQ_ERR_UNSUPPORTED, words);
    oq_device *device = opened(NULL, NULL);
    assert_string_equal(device->name, "cpu");
    require(strstr(device->note, words) && !strchr(device->note, '\n'));
    oq_device_close(device);
}

static void devices_are_chosen_by_name(void **state) {
    (void)state;
    setenv("OMNIQ_EMULATED_GPUS", "2", 1);
    expect_device(NULL, NULL, "cuda:0", OQ_BF16);
    expect_device("auto", "auto", "cuda:0", OQ_BF16);
    expect_device("cuda:1", NULL, "cuda:1", OQ_BF16);
    expect_device("cpu", "f32", "cpu", OQ_F32);
    expect_refusal("cuda:2", NULL, OQ_ERR_INPUT, "--device cuda:2: CUDA finds 2 GPUs");
    static const char *const wrong[] = {"", "gpu", "cuda:", "cuda:-1", "cuda:1x", "cuda1", "cuda:99999999999"};
    for (size_t i = 0; i < OQ_COUNT(wrong); i++)
        expect_refusal(wrong[i], NULL, OQ_ERR_INPUT, "--device must be");
}

static void the_compute_type_follows_the_card(void **state) {
    (void)state;
    setenv("OMNIQ_EMULATED_CAPABILITY", "80", 1);
    expect_device("cuda", NULL, "cuda:0", OQ_BF16);
    expect_device("cuda", "f16", "cuda:0", OQ_F16);
    expect_device("cuda", "f32", "cuda:0", OQ_F32);
    setenv("OMNIQ_EMULATED_CAPABILITY", "75", 1);
    expect_refusal("cuda", "bf16", OQ_ERR_UNSUPPORTED, "bf16 needs sm_80");
    setenv("OMNIQ_CPU_ISA", "portable", 1);
    expect_refusal("auto", "bf16", OQ_ERR_UNSUPPORTED, "bf16 needs sm_80");
    expect_refusal("cpu", "bf16", OQ_ERR_UNSUPPORTED, "bf16: the CPU needs AVX-512 with bf16");
    unsetenv("OMNIQ_CPU_ISA");
    setenv("OMNIQ_EMULATED_CAPABILITY", "70", 1);
    expect_device("cuda", NULL, "cuda:0", OQ_F16);
    setenv("OMNIQ_EMULATED_CAPABILITY", "61", 1);
    expect_device("cuda", NULL, "cuda:0", OQ_F32);
    expect_refusal("cuda", "f16", OQ_ERR_UNSUPPORTED, "f16 needs sm_70");
    expect_refusal("cpu", "f16", OQ_ERR_UNSUPPORTED, "f16: the CPU computes in f32 or bf16");
    expect_refusal("cuda", "tf32", OQ_ERR_INPUT, "not 'tf32'");
}

static void without_a_usable_card_auto_says_why(void **state) {
    (void)state;
    setenv("OMNIQ_EMULATED_CAPABILITY", "35", 1);
    expect_fallback("-Dcuda-architectures=35");
    setenv("OMNIQ_EMULATED_GPUS", "0", 1);
    expect_fallback("CUDA finds no GPU");
}

static void without_a_usable_module_auto_says_why(void **state) {
    (void)state;
    setenv("OMNIQ_CUDA_MODULE", "./absent.so", 1);
    expect_fallback("cannot load the CUDA back end");
    setenv("OMNIQ_CUDA_MODULE", stale_module, 1);
    expect_fallback("not the CUDA back end of this version");
}

/* Whatever the machine has, the real module loads and gives an answer of its own. */
static void the_module_of_this_build_is_found(void **state) {
    (void)state;
    unsetenv("OMNIQ_CUDA_MODULE");
#ifdef OQ_HAVE_CUDA_MODULE
    oq_device *device = opened(NULL, NULL);
    if (strcmp(device->name, "cuda:0") != 0 && !strstr(device->note, "NVIDIA driver") && !strstr(device->note, "GPU") &&
        !strstr(device->note, "cannot run on"))
        stop_test("%s", device->note);
    oq_device_close(device);
#else
    expect_fallback("this build has no CUDA back end");
#endif
}

static void running_out_of_memory_leaves_the_device_usable(void **state) {
    (void)state;
    setenv("OMNIQ_EMULATED_MEMORY_MIB", "48", 1);
    oq_device *device = opened("cuda", NULL);
    size_t available = device->ops->available_bytes(device);
    void *address;
    assert_int_equal(device->ops->allocate(device, OQ_DEVICE_MEMORY, available + 1, &address, &err), OQ_ERR_MEMORY);
    require(strstr(err.message, "16 MiB free"));
    assert_int_equal(device->ops->allocate(device, OQ_DEVICE_MEMORY, SIZE_MAX, &address, &err), OQ_ERR_MEMORY);
    assert_int_equal(device->ops->allocate(device, OQ_PINNED_MEMORY, SIZE_MAX, &address, &err), OQ_ERR_MEMORY);
    assert_ok(device->ops->allocate(device, OQ_DEVICE_MEMORY, available, &address, &err));
    assert_int_equal(device->ops->available_bytes(device), 0);
    device->ops->release(device, OQ_DEVICE_MEMORY, address);
    assert_ok(device->ops->sync(device, &err));
    oq_device_close(device);
    setenv("OMNIQ_EMULATED_MEMORY_MIB", "1", 1);
    expect_refusal("cuda", NULL, OQ_ERR_DEVICE, "starting cuBLAS: out of memory");
}

static float *device_floats(oq_device *device, size_t count) {
    void *address;
    assert_ok(device->ops->allocate(device, OQ_DEVICE_MEMORY, count * sizeof(float), &address, &err));
    device->ops->clear(device, address, count * sizeof(float));
    return address;
}

static void release_and_close(oq_device *device, float *x) {
    device->ops->release(device, OQ_DEVICE_MEMORY, x);
    oq_device_close(device);
}

static void a_fault_is_reported_by_every_later_wait(void **state) {
    (void)state;
    setenv("OMNIQ_EMULATED_FAULT_AT_LAUNCH", "2", 1);
    oq_device *device = opened("cuda", NULL);
    float *x = device_floats(device, 1), value;
    oq_map_op op = {1, OQ_EXP, x, x};
    device->ops->map(device, &op);
    assert_ok(device->ops->download(device, &value, x, sizeof value, &err));
    require(value == 1);
    device->ops->map(device, &op);
    assert_refused(device->ops->download(device, &value, x, sizeof value, &err), "illegal memory access");
    device->ops->map(device, &op);
    assert_int_equal(device->ops->sync(device, &err), OQ_ERR_DEVICE);
    require(strstr(err.message, "cuda:0 failed in or before a download"));
    release_and_close(device, x);
}

static void an_op_beyond_the_reserved_extents_fails(void **state) {
    (void)state;
    oq_device *device = opened("cuda", "f32");
    assert_ok(oq_device_reserve(device, &(oq_extents){.windows = 1, .length = 2, .shape = {1, 1, 2}}, &err));
    float *x = device_floats(device, 800);
    oq_attention_op op = {1, 100, {1, 1, 2}, 1, .qkv = (oq_operand *)x, .y = (oq_operand *)(x + 600)};
    device->ops->attention_forward(device, &op);
    assert_refused(device->ops->sync(device, &err), "oq_device_reserve");
    release_and_close(device, x);
}

static void a_shape_beyond_the_launch_limits_fails(void **state) {
    (void)state;
    oq_device *device = opened("cuda", NULL);
    float *x = device_floats(device, 1);
    device->ops->map(device, &(oq_map_op){(size_t)1 << 40, OQ_EXP, x, x});
    assert_refused(device->ops->sync(device, &err), "more blocks than one launch can have");
    release_and_close(device, x);
}

/* The stalls that the harness asks for, by allocating, uploading and releasing, are set apart from any others. */
static const oq_backend *real_ops;
static size_t (*host_stalls)(void), requested_stalls;

static oq_status counted_allocate(oq_device *device, oq_memory_kind kind, size_t bytes, void **address, oq_error *e) {
    size_t before = host_stalls();
    oq_status status = real_ops->allocate(device, kind, bytes, address, e);
    requested_stalls += host_stalls() - before;
    return status;
}

static void counted_release(oq_device *device, oq_memory_kind kind, void *address) {
    size_t before = host_stalls();
    real_ops->release(device, kind, address);
    requested_stalls += host_stalls() - before;
}

static void counted_upload(oq_device *device, void *to, const void *host, size_t bytes) {
    size_t before = host_stalls();
    real_ops->upload(device, to, host, bytes);
    requested_stalls += host_stalls() - before;
}

static void no_op_waits_or_allocates(void **state) {
    (void)state;
    oq_device *device = opened("cuda", NULL);
    void *module = dlopen(emulated_module, RTLD_NOW), *symbol = dlsym(module, "oq_emulated_host_stalls");
    require(symbol);
    memcpy(&host_stalls, &symbol, sizeof symbol);
    oq_backend counted = *(real_ops = device->ops);
    counted.allocate = counted_allocate;
    counted.release = counted_release;
    counted.upload = counted_upload;
    device->ops = &counted;
    size_t before = host_stalls();
    const op_case *lists[] = {weight_cases, layer_cases, training_cases};
    for (size_t list = 0; list < OQ_COUNT(lists); list++)
        for (const op_case *what = lists[list]; what->name; what++)
            for (size_t variant = 0; variant < 5; variant++) {
                trial t;
                trial_begin(&t, device, device->compute_type, variant);
                what->run(&t);
                trial_end(&t);
                if (host_stalls() - before != requested_stalls)
                    stop_test("%s made the host wait", what->name);
            }
    require(requested_stalls > 0);
    device->ops = real_ops;
    oq_device_close(device);
    dlclose(module);
}

static void the_profile_counts_each_kernel(void **state) {
    (void)state;
    setenv("OMNIQ_CUDA_PROFILE", "profile.txt", 1);
    oq_device *device = opened("cuda", NULL);
    float *x = device_floats(device, 1);
    for (int i = 0; i < 5000; i++) /* more than there are events */
        device->ops->map(device, &(oq_map_op){1, OQ_SIGMOID, x, x});
    release_and_close(device, x);
    char text[1024] = "";
    FILE *file = fopen("profile.txt", "re");
    require(file && fread(text, 1, sizeof text - 1, file) > 0);
    fclose(file);
    const char *map = strstr(text, "\nmap "), *clear = strstr(text, "\nclear ");
    require(strstr(text, "emulated GPU") && map && clear);
    assert_int_equal(strtol(map + strlen("\nmap "), NULL, 10), 5000);
    assert_int_equal(strtol(clear + strlen("\nclear "), NULL, 10), 1);
    setenv("OMNIQ_CUDA_PROFILE", "absent/profile.txt", 1);
    expect_refusal("cuda", NULL, OQ_ERR_DEVICE, "OMNIQ_CUDA_PROFILE=absent/profile.txt");
}

#define card_test(function) cmocka_unit_test_setup_teardown(function, reset_card, scratch_leave)

int main(int argc, char **argv) {
    if (argc != 3 || !(emulated_module = realpath(argv[1], NULL)) || !(stale_module = realpath(argv[2], NULL)))
        return 2;
    const struct CMUnitTest tests[] = {
        card_test(devices_are_chosen_by_name),
        card_test(the_compute_type_follows_the_card),
        card_test(without_a_usable_card_auto_says_why),
        card_test(without_a_usable_module_auto_says_why),
        card_test(the_module_of_this_build_is_found),
        card_test(running_out_of_memory_leaves_the_device_usable),
        card_test(a_fault_is_reported_by_every_later_wait),
        card_test(an_op_beyond_the_reserved_extents_fails),
        card_test(a_shape_beyond_the_launch_limits_fails),
        card_test(no_op_waits_or_allocates),
        card_test(the_profile_counts_each_kernel),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
