/* A whole pytorch_model.bin: a zip, or the older row of pickles. */
#include "tests/fuzz/fuzz.h"

FUZZ_TARGET(torch_file) {
    return fuzz_open_weights("pytorch_model.bin", input, err);
}
