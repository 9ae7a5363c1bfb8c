/* Text whose name says nothing, so that gzip, the encoding and the format are all told from its bytes. */
#include "tests/fuzz/fuzz.h"

FUZZ_TARGET(text) {
    return fuzz_read_document("pipe", input, NULL, err);
}
