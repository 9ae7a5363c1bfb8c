/* The contents of a SentencePiece model file, as far as they bear on ids. */
#ifndef OQ_TOKENIZER_SENTENCEPIECE_H
#define OQ_TOKENIZER_SENTENCEPIECE_H

#include <stdint.h>

#include "lib/io/buffer.h"
#include "lib/io/span.h"

typedef enum {
    OQ_SP_NORMAL = 1,
    OQ_SP_UNKNOWN,
    OQ_SP_CONTROL,
    OQ_SP_USER_DEFINED, /* taken whole, and never merged */
    OQ_SP_UNUSED,
    OQ_SP_BYTE,
} oq_sp_type;

typedef struct {
    oq_span text; /* valid UTF-8, not empty */
    float score;  /* not NaN */
    oq_sp_type type;
} oq_sp_piece;

typedef struct {
    oq_sp_piece *pieces; /* in the order of their ids */
    size_t n_pieces;
    int32_t unknown;
    oq_span bos;
    bool byte_fallback, add_dummy_prefix, remove_extra_whitespaces;
} oq_sentencepiece;

/* Refuses all but BPE without a character map. The result points into `file`. Free `pieces`, also after a failure. */
oq_status oq_sentencepiece_parse(oq_span file, oq_sentencepiece *model, oq_error *err);

#endif
