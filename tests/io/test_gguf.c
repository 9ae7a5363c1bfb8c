/* The GGUF container, sound and damaged. tests/python/test_gguf_container.py compares it with the `gguf` package. */
#include "lib/io/gguf.h"
#include "lib/io/tensor_set.h"
#include "lib/io/tensor_writer.h"
#include "tests/support/scratch.h"

enum { FILE_BYTES = 512 };

static const char data[] = "0123456789abcdefghijklmnopqrstuvwxyz0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ";

static json_t *sample_metadata(void) {
    json_t *tokens = json_pack("[o, s]", json_stringn_nocheck("a\0\xff", 3), "");
    return json_pack("{s:I, s:f, s:b, s:o, s:[i, i], s:[f], s:i, s:i}", "count", (json_int_t)UINT32_MAX, "real", 0.25,
                     "flag", 1, "tokens", tokens, "signed", -1, 2, "scores", -1.5, "split.count", 1,
                     "general.alignmenX", 32);
}

static size_t write_sample(char *bytes) {
    oq_error err;
    oq_tensor_writer writer = {0};
    uint64_t size;
    json_t *metadata = sample_metadata();
    oq_writer_declare(&writer, "first", "", "Q4_0", OQ_MATRIX(2, 64));
    oq_writer_declare(&writer, "other", "", "F16", OQ_VECTOR(3));
    assert_ok(oq_writer_lay_out_gguf(&writer, metadata, &size, &err));
    assert_ok(oq_writer_create(&writer, ".", NULL, &err));
    assert_ok(oq_writer_put(&writer, "other", "", data, &err));
    assert_ok(oq_writer_put_rows(&writer, "first", "", 1, 1, data + 36, &err));
    assert_ok(oq_writer_put_rows(&writer, "first", "", 0, 1, data, &err));
    assert_ok(oq_writer_finish(&writer, &err));
    oq_writer_free(&writer);
    json_decref(metadata);
    oq_mapped_file file;
    assert_ok(oq_map_file("model.gguf", &file, &err));
    require(file.size == size && size % 32 == 0 && size <= FILE_BYTES);
    memcpy(bytes, file.data, size);
    oq_unmap_file(&file);
    return size;
}

/* Reads from the heap, where a sanitizer sees any step past the end. */
static oq_status read_bytes(const char *bytes, size_t size, oq_error *err) {
    uint8_t *copy = malloc(size + !size);
    require(copy);
    oq_shard shard = {.path = "model.gguf", .mapping = {memcpy(copy, bytes, size), size}};
    oq_status status = oq_gguf_read(&shard, err);
    for (size_t i = 0; status == OQ_OK && i < shard.count; i++)
        require(shard.tensors[i].data > copy && shard.tensors[i].data + shard.tensors[i].bytes <= copy + size);
    require(status == OQ_OK || strstr(err->message, "model.gguf"));
    json_decref(shard.header);
    free(shard.tensors);
    free(copy);
    return status;
}

static void what_is_written_reads_back(void **state) {
    (void)state;
    oq_error err;
    char bytes[FILE_BYTES];
    write_sample(bytes);
    oq_tensor_set set = {0};
    assert_ok(oq_tensor_set_open_gguf(&set, "model.gguf", &err));
    json_t *metadata = sample_metadata();
    require(json_equal(metadata, oq_gguf_metadata(set.shards)));
    json_decref(metadata);
    const oq_tensor *first = oq_tensor_set_find(&set, "first");
    require(set.count == 2 && first && first->bytes == 72 && oq_shape_equal(first->shape, OQ_MATRIX(2, 64)));
    assert_string_equal(first->dtype, "Q4_0");
    assert_memory_equal(first->data, data, 72);
    assert_memory_equal(set.tensors[1].data, data, 6);
    oq_tensor_set_free(&set);
}

static void every_truncation_is_refused_and_no_damage_reaches_outside(void **state) {
    (void)state;
    oq_error err;
    char bytes[FILE_BYTES];
    size_t size = write_sample(bytes), padding = 32 - 6;
    for (size_t kept = 0; kept <= size; kept++)
        assert_int_equal(read_bytes(bytes, kept, &err), kept < size - padding ? OQ_ERR_INPUT : OQ_OK);
    for (size_t at = 0; at < size; at++)
        for (unsigned bit = 0; bit < 8; bit++) {
            ((uint8_t *)bytes)[at] ^= 1U << bit;
            read_bytes(bytes, size, &err);
            ((uint8_t *)bytes)[at] ^= 1U << bit;
        }
}

