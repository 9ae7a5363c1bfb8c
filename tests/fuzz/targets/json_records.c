/* Parts: records in JSON, and perhaps a --text-field. */
#include "tests/fuzz/fuzz.h"

FUZZ_TARGET(json_records) {
    return fuzz_read_records("a.json", input, err);
}
