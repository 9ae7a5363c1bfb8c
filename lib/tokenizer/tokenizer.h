/* A model's own tokenizer: text in, the ids that the `tokenizers` library gives out, and back. */
#ifndef OQ_TOKENIZER_TOKENIZER_H
#define OQ_TOKENIZER_TOKENIZER_H

#include <stdbool.h>
#include <stdint.h>

#include "lib/status.h"
#include "lib/tokenizer/source.h"

/* One thread at a time may use it. */
typedef struct oq_tokenizer oq_tokenizer;

/* True for any file of a tokenizer's vocabulary, even one that cannot be read. */
bool oq_has_tokenizer_files(const char *directory);

/* Reads the first that the directory has of tokenizer.json, vocab.json with merges.txt, and tokenizer.model, or else
 * the GGUF file that oq_find_gguf finds. It must describe BPE. A part that is not supported is refused by name. */
oq_status oq_tokenizer_open(oq_tokenizer_source source, oq_tokenizer **tokenizer, oq_error *err);

/* Accepts NULL. */
void oq_tokenizer_close(oq_tokenizer *tokenizer);

/* The token that the tokenizer puts before a text, or else the one that the family needs there, or -1. */
int32_t oq_tokenizer_bos(const oq_tokenizer *tokenizer);

/* Encodes UTF-8 text, adding no BOS or EOS. Special tokens spelled out in the text get their ids. Free `ids`. */
oq_status oq_tokenizer_encode(oq_tokenizer *tokenizer, const char *text, size_t length, int32_t **ids, size_t *count,
                              oq_error *err);

/* Decodes ids that go on from other text, so a leading space stays. Special tokens are spelled out, an id without a
 * token gives nothing, and bytes that are not UTF-8 become U+FFFD. The text may hold NULs, and ends in one that
 * `length` does not count; free it. */
oq_status oq_tokenizer_decode(const oq_tokenizer *tokenizer, const int32_t *ids, size_t count, char **text,
                              size_t *length, oq_error *err);

#endif
