/* Token ids in a .npy file. */
#include "lib/corpus/npy.h"

#include "tests/fuzz/fuzz.h"

FUZZ_TARGET(npy) {
    enum { VOCABULARY = 1000 };
    oq_buffer ids = {0};
    size_t length;
    oq_status status = oq_npy_read_windows(input, "a.npy", VOCABULARY, &ids, &length, err);
    size_t count = ids.size / sizeof(int32_t);
    fuzz_require(status != OQ_OK || (count && length && count % length == 0));
    for (size_t i = 0; i < count; i++)
        fuzz_require(((const uint32_t *)ids.data)[i] < VOCABULARY);
    oq_buffer_free(&ids);
    return status;
}
