/* How a GGUF file says what happens to text before its merges. It holds no rules, only the name of some that are built
 * into llama.cpp. */
#ifndef OQ_TOKENIZER_GGUF_SPLITTING_H
#define OQ_TOKENIZER_GGUF_SPLITTING_H

#include "lib/tokenizer/parts.h"

typedef enum {
    OQ_GGML_LLAMA,  /* marked spaces, byte fallback and scores */
    OQ_GGML_GPT2,   /* spelled bytes and merges */
    OQ_GGML_GEMMA4, /* marked spaces, byte fallback and merges */
    OQ_GGML_MODELS
} oq_ggml_model;

/* The values of tokenizer.ggml.model. */
extern const char *const oq_ggml_model_names[OQ_GGML_MODELS];

typedef struct {
    oq_ggml_model model;
    const char *pre;
    bool space_prefix;
} oq_gguf_splitting;

/* Refuses a tokenizer that llama.cpp has no rules for. It looks at the tokens whose ids are below `rows`. */
oq_status oq_name_splitting(const oq_tokenizer_parts *parts, size_t rows, bool splits_lines,
                            oq_gguf_splitting *splitting, oq_error *err);

/* True for the expressions that those rules use and that take linear time. */
bool oq_is_known_split(oq_span pattern);

/* What llama.cpp takes the name to imply as well. */
typedef struct {
    bool ignore_merges, adds_bos;
} oq_splitting_defaults;

/* The reverse: gives empty parts their normalizer and pre-tokenizer. */
oq_status oq_build_splitting(oq_gguf_splitting splitting, oq_tokenizer_parts *parts, oq_splitting_defaults *defaults,
                             oq_error *err);

#endif
