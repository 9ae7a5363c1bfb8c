/* libFuzzer's entry points. OMNIQ_FUZZ_TARGET names the target. Paths among the arguments must be absolute. */
#include <sanitizer/asan_interface.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/fuzz/fuzz.h"

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static const fuzz_target *target;

int LLVMFuzzerInitialize(int *argc, char ***argv) {
    (void)argc, (void)argv;
    const char *name = getenv("OMNIQ_FUZZ_TARGET");
    for (target = fuzz_targets; name && target; target = target->next)
        if (strcmp(name, target->name) == 0)
            return 0;
    fuzz_fail(__FILE__, __LINE__, "OMNIQ_FUZZ_TARGET must name a target");
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    oq_error err;
    fuzz_run(target, (oq_span){(const char *)data, size}, &err);
    return 0;
}

/* ASan does not watch mapped files, so a read past the end of one would pass unseen up to the end of its page. The
 * linker's --wrap sends the library's calls through here. */
oq_status real_map(const char *path, oq_mapped_file *file, oq_error *err) __asm__("__real_oq_map_file");
oq_status guarded_map(const char *path, oq_mapped_file *file, oq_error *err) __asm__("__wrap_oq_map_file");
void real_unmap(oq_mapped_file *file) __asm__("__real_oq_unmap_file");
void guarded_unmap(oq_mapped_file *file) __asm__("__wrap_oq_unmap_file");

static size_t rest_of_page(const oq_mapped_file *file) {
    return oq_align_offset(file->size, (size_t)sysconf(_SC_PAGESIZE)) - file->size;
}

oq_status guarded_map(const char *path, oq_mapped_file *file, oq_error *err) {
    OQ_TRY(real_map(path, file, err));
    if (file->data)
        ASAN_POISON_MEMORY_REGION(file->data + file->size, rest_of_page(file));
    return OQ_OK;
}

void guarded_unmap(oq_mapped_file *file) {
    if (file->data)
        ASAN_UNPOISON_MEMORY_REGION(file->data + file->size, rest_of_page(file));
    real_unmap(file);
}
