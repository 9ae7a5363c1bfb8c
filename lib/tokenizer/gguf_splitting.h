/* How a GGUF file says what happens to text before its merges. It holds no rules, only the name of some that are built
 * into llama.cpp. */
#ifndef OQ_TOKENIZER_GGUF_SPLITTING_H
#define OQ_TOKENIZER_GGUF_SPLITTING_H

#include "lib/tokenizer/parts.h"

typedef struct {
    bool byte_level; /* the model "gpt2", with merges; otherwise "llama", with scores */
    const char *pre;
    bool space_prefix;
} oq_gguf_splitting;

/* Refuses a tokenizer that llama.cpp has no rules for. */
oq_status oq_name_splitting(const oq_tokenizer_parts *parts, oq_gguf_splitting *splitting, oq_error *err);

/* True for the expressions that those rules use, all of which take linear time. */
bool oq_is_known_split(oq_span pattern);

/* What llama.cpp takes the name to imply as well. */
typedef struct {
    bool ignore_merges, adds_bos;
} oq_splitting_defaults;

/* The reverse: gives empty parts their normalizer and pre-tokenizer. */
oq_status oq_build_splitting(oq_gguf_splitting splitting, oq_tokenizer_parts *parts, oq_splitting_defaults *defaults,
                             oq_error *err);

#endif
