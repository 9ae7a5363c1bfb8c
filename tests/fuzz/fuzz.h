/* What a fuzz target is, and what targets share. One program holds them all: libfuzzer.c runs the one that is asked
 * for, and replay.c runs each over its files in inputs/. */
#ifndef OQ_TESTS_FUZZ_H
#define OQ_TESTS_FUZZ_H

#include <stdint.h>

#include "lib/io/shard.h"
#include "lib/io/span.h"

typedef struct fuzz_target {
    const char *name;
    oq_status (*parse)(oq_span input, oq_error *err);
    const struct fuzz_target *next;
} fuzz_target;

extern const fuzz_target *fuzz_targets;

/* Heads a function of `input` and `err` that gives the parser's status. It starts in an empty working directory. */
#define FUZZ_TARGET(name)                                                                                              \
    static oq_status fuzz_##name(oq_span input, oq_error *err);                                                        \
    __attribute__((constructor)) static void enlist_##name(void) {                                                     \
        static fuzz_target target = {#name, fuzz_##name, NULL};                                                        \
        target.next = fuzz_targets;                                                                                    \
        fuzz_targets = &target;                                                                                        \
    }                                                                                                                  \
    static oq_status fuzz_##name(oq_span input, oq_error *err)

/* Aborts, which both programs report along with the input. */
#define fuzz_require(condition) ((condition) ? (void)0 : fuzz_fail(__FILE__, __LINE__, #condition))
_Noreturn void fuzz_fail(const char *file, int line, const char *what);

/* Aborts unless the input is accepted, or refused with a message that blames the input and not the machine. */
oq_status fuzz_run(const fuzz_target *target, oq_span input, oq_error *err);

/* An input that stands for several files has this between them. */
#define FUZZ_DIVIDER "\n--8<--\n"

/* Takes the next part off `input`. Past the last one, parts are empty. */
oq_span fuzz_next_part(oq_span *input);

/* Writes a file for this input alone. Empty contents make no file. `name` must outlive the run. */
void fuzz_write(const char *name, oq_span contents);

/* Checks that each tensor's size fits its shape, and that it lies in its file. */
void fuzz_check_shard(const oq_shard *shard);

/* Writes `contents` to the file `name`, and opens and checks the working directory's weights. */
oq_status fuzz_open_weights(const char *name, oq_span contents, oq_error *err);

/* Opens the tokenizer in the working directory, encodes `text`, and describes the tokenizer for GGUF. */
oq_status fuzz_use_tokenizer(oq_span text, oq_error *err);

/* Reads a source of text named `name`. `field` may be NULL. */
oq_status fuzz_read_document(const char *name, oq_span bytes, const char *field, oq_error *err);

/* The same, for an input whose second part, if it has one, is the --text-field. */
oq_status fuzz_read_records(const char *name, oq_span input, oq_error *err);

#endif
