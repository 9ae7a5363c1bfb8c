/* Where a model's tokenizer is, and what the model's family says about reading it. */
#ifndef OQ_TOKENIZER_SOURCE_H
#define OQ_TOKENIZER_SOURCE_H

#include <stdbool.h>

/* What engines assume where the tokenizer's own files do not decide. Zero suits most families. */
typedef struct {
    const char *class; /* transformers' for files that name none; NULL for the one that loads tokenizer.json as it is */
    bool overrules;    /* it takes that class whatever the files name */
    bool splits_lines; /* llama.cpp has rules for it that split at newlines alone, and merge by rank */
    const char *needed_bos; /* without it in front, the model predicts badly, and some of its tokenizers add none */
} oq_tokenizer_traits;

typedef struct {
    const char *path; /* a directory, or a GGUF file */
    oq_tokenizer_traits traits;
} oq_tokenizer_source;

#endif
