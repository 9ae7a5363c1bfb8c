/* Finds padding among token ids. It is so easy to predict that it would flatter every score, and teach nothing. */
#ifndef OQ_CORPUS_PADDING_H
#define OQ_CORPUS_PADDING_H

#include "lib/tokenizer/tokenizer.h"

typedef struct {
    const char *name; /* of the file */
    const int32_t *ids;
    size_t count;
    size_t window_length;          /* of a .npy file */
    const oq_tokenizer *tokenizer; /* or else what made the ids from text */
} oq_token_file;

/* Refuses a file that has padding. */
oq_status oq_refuse_padding(oq_token_file file, oq_tokenizer_source model, oq_error *err);

#endif
