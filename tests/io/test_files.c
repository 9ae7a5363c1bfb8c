#include <signal.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lib/io/files.h"
#include "tests/support/scratch.h"

static void paths_are_joined_and_never_cut_short(void **state) {
    (void)state;
    oq_error err;
    oq_path path;
    assert_ok(oq_path_join(&path, "a/", "b", &err));
    assert_ok(oq_path_join(&path, path.text, "c", &err));
    assert_string_equal(path.text, "a/b/c");
    assert_refused(oq_path_format(&path, &err, "%*s", (int)sizeof path.text, ""), "too long");
}

static void names_cannot_leave_their_directory(void **state) {
    (void)state;
    assert_true(oq_path_stays_inside("a/..b/c.."));
    const char *const outside[] = {"", "/a", "..", "../a", "a//../../b", "a/.."};
    for (size_t i = 0; i < OQ_COUNT(outside); i++)
        assert_false(oq_path_stays_inside(outside[i]));
}

static void only_real_files_are_mapped(void **state) {
    (void)state;
    oq_error err;
    oq_mapped_file file;
    scratch_write_text("empty", "");
    assert_ok(oq_map_file("empty", &file, &err));
    assert_int_equal(file.size, 0);
    scratch_write_text("pointer", "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n");
    require(mkfifo("pipe", 0666) == 0);
    assert_refused(oq_map_file("pointer", &file, &err), "git lfs pull");
    assert_refused(oq_map_file("pipe", &file, &err), "pipe is a pipe");
    assert_refused(oq_map_file(".", &file, &err), "a directory");
    assert_refused(oq_map_file("missing", &file, &err), "cannot open missing");
}

static void a_copy_of_a_link_is_a_file(void **state) {
    (void)state;
    oq_error err;
    scratch_write_text("original", "contents");
    scratch_write_text("copy", "something longer");
    require(symlink("original", "link") == 0);
    assert_ok(oq_copy_file("link", "copy", &err));
    require(unlink("original") == 0);
    oq_mapped_file file;
    assert_ok(oq_map_file("copy", &file, &err));
    oq_release_pages(file.data + 1, file.size - 1);
    assert_int_equal(file.size, 8);
    assert_memory_equal(file.data, "contents", 8);
    oq_unmap_file(&file);
}

static void a_write_that_stops_short_is_an_error(void **state) {
    (void)state;
    oq_error err;
    struct rlimit usual;
    require(getrlimit(RLIMIT_FSIZE, &usual) == 0 && signal(SIGXFSZ, SIG_IGN) != SIG_ERR);
    require(setrlimit(RLIMIT_FSIZE, &(struct rlimit){4, usual.rlim_max}) == 0);
    oq_status status = oq_write_file("big", "12345678", 8, &err);
    require(setrlimit(RLIMIT_FSIZE, &usual) == 0);
    assert_refused(status, "cannot write big");
}

static void directories_are_made_like_mkdir_p(void **state) {
    (void)state;
    oq_error err;
    assert_ok(oq_make_directories("a//b/c/", &err));
    assert_ok(oq_make_directories("a/b", &err));
    scratch_write_text("a/b/c/file", "");
    assert_true(oq_directory_has("a/b/c", "file"));
    assert_false(oq_directory_has("a/b", "c"));
    assert_refused(oq_make_directories("a/b/c/file/d", &err), "a/b/c/file");
}

static void scratch_memory_outlasts_the_release_of_its_pages(void **state) {
    (void)state;
    oq_error err;
    oq_mapped_file file;
    assert_ok(oq_map_scratch(NULL, 10000, &file, &err));
    require(file.size == 10000 && file.data[0] == 0);
    ((uint8_t *)file.data)[9999] = 7;
    oq_release_pages(file.data, file.size);
    assert_int_equal(file.data[9999], 7);
    oq_unmap_file(&file);
    assert_refused(oq_map_scratch(NULL, SIZE_MAX, &file, &err), "TMPDIR");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(scratch_memory_outlasts_the_release_of_its_pages),
        cmocka_unit_test(paths_are_joined_and_never_cut_short),
        cmocka_unit_test(names_cannot_leave_their_directory),
        scratch_test(only_real_files_are_mapped),
        scratch_test(a_copy_of_a_link_is_a_file),
        scratch_test(a_write_that_stops_short_is_an_error),
        scratch_test(directories_are_made_like_mkdir_p),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