static void each_fault_is_named(void **state) {
    (void)state;
    static const struct {
        const char *after; /* the patch goes `skip` bytes past the start of this */
        size_t skip;
        const char *patch;
        size_t size;
        const char *words;
    } faults[] = {
        {"GGUF", 3, "X", 1, "not a GGUF file"},
        {"GGUF", 4, "\1", 1, "version 1"},
        {"GGUF", 4, "\0\0\0\3", 4, "big-endian"},
        {"GGUF", 12, "\1", 1, "claims 4294967298 tensors"},
        {"flag", 0, "real", 4, "names real twice"},
        {"flag", 0, "\xff", 1, "not text"},
        {"flag", 4, "\15", 1, "flag has no valid type"},
        {"tokens", 10, "\11", 1, "tokens has no valid type"},
        {"tokens", 18, "\1", 1, "tokens claims"},
        {"split.count", 15, "\3", 1, "one of the 3 parts of a split GGUF"},
        {"alignmenX", 8, "t\4\0\0\0\30", 6, "not a power of two"},
        {"other", 0, "first", 5, "names first twice"},
        {"first", 5, "\5", 1, "no valid shape"},
        {"first", 16, "\177", 1, "no valid shape"},
        {"first", 9, "\60", 1, "not whole Q4_0 blocks"},
        {"first", 25, "\4", 1, "has type 4"},
        {"other", 21, "\100", 1, "overlaps"},
    };
    oq_error err;
    char sound[FILE_BYTES], bytes[FILE_BYTES];
    size_t size = write_sample(sound);
    for (size_t i = 0; i < OQ_COUNT(faults); i++) {
        char *at = memmem(memcpy(bytes, sound, size), size, faults[i].after, strlen(faults[i].after));
        require(at);
        memcpy(at + faults[i].skip, faults[i].patch, faults[i].size);
        assert_refused(read_bytes(bytes, size, &err), faults[i].words);
    }
}

static void what_gguf_cannot_hold_is_refused(void **state) {
    (void)state;
    static const char *const cases[][3] = {
        {"{\"k\": -1}", "F32", "value of k"},           {"{\"k\": [2147483648]}", "F32", "value of k"},
        {"{\"k\": 1e39}", "F32", "value of k"},         {"{\"k\": [\"a\", 1]}", "F32", "value of k"},
        {"{\"k\": null}", "F32", "value of k"},         {"{\"general.alignment\": 64}", "F32", "always 32"},
        {"{}", "Q4_K", "Q4_K of shape [8, 32], which"}, {"{}", "U8", "is U8"}};
    for (size_t i = 0; i < OQ_COUNT(cases); i++) {
        oq_error err;
        oq_tensor_writer writer = {0};
        uint64_t size;
        json_t *metadata = json_loads(cases[i][0], 0, NULL);
        oq_writer_declare(&writer, "t", "", cases[i][1], OQ_MATRIX(8, 32));
        assert_refused(oq_writer_lay_out_gguf(&writer, metadata, &size, &err), cases[i][2]);
        oq_writer_free(&writer);
        json_decref(metadata);
    }
}

static void a_config_beside_it_hides_a_gguf(void **state) {
    (void)state;
    oq_path file;
    require(!oq_find_gguf(".", &file) && !oq_find_gguf("model.gguf", &file));
    scratch_write_text("model.gguf", "");
    require(oq_find_gguf(".", &file) && strcmp(file.text, "./model.gguf") == 0);
    scratch_write_text("config.json", "{}");
    require(!oq_find_gguf(".", &file));
    require(oq_find_gguf("model.gguf", &file) && strcmp(file.text, "model.gguf") == 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(what_is_written_reads_back),
        scratch_test(every_truncation_is_refused_and_no_damage_reaches_outside),
        scratch_test(each_fault_is_named),
        scratch_test(what_gguf_cannot_hold_is_refused),
        scratch_test(a_config_beside_it_hides_a_gguf),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
