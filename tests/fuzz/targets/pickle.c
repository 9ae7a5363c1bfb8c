/* A state_dict's pickle, put into a sound file of each form so that it may change its length. */
#include "tests/fuzz/fuzz.h"
#include "tests/io/torch_samples.h"

FUZZ_TARGET(pickle) {
    sample pickle = {.size = input.size};
    if (input.size > sizeof pickle.data / 2)
        return OQ_FAIL(err, OQ_ERR_INPUT, "the pickle leaves no room for the rest of a sample");
    memcpy(pickle.data, input.data, input.size);
    sample file = sample_file((sample_form)(input.size % FORMS), pickle);
    return fuzz_open_weights("pytorch_model.bin", (oq_span){(const char *)file.data, file.size}, err);
}
