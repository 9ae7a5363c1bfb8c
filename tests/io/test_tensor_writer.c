/* Writing tensors to safetensors files. */
#include <stdio.h>
#include <sys/resource.h>

#include "lib/io/tensor_set.h"
#include "lib/io/tensor_writer.h"
#include "tests/support/scratch.h"

static const char letters[] = "abcdefghijklmnopqrstuvwxyz";

static void shards_keep_stems_together_and_read_back(void **state) {
    (void)state;
    static const struct {
        const char *stem, *ending;
        size_t bytes;
        int shard;
    } tensors[] = {{"a", ".w", 4, 1}, {"b", ".w", 4, 1}, {"c", ".w", 1, 2}, {"large", "", 20, 3},
                   {"a", ".s", 2, 1}, {"d", ".w", 5, 4}, {"e", ".w", 3, 5}, {"e", ".s", 3, 5}};
    oq_error err;
    oq_tensor_writer writer = {.framework = "mlx"};
    uint64_t bytes;
    json_t *files = json_array();
    for (size_t i = 0; i < OQ_COUNT(tensors); i++)
        oq_writer_declare(&writer, tensors[i].stem, tensors[i].ending, "U8", OQ_VECTOR(tensors[i].bytes));
    assert_ok(oq_writer_lay_out(&writer, 10, &bytes, &err));
    assert_ok(oq_writer_create(&writer, ".", files, &err));
    for (size_t i = OQ_COUNT(tensors); i-- > 0;)
        assert_ok(oq_writer_put(&writer, tensors[i].stem, tensors[i].ending, letters + i % 4, &err));
    assert_ok(oq_writer_finish(&writer, &err));
    oq_writer_free(&writer);
    assert_int_equal(json_array_size(files), 6);
    assert_string_equal(json_string_value(json_array_get(files, 5)), "model.safetensors.index.json");
    json_decref(files);

    oq_tensor_set set = {0};
    assert_ok(oq_tensor_set_open_directory(&set, ".", &err));
    for (size_t i = 0; i < OQ_COUNT(tensors); i++) {
        char name[64];
        snprintf(name, sizeof name, "%s%s", tensors[i].stem, tensors[i].ending);
        const oq_tensor *found = oq_tensor_set_find(&set, name);
        require(found && found->bytes == tensors[i].bytes);
        assert_memory_equal(found->data, letters + i % 4, found->bytes);
        snprintf(name, sizeof name, "./model-%05d-of-00005.safetensors", tensors[i].shard);
        assert_string_equal(found->file, name);
    }
    for (size_t i = 0; i < set.n_shards; i++) {
        const json_t *metadata = json_object_get(set.shards[i].header, "__metadata__");
        assert_string_equal(json_string_value(json_object_get(metadata, "format")), "mlx");
        bytes -= set.shards[i].mapping.size;
    }
    assert_int_equal(bytes, 0);
    oq_tensor_set_free(&set);
}

static oq_status write_a_shard_for_each_letter(oq_tensor_writer *writer, oq_error *err) {
    uint64_t bytes;
    for (size_t i = 0; letters[i]; i++)
        oq_writer_declare(writer, letters + i, "", "U8", OQ_VECTOR(1));
    OQ_TRY(oq_writer_lay_out(writer, 1, &bytes, err));
    OQ_TRY(oq_writer_create(writer, ".", NULL, err));
    for (size_t i = 0; letters[i]; i++)
        OQ_TRY(oq_writer_put(writer, letters + i, "", letters + i, err));
    return oq_writer_finish(writer, err);
}

static void shards_may_outnumber_descriptors(void **state) {
    (void)state;
    oq_error err;
    oq_tensor_writer writer = {0};
    struct rlimit before;
    require(getrlimit(RLIMIT_NOFILE, &before) == 0);
    require(setrlimit(RLIMIT_NOFILE, &(struct rlimit){20, before.rlim_max}) == 0);
    oq_status status = write_a_shard_for_each_letter(&writer, &err);
    require(setrlimit(RLIMIT_NOFILE, &before) == 0);
    assert_ok(status);
    require(oq_is_file("model-00026-of-00026.safetensors"));
    oq_writer_free(&writer);
}

static void every_row_is_put_exactly_once(void **state) {
    (void)state;
    oq_error err;
    oq_tensor_writer writer = {0};
    uint64_t bytes;
    oq_writer_declare(&writer, "t", "", "I16", (oq_shape){3, {2, 2, 3}});
    assert_ok(oq_writer_lay_out(&writer, 0, &bytes, &err));
    assert_ok(oq_writer_create(&writer, ".", NULL, &err));
    assert_refused(oq_writer_finish(&writer, &err), "t was never written");
    assert_ok(oq_writer_put_rows(&writer, "t", "", 2, 2, letters + 12, &err));
    assert_refused(oq_writer_put_rows(&writer, "t", "", 1, 2, letters, &err), "twice");
    assert_refused(oq_writer_put(&writer, "t", "", letters, &err), "twice");
    assert_refused(oq_writer_put_rows(&writer, "t", "", 4, 1, letters, &err), "only 4 rows");
    assert_refused(oq_writer_put_floats(&writer, "t", "", letters, OQ_F16, &err), "is I16");
    assert_refused(oq_writer_put(&writer, "u", "", letters, &err), "never declared");
    assert_ok(oq_writer_put_rows(&writer, "t", "", 0, 1, letters, &err));
    assert_refused(oq_writer_finish(&writer, &err), "never written in full");
    assert_ok(oq_writer_put_rows(&writer, "t", "", 1, 1, letters + 6, &err));
    assert_refused(oq_writer_put_rows(&writer, "t", "", 1, 1, letters, &err), "twice");
    assert_ok(oq_writer_finish(&writer, &err));
    oq_writer_free(&writer);

    oq_tensor_set set = {0};
    assert_ok(oq_tensor_set_open_directory(&set, ".", &err));
    assert_string_equal(set.tensors->file, "./model.safetensors");
    assert_memory_equal(set.tensors->data, letters, 24);
    oq_tensor_set_free(&set);
}

static void bad_declarations_are_refused_by_the_layout(void **state) {
    (void)state;
    oq_error err;
    oq_tensor_writer writer = {0};
    uint64_t bytes;
    oq_writer_declare(&writer, "a.", "b", "U8", OQ_VECTOR(1));
    oq_writer_declare(&writer, "a", ".b", "U8", OQ_VECTOR(1));
    assert_refused(oq_writer_lay_out(&writer, 0, &bytes, &err), "two tensors would be written as a.b");
    oq_writer_free(&writer);
    oq_writer_declare(&writer, "a", "", "Q4_0", OQ_VECTOR(32));
    assert_refused(oq_writer_lay_out(&writer, 0, &bytes, &err), "Q4_0, which safetensors cannot hold");
    oq_writer_free(&writer);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(shards_keep_stems_together_and_read_back),
        scratch_test(shards_may_outnumber_descriptors),
        scratch_test(every_row_is_put_exactly_once),
        scratch_test(bad_declarations_are_refused_by_the_layout),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
