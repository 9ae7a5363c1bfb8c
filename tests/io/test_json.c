#include "lib/io/json.h"
#include "lib/io/unicode.h"
#include "tests/support/scratch.h"

static json_t *parse(const char *text) {
    oq_error err;
    json_t *value;
    assert_ok(oq_json_parse(text, strlen(text), "text", &value, &err));
    return value;
}

static void assert_reads_as(const char *text, const char *strict) {
    json_t *value = parse(text), *expected = json_loads(strict, JSON_DECODE_ANY, NULL);
    if (!json_equal(value, expected))
        stop_test("%s was not read as %s", text, strict);
    json_decref(value);
    json_decref(expected);
}

static void reads_what_python_writes(void **state) {
    (void)state;
    assert_reads_as("[NaN, Infinity, -Infinity]", "[null, 1e308, -1e308]");
    assert_reads_as("[1000000000000000019884624838656, -99999999999999999999, 7]", "[1e30, -1e20, 7]");
    assert_reads_as("[\"\\ud800x\", \"\\udc00\", \"\\ud83d\\ude00\"]",
                    "[\"\\ufffdx\", \"\\ufffd\", \"\\ud83d\\ude00\"]");
    assert_reads_as("[NaN, \"NaN \\\" Infinity\", \"\\\\ud800\"]", "[null, \"NaN \\\" Infinity\", \"\\\\ud800\"]");
    assert_reads_as("\xef\xbb\xbf{\"a\": 1}", "{\"a\": 1}");
}

static void bad_json_is_refused_with_its_name_and_line(void **state) {
    (void)state;
    oq_error err;
    json_t *value;
    const char *const texts[] = {"", "{\"a\": \"open", "\"\\", "\"\\ud8", "{} {}"};
    for (size_t i = 0; i < OQ_COUNT(texts); i++)
        assert_refused(oq_json_parse(texts[i], strlen(texts[i]), "a.json", &value, &err), "a.json is not valid JSON");
    assert_refused(oq_json_parse("{}\0{}", 5, "a.json", &value, &err), "not valid JSON");
    scratch_write_text("comma.json", "{\n\"a\": 1,\n}");
    assert_refused(oq_json_read("comma.json", &value, &err), "line 3");
    scratch_write_text("list.json", "[]");
    assert_refused(oq_json_read("list.json", &value, &err), "list.json must hold a JSON object");
    assert_null(value);
}

static void a_vocabulary_may_have_nul_in_its_keys(void **state) {
    (void)state;
    oq_error err;
    json_t *object;
    scratch_write_text("v.json",
                       "{\"a\\u0000\\u0000\" \n: \"\\u0000\\u0001\", \"\\u00010\": NaN, \"\\\\u0000\\\"\": 2}");
    assert_refused(oq_json_read("v.json", &object, &err), "NUL");
    assert_ok(oq_json_read_escaping_keys("v.json", &object, &err));
    static const struct {
        const char *bytes;
        size_t size;
    } keys[] = {{"a\0\0", 3}, {"\0010", 2}, {"\\u0000\"", 7}};
    assert_int_equal(json_object_size(object), OQ_COUNT(keys));
    void *at = json_object_iter(object);
    assert_int_equal(json_string_length(json_object_iter_value(at)), 2);
    for (size_t i = 0; i < OQ_COUNT(keys); i++, at = json_object_iter_next(object, at)) {
        char bytes[16];
        assert_int_equal(oq_json_unescape_key(json_object_iter_key(at), bytes), keys[i].size);
        assert_memory_equal(bytes, keys[i].bytes, keys[i].size);
    }
    json_decref(object);
    scratch_write_text("v.json", "{\"\\u0000\": 1,\n\"\\u0000\\");
    assert_refused(oq_json_read_escaping_keys("v.json", &object, &err), "line 2");
}

static void reals_are_written_short_and_exact(void **state) {
    (void)state;
    oq_error err;
    json_t *value =
        parse("{\"eps\": 1e-05, \"sum\": 0.30000000000000004, \"theta\": 10000.0, \"s\": \"0.10000000000000001\"}");
    char *text = oq_json_format(value);
    assert_string_equal(text, "{\n  \"eps\": 1e-5,\n  \"sum\": 0.30000000000000004,\n  \"theta\": 10000.0,\n"
                              "  \"s\": \"0.10000000000000001\"\n}\n");
    json_t *read_back;
    assert_ok(oq_json_write("a.json", value, &err));
    assert_ok(oq_json_read("a.json", &read_back, &err));
    assert_true(json_equal(value, read_back));
    json_decref(read_back);
    json_decref(value);
    free(text);
}

static void any_bytes_can_become_a_string(void **state) {
    (void)state;
    json_t *value = oq_json_text("\xc3\xa9\xff/\xe2\x82");
    assert_string_equal(json_string_value(value), "\xc3\xa9\xef\xbf\xbd/\xef\xbf\xbd\xef\xbf\xbd");
    json_decref(value);
}

static void assert_decodes_to(const char *data, size_t size, const char *expected) {
    oq_error err;
    char *text;
    size_t length;
    assert_ok(oq_decode_text(data, size, "text", &text, &length, &err));
    assert_string_equal(text, expected);
    assert_int_equal(length, strlen(expected));
    free(text);
}

static void text_is_decoded_by_its_mark(void **state) {
    (void)state;
    const char *expected = "A\xe2\x82\xac\xf0\x9f\x98\x80";
    assert_decodes_to("\xff\xfe\x41\x00\xac\x20\x3d\xd8\x00\xde", 10, expected);
    assert_decodes_to("\xfe\xff\x00\x41\x20\xac\xd8\x3d\xde\x00", 10, expected);
    assert_decodes_to("\xef\xbb\xbfxy", 5, "xy");
    assert_decodes_to(NULL, 0, "");
}

static void invalid_text_is_refused_with_its_offset(void **state) {
    (void)state;
    oq_error err;
    char *text;
    size_t length;
    assert_refused(oq_decode_text("\xef\xbb\xbfx\xc0\x80", 6, "t", &text, &length, &err), "UTF-8 at byte 4");
    assert_refused(oq_decode_text("\xff\xfe\x41\x00\x3d\xd8", 6, "t", &text, &length, &err), "UTF-16 at byte 4");
    assert_refused(oq_decode_text("\xff\xfe\x41", 3, "t", &text, &length, &err), "UTF-16 at byte 2");
    assert_int_equal(oq_valid_utf8_prefix("x\xed\xa0\x80", 4), 1);
    assert_int_equal(oq_valid_utf8_prefix("x\xe2\x82\xac", 3), 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reads_what_python_writes),
        scratch_test(bad_json_is_refused_with_its_name_and_line),
        scratch_test(reals_are_written_short_and_exact),
        cmocka_unit_test(any_bytes_can_become_a_string),
        scratch_test(a_vocabulary_may_have_nul_in_its_keys),
        cmocka_unit_test(text_is_decoded_by_its_mark),
        cmocka_unit_test(invalid_text_is_refused_with_its_offset),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
