/* Runs each fuzz target over its files in DIRECTORY/TARGET. Those named good-* must be accepted, and the rest refused.
 * Usage: replay DIRECTORY */
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>

#include "tests/fuzz/fuzz.h"

/* From the heap, where a sanitizer sees any step past the end. */
static bool is_accepted(const fuzz_target *target, const char *path) {
    oq_error err;
    oq_mapped_file file;
    fuzz_require(oq_map_file(path, &file, &err) == OQ_OK && file.size);
    char *copy = malloc(file.size);
    fuzz_require(copy);
    fprintf(stderr, "%s: ", path);
    bool accepted = fuzz_run(target, (oq_span){memcpy(copy, file.data, file.size), file.size}, &err) == OQ_OK;
    fprintf(stderr, "%s\n", accepted ? "accepted" : err.message);
    free(copy);
    oq_unmap_file(&file);
    return accepted;
}

static void replay(const fuzz_target *target, const char *directory) {
    oq_error err;
    oq_path pattern;
    glob_t files;
    fuzz_require(oq_path_format(&pattern, &err, "%s/%s/*", directory, target->name) == OQ_OK);
    fuzz_require(glob(pattern.text, 0, NULL, &files) == 0);
    size_t n_good = 0;
    for (size_t i = 0; i < files.gl_pathc; i++) {
        bool good = oq_span_starts_with(oq_span_of(strrchr(files.gl_pathv[i], '/')), OQ_SPAN("/good-"));
        fuzz_require(is_accepted(target, files.gl_pathv[i]) == good);
        n_good += good;
    }
    fuzz_require(n_good > 0);
    globfree(&files);
}

int main(int argc, char **argv) {
    char *directory = argc == 2 ? realpath(argv[1], NULL) : NULL;
    fuzz_require(directory && fuzz_targets);
    for (const fuzz_target *target = fuzz_targets; target; target = target->next)
        replay(target, directory);
    free(directory);
    return 0;
}
