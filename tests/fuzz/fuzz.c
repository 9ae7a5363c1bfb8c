#include "tests/fuzz/fuzz.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

const fuzz_target *fuzz_targets;

static oq_path directory;
static const char *written[8];
static size_t n_written;

void fuzz_fail(const char *file, int line, const char *what) {
    fprintf(stderr, "%s:%d: failed: %s\n", file, line, what);
    abort();
}

static void remove_directory(void) {
    rmdir(directory.text);
}

static void enter_directory(void) {
    oq_error err;
    const char *parent = getenv("TMPDIR");
    fuzz_require(oq_path_join(&directory, parent ? parent : "/tmp", "omniq-fuzz-XXXXXX", &err) == OQ_OK);
    fuzz_require(mkdtemp(directory.text) && chdir(directory.text) == 0 && atexit(remove_directory) == 0);
}

oq_status fuzz_run(const fuzz_target *target, oq_span input, oq_error *err) {
    if (!*directory.text)
        enter_directory();
    err->message[0] = '\0';
    oq_status status = target->parse(input, err);
    while (n_written)
        unlink(written[--n_written]);
    if (status != OQ_OK && ((status != OQ_ERR_INPUT && status != OQ_ERR_UNSUPPORTED) || !*err->message))
        fuzz_fail(__FILE__, __LINE__, *err->message ? err->message : "a refusal has no message");
    return status;
}

oq_span fuzz_next_part(oq_span *input) {
    const char *divider = memmem(input->data, input->size, FUZZ_DIVIDER, strlen(FUZZ_DIVIDER));
    oq_span part = {input->data, divider ? (size_t)(divider - input->data) : input->size};
    *input = oq_span_slice(*input, part.size + (divider ? strlen(FUZZ_DIVIDER) : 0), input->size);
    return part;
}

/* Not through oq_write_file, which waits for the disk. */
void fuzz_write(const char *name, oq_span contents) {
    if (!contents.size)
        return;
    FILE *file = fopen(name, "wb");
    fuzz_require(file && n_written < OQ_COUNT(written));
    written[n_written++] = name;
    fuzz_require(fwrite(contents.data, 1, contents.size, file) == contents.size && fclose(file) == 0);
}
