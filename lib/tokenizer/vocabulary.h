/* A hash table from a token's text to its id. */
#ifndef OQ_TOKENIZER_VOCABULARY_H
#define OQ_TOKENIZER_VOCABULARY_H

#include <stdint.h>

#include "lib/io/buffer.h"
#include "lib/io/span.h"

#define OQ_NO_TOKEN (-1)

/* The largest vocabularies have a quarter of a million tokens, and twice as many merges. The length is twice what
 * SentencePiece's trainer can make; it bounds the work for each token, and for each byte of text. */
enum { OQ_MOST_TOKENS = 1 << 21, OQ_LONGEST_TOKEN = 4096 };

typedef struct oq_vocabulary_slot oq_vocabulary_slot;

typedef struct {
    oq_vocabulary_slot *slots;
    size_t n_slots, count;
    uint64_t seed;
    oq_buffer texts; /* of all tokens, end to end */
} oq_vocabulary;

/* A power of two that leaves a table of `count` entries at least half empty. */
size_t oq_table_slots(size_t count);

/* New for each table, so that no file can be made whose entries all collide. No result may depend on their order. */
uint64_t oq_table_seed(void);

/* Where the search for a key starts. This is the last step of SplitMix64. */
static inline size_t oq_table_hash(uint64_t key) {
    key = (key ^ key >> 30) * 0xbf58476d1ce4e5b9U;
    key = (key ^ key >> 27) * 0x94d049bb133111ebU;
    return (size_t)(key ^ key >> 31);
}

/* Refuses more than OQ_MOST_TOKENS of `things`. */
oq_status oq_check_token_count(size_t count, const char *things, oq_error *err);
oq_status oq_check_token_length(oq_span token, oq_error *err);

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
