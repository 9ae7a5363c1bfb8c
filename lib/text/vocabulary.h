/* A hash table from a token's text to its id. */
#ifndef OQ_TEXT_VOCABULARY_H
#define OQ_TEXT_VOCABULARY_H

#include <stdint.h>

#include "lib/text/buffer.h"
#include "lib/text/span.h"

#define OQ_NO_TOKEN (-1)

typedef struct oq_vocabulary_slot oq_vocabulary_slot;

typedef struct {
    oq_vocabulary_slot *slots;
    size_t n_slots, count;
    oq_buffer texts; /* of all tokens, end to end */
} oq_vocabulary;

/* A power of two that leaves a table of `count` entries at least half empty. */
size_t oq_table_slots(size_t count);

/* No more than `capacity` tokens may be added. */
oq_status oq_vocabulary_init(oq_vocabulary *vocabulary, size_t capacity, oq_error *err);
void oq_vocabulary_free(oq_vocabulary *vocabulary);

/* An empty token is ignored, as no text can yield it. */
oq_status oq_vocabulary_add(oq_vocabulary *vocabulary, oq_span token, int32_t id, oq_error *err);

/* The id, or OQ_NO_TOKEN. */
int32_t oq_vocabulary_find(const oq_vocabulary *vocabulary, oq_span token);

/* Sets `texts[id]` for each id below `count`, and returns how many tokens have another id. Of several texts with one
 * id, the last one added stays. They point into the vocabulary. */
size_t oq_vocabulary_list(const oq_vocabulary *vocabulary, oq_span *texts, size_t count);

#endif
