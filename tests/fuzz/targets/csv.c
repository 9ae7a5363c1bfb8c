/* Parts: a table, and perhaps a --text-field. A first line with a tab makes it a .tsv. */
#include "tests/fuzz/fuzz.h"

FUZZ_TARGET(csv) {
    const char *end = memchr(input.data, '\n', input.size);
    bool tabs = end && memchr(input.data, '\t', (size_t)(end - input.data));
    return fuzz_read_records(tabs ? "a.tsv" : "a.csv", input, err);
}
