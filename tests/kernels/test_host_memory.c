#include "kernels/cpu/host_memory.h"
#include "lib/io/files.h"
#include "tests/support/scratch.h"

static void write_group(const char *directory, const char *limit_name, const char *limit, const char *statistics) {
    oq_error err;
    oq_path path;
    assert_ok(oq_make_directories(directory, &err));
    assert_ok(oq_path_join(&path, directory, limit_name, &err));
    scratch_write_text(path.text, limit);
    assert_ok(oq_path_join(&path, directory, "memory.stat", &err));
    scratch_write_text(path.text, statistics);
}

static void the_tightest_ancestor_counts(void **state) {
    (void)state;
    scratch_write_text("memberships", "0::/job/step/task\n");
    assert_true(oq_cgroup_room("memberships", "root") == SIZE_MAX);
    write_group("root/job/step/task", "memory.max", "max\n", "anon 5\n");
    write_group("root/job/step", "memory.max", "900\n", "anon 10\n");
    write_group("root/job", "memory.max", "1000\n", "anon 300\nfile 600\n");
    assert_int_equal(oq_cgroup_room("memberships", "root"), 700);
    write_group("root", "memory.max", "100\n", "anon 400\n");
    assert_int_equal(oq_cgroup_room("memberships", "root"), 0);
}

static void the_first_version_is_read_too(void **state) {
    (void)state;
    scratch_write_text("memberships", "12:cpu,cpuacct:/other\n4:memory:/job\n0::/\n");
    write_group("root/memory/other", "memory.limit_in_bytes", "50\n", "total_rss 0\n");
    write_group("root/memory/job", "memory.limit_in_bytes", "1000\n", "rss 1\ntotal_rss 200\n");
    assert_int_equal(oq_cgroup_room("memberships", "root"), 800);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(the_tightest_ancestor_counts),
        scratch_test(the_first_version_is_read_too),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
