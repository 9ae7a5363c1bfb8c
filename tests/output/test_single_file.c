/* An output that ends in .gguf. */
#include <glob.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lib/io/files.h"
#include "tests/output/outputs.h"

#define REPORT "a.gguf." OQ_REPORT_NAME

static void the_name_decides(void **state) {
    (void)state;
    oq_error err;
    oq_path path;
    require(oq_output_is_file("d/a.GGuf") && !oq_output_is_file("a.gguf/") && !oq_output_is_file("gguf"));
    assert_ok(oq_output_report_path("a.gguf", &path, &err));
    assert_string_equal(path.text, REPORT);
    assert_ok(oq_output_report_path("a.gguf/", &path, &err));
    assert_string_equal(path.text, "a.gguf/" OQ_REPORT_NAME);
}

static void two_files_appear_at_commit_or_nothing_does(void **state) {
    (void)state;
    oq_error err;
    oq_output *output = stage("new/a.gguf", false, "README.md", "text"), *rival;
    assert_refused(oq_output_begin("new/a.gguf", false, &rival, &err), "another run");
    assert_refused(oq_output_commit(output, &err), "lacks model.gguf");
    oq_output_close(output);
    assert_entries(".", "");
    output = stage("new/a.gguf", false, "model.gguf README.md", "text");
    assert_entries("new", ".a.gguf.omniq-staging");
    commit_and_close(output);
    assert_entries("new", "a.gguf " REPORT);
    assert_text("new/a.gguf", "text");
}

static void overwriting_needs_the_flag_and_keeps_permissions(void **state) {
    (void)state;
    oq_error err;
    struct stat info;
    commit_and_close(stage("a.gguf", false, "model.gguf", "old"));
    require(chmod("a.gguf", 0600) == 0);
    assert_refused(oq_output_check("a.gguf", NULL, NULL, 0, false, &err), "add --overwrite");
    oq_output *output = stage("a.gguf", true, "model.gguf", "new");
    assert_text("a.gguf", "old");
    commit_and_close(output);
    assert_text("a.gguf", "new");
    require(stat("a.gguf", &info) == 0 && (info.st_mode & 0777) == 0600);
    assert_entries(".", "a.gguf " REPORT);
}

static void what_a_killed_run_or_a_deletion_leaves_needs_no_flag(void **state) {
    (void)state;
    scratch_write_text("a.gguf", "unreported");
    scratch_write_text(REPORT, "{\"format_version\": 1, \"unfinished\": true, \"files\": [\"" OQ_REPORT_NAME
                               "\", \"model.gguf\"]}");
    commit_and_close(stage("a.gguf", false, "model.gguf", "first"));
    require(unlink("a.gguf") == 0);
    commit_and_close(stage("a.gguf", false, "model.gguf", "second"));
    assert_text("a.gguf", "second");
}

static void what_omniq_did_not_write_is_refused(void **state) {
    (void)state;
    oq_error err;
    scratch_write_text("mine.gguf", "mine");
    scratch_write_text(REPORT, "{}");
    require(mkdir("folder.gguf", 0777) == 0 && symlink("mine.gguf", "link.gguf") == 0);
    char long_name[251] = {0};
    memcpy((char *)memset(long_name, 'x', 245) + 245, ".gguf", sizeof ".gguf");
    const char *const cases[][2] = {{"mine.gguf", "even --overwrite"},
                                    {"a.gguf", "in the way"},
                                    {"folder.gguf", "is a directory"},
                                    {"link.gguf", "is a link"},
                                    {"mine.gguf/a.gguf", "must be in a directory"},
                                    {long_name, "too long"}};
    for (size_t i = 0; i < OQ_COUNT(cases); i++)
        assert_refused(oq_output_check(cases[i][0], NULL, NULL, 0, true, &err), cases[i][1]);
}

static void the_model_and_the_inputs_are_safe(void **state) {
    (void)state;
    oq_error err;
    commit_and_close(stage("a.gguf", false, "model.gguf", "old"));
    put_file("model", "config.json", "{}");
    scratch_write_text("text", "text");
    assert_ok(oq_output_check("a.gguf", "model", (const char *[]){"text"}, 1, true, &err));
    assert_refused(oq_output_check("model/b.gguf", "model", NULL, 0, true, &err), "lies inside the model");
    assert_refused(oq_output_check("a.gguf", "./a.gguf", NULL, 0, true, &err), "replace the input");
    assert_refused(oq_output_check("a.gguf", NULL, (const char *[]){REPORT}, 1, true, &err), "replace the input");
    require(symlink("../a.gguf", "model/weights") == 0);
    assert_refused(oq_output_check("a.gguf", "model", NULL, 0, true, &err), "replace the input");
}

static void a_file_that_appears_meanwhile_costs_no_work(void **state) {
    (void)state;
    oq_error err;
    glob_t kept;
    oq_output *output = stage("a.gguf", true, "model.gguf", "new");
    scratch_write_text("a.gguf", "mine");
    assert_refused(oq_output_commit(output, &err), "The finished output is in");
    oq_output_close(output);
    assert_text("a.gguf", "mine");
    require(glob("a.gguf.new-*/model.gguf", 0, NULL, &kept) == 0);
    assert_text(kept.gl_pathv[0], "new");
    globfree(&kept);
}

static void a_failed_move_restores_the_old_output(void **state) {
    (void)state;
    oq_error err;
    become_ordinary_user();
    commit_and_close(stage("a.gguf", false, "model.gguf", "old"));
    oq_output *output = stage("a.gguf", true, "model.gguf", "new");
    require(chmod(oq_output_staging(output), 0500) == 0);
    assert_refused(oq_output_commit(output, &err), "cannot put the new");
    chmod(oq_output_staging(output), 0700);
    oq_output_close(output);
    assert_text("a.gguf", "old");
    assert_refused(oq_output_check("a.gguf", NULL, NULL, 0, false, &err), "add --overwrite");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(the_name_decides),
        scratch_test(two_files_appear_at_commit_or_nothing_does),
        scratch_test(overwriting_needs_the_flag_and_keeps_permissions),
        scratch_test(what_a_killed_run_or_a_deletion_leaves_needs_no_flag),
        scratch_test(what_omniq_did_not_write_is_refused),
        scratch_test(the_model_and_the_inputs_are_safe),
        scratch_test(a_file_that_appears_meanwhile_costs_no_work),
        ordinary_user_test(a_failed_move_restores_the_old_output),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
