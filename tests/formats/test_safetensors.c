/* The safetensors reader on odd and damaged files. */
#include <stdio.h>

#include "kernels/philox.h"
#include "lib/formats/checkpoint.h"
#include "tests/support/scratch.h"
#include "tests/support/tiny_model.h"

static oq_status open_with_header(const char *header, size_t data_bytes, oq_error *err) {
    uint8_t file[1024] = {0};
    uint64_t length = (uint64_t)snprintf((char *)file + 8, sizeof file - 8, "%s", header);
    memcpy(file, &length, sizeof length);
    scratch_write("model.safetensors", file, 8 + length + data_bytes);
    oq_tensor_set set = {0};
    oq_status status = oq_tensor_set_open_directory(&set, ".", err);
    oq_tensor_set_free(&set);
    return status;
}

#define ENTRY(name, dtype, shape, range)                                                                               \
    "\"" name "\":{\"dtype\":\"" dtype "\",\"shape\":[" shape "],\"data_offsets\":[" range "]}"

static void scalars_empty_tensors_and_any_order_are_legal(void **state) {
    (void)state;
    oq_error err;
    assert_ok(open_with_header("{" ENTRY("b", "F32", "", "3,7") "," ENTRY("c", "F16", "0,5", "3,3") "," ENTRY(
                                   "a", "BOOL", "3", "0,3") ",\"__metadata__\":{\"format\":\"pt\"}} ",
                               7, &err));
}

static void damaged_headers_are_refused_by_cause(void **state) {
    (void)state;
    oq_error err;
    assert_refused(open_with_header("{" ENTRY("a", "F32", "2", "0,8") "}", 7, &err), "truncated: tensor a");
    assert_refused(open_with_header("{" ENTRY("a", "F32", "2", "0,8") "}", 9, &err), "after its last tensor");
    assert_refused(open_with_header("{" ENTRY("a", "F32", "3", "0,8") "}", 8, &err), "do not fit its shape");
    assert_refused(open_with_header("{" ENTRY("a", "F32", "2", "8,0") "}", 8, &err), "do not fit its shape");
    assert_refused(open_with_header("{" ENTRY("a", "F32", "-2", "0,8") "}", 8, &err), "no valid dtype and shape");
    assert_refused(open_with_header("{" ENTRY("a", "F33", "2", "0,8") "}", 8, &err), "no valid dtype and shape");
    assert_refused(open_with_header("{" ENTRY("a", "F32", "4294967296,4294967296", "0,0") "}", 0, &err),
                   "no valid dtype and shape");
    assert_refused(open_with_header("{" ENTRY("a", "F32", "2", "0,8") "," ENTRY("b", "F32", "1", "4,8") "}", 8, &err),
                   "overlaps");
    assert_refused(open_with_header("{\"a\":", 8, &err), "not valid JSON");
    assert_refused(open_with_header("[1, 2, 3]", 8, &err), "not a safetensors file");
}

static void a_model_with_a_changed_header_byte_opens_or_is_refused(void **state) {
    (void)state;
    oq_error err;
    oq_mapped_file file;
    assert_ok(tiny_model_write("model", (tiny_model){.config = tiny_gpt2, .type = OQ_F16}, &err));
    assert_ok(oq_map_file("model/model.safetensors", &file, &err));
    size_t size = file.size, refusals = 0;
    uint8_t *bytes = malloc(size);
    require(bytes);
    memcpy(bytes, file.data, size);
    oq_unmap_file(&file);
    for (uint64_t trial = 0; trial < 200; trial++) {
        size_t at = oq_philox_word(trial, 0) % 2000;
        uint8_t before = bytes[at];
        bytes[at] = (uint8_t) "0123456789,:[]{}\"-.e\xff"[oq_philox_word(trial, 1) % 22];
        scratch_write("model/model.safetensors", bytes, size);
        bytes[at] = before;
        oq_checkpoint checkpoint = {0};
        oq_status status = oq_checkpoint_open(&checkpoint, "model", &err);
        require(status == OQ_OK ||
                ((status == OQ_ERR_INPUT || status == OQ_ERR_UNSUPPORTED) && strstr(err.message, "model")));
        refusals += status != OQ_OK;
        oq_checkpoint_free(&checkpoint);
    }
    require(refusals > 150);
    free(bytes);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(scalars_empty_tensors_and_any_order_are_legal),
        scratch_test(damaged_headers_are_refused_by_cause),
        scratch_test(a_model_with_a_changed_header_byte_opens_or_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
