/* Parts: a text, and then the files in the order below. */
#include "tests/fuzz/fuzz.h"

FUZZ_TARGET(vocab_and_merges) {
    static const char *const files[] = {"vocab.json", "merges.txt", "tokenizer_config.json", "special_tokens_map.json",
                                        "added_tokens.json"};
    oq_span text = fuzz_next_part(&input);
    for (size_t i = 0; i < OQ_COUNT(files); i++)
        fuzz_write(files[i], fuzz_next_part(&input));
    return fuzz_use_tokenizer(text, err);
}
