/* The set of a directory's tensors. */
#include "lib/io/tensor_set.h"
#include "tests/support/scratch.h"

static void open_two_tensors(oq_tensor_set *set) {
    static const char header[] = "{\"a\":{\"dtype\":\"U8\",\"shape\":[4],\"data_offsets\":[0,4]},"
                                 "\"b\":{\"dtype\":\"U8\",\"shape\":[1],\"data_offsets\":[4,5]}}";
    char file[256] = {sizeof header - 1};
    const char *end = stpcpy(stpcpy(file + 8, header), "01234");
    scratch_write("model.safetensors", file, (size_t)(end - file));
    oq_error err;
    assert_ok(oq_tensor_set_open_directory(set, ".", &err));
}

static void views_under_new_names_replace_the_contents(void **state) {
    (void)state;
    oq_error err;
    oq_tensor_set set = {0};
    open_two_tensors(&set);
    char name[] = "z";
    oq_tensor views[] = {set.tensors[0], set.tensors[0], set.tensors[1]};
    views[0].name = name;
    views[1].name = "half";
    views[1].data += 2;
    views[1].bytes = views[1].shape.sizes[0] = 2;
    assert_ok(oq_tensor_set_replace(&set, views, OQ_COUNT(views), &err));
    name[0] = '?';
    assert_ok(oq_tensor_set_replace(&set, set.tensors, set.count, &err));
    require(set.count == 3 && !oq_tensor_set_find(&set, "a"));
    require(oq_tensor_set_find(&set, "b") == &set.tensors[0] && oq_tensor_set_find(&set, "z") == &set.tensors[2]);
    assert_memory_equal(set.tensors[1].data, "23", 2);
    oq_tensor_set_free(&set);
}

static void a_duplicate_name_is_refused_and_changes_nothing(void **state) {
    (void)state;
    oq_error err;
    oq_tensor_set set = {0};
    open_two_tensors(&set);
    oq_tensor views[] = {set.tensors[0], set.tensors[1], set.tensors[0]};
    assert_int_equal(oq_tensor_set_replace(&set, views, OQ_COUNT(views), &err), OQ_ERR_INPUT);
    require(strstr(err.message, "two tensors stand for a"));
    require(set.count == 2 && oq_tensor_set_find(&set, "b"));
    oq_tensor_set_free(&set);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(views_under_new_names_replace_the_contents),
        scratch_test(a_duplicate_name_is_refused_and_changes_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
