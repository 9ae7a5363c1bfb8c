/* A whole file, or two parts: the header, which then gets its true length, and the data. */
#include "lib/io/buffer.h"
#include "tests/fuzz/fuzz.h"

FUZZ_TARGET(safetensors) {
    oq_span data = input, header = fuzz_next_part(&data);
    if (header.size == input.size)
        return fuzz_open_weights("model.safetensors", input, err);
    oq_buffer file = {0};
    fuzz_require(oq_buffer_append(&file, &(uint64_t){header.size}, sizeof(uint64_t), err) == OQ_OK &&
                 oq_buffer_append(&file, header.data, header.size, err) == OQ_OK &&
                 oq_buffer_append(&file, data.data, data.size, err) == OQ_OK);
    oq_status status = fuzz_open_weights("model.safetensors", (oq_span){file.data, file.size}, err);
    oq_buffer_free(&file);
    return status;
}
