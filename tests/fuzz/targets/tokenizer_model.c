/* Parts: tokenizer.model, a text, and tokenizer_config.json. */
#include "tests/fuzz/fuzz.h"

FUZZ_TARGET(tokenizer_model) {
    fuzz_write("tokenizer.model", fuzz_next_part(&input));
    oq_span text = fuzz_next_part(&input);
    fuzz_write("tokenizer_config.json", input);
    return fuzz_use_tokenizer(text, err);
}
