/* Parts: tokenizer.json, a text, and tokenizer_config.json. */
#include "tests/fuzz/fuzz.h"

FUZZ_TARGET(tokenizer_json) {
    fuzz_write("tokenizer.json", fuzz_next_part(&input));
    oq_span text = fuzz_next_part(&input);
    fuzz_write("tokenizer_config.json", input);
    return fuzz_use_tokenizer(text, err);
}
