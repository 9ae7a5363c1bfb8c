/* An index, beside the shards "1" and "2", which hold the tensors "a" and "b". */
#include "tests/fuzz/fuzz.h"

#define SHARD(tensor) "\x35\0\0\0\0\0\0\0{\"" tensor "\":{\"dtype\":\"U8\",\"shape\":[1],\"data_offsets\":[0,1]}}x"

FUZZ_TARGET(shard_index) {
    fuzz_write("1", OQ_SPAN(SHARD("a")));
    fuzz_write("2", OQ_SPAN(SHARD("b")));
    return fuzz_open_weights("model.safetensors.index.json", input, err);
}
