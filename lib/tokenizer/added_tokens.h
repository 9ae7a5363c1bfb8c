/* Tokens such as <|endoftext|>, which are cut out of the text before the rest is split and merged. */
#ifndef OQ_TOKENIZER_ADDED_TOKENS_H
#define OQ_TOKENIZER_ADDED_TOKENS_H

#include <stdint.h>

#include "lib/tokenizer/stages.h"

typedef struct {
    int32_t id;
    bool single_word;    /* only between word boundaries */
    bool lstrip, rstrip; /* swallows the white space on that side */
} oq_added_token;

/* Zeroed, it holds no tokens. */
typedef struct {
    oq_buffer trie;
    bool first_bytes[256];
} oq_added_tokens;

/* A token replaces an earlier one with the same text. An empty one is ignored. */
oq_status oq_added_tokens_add(oq_added_tokens *tokens, oq_span text, oq_added_token token, oq_error *err);
void oq_added_tokens_free(oq_added_tokens *tokens);

/* Finds tokens, leftmost and longest first, and appends their ids as int32_t. The text between them goes to `sink`. */
oq_status oq_added_tokens_cut(const oq_added_tokens *tokens, oq_piece piece, oq_buffer *ids, oq_piece_sink *sink,
                              void *context, oq_error *err);

#endif
