#include "lib/tokenizer/vocabulary.h"

#include <stdlib.h>
#include <sys/random.h>
#include <time.h>

struct oq_vocabulary_slot {
    size_t offset, size; /* in `texts`; a free slot has size 0 */
    int32_t id;
};

size_t oq_table_slots(size_t count) {
    size_t slots = 2;
    while (slots / 2 < count)
        slots *= 2;
    return slots;
}

uint64_t oq_table_seed(void) {
    uint64_t seed;
    return getrandom(&seed, sizeof seed, GRND_NONBLOCK) == sizeof seed ? seed : (uint64_t)time(NULL);
}

oq_status oq_check_token_count(size_t count, const char *things, oq_error *err) {
    if (count > OQ_MOST_TOKENS)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "a tokenizer with more than %d %s is not supported", OQ_MOST_TOKENS,
                       things);
    return OQ_OK;
}

oq_status oq_check_token_length(oq_span token, oq_error *err) {
    if (token.size > OQ_LONGEST_TOKEN)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "a token of more than %d bytes (\"%.*s...\") is not supported",
                       OQ_LONGEST_TOKEN, oq_quoted_size(token), token.data);
    return OQ_OK;
}

oq_status oq_vocabulary_init(oq_vocabulary *vocabulary, size_t capacity, oq_error *err) {
    *vocabulary = (oq_vocabulary){.n_slots = oq_table_slots(capacity), .seed = oq_table_seed()};
    OQ_TRY(oq_check_token_count(capacity, "tokens", err));
    vocabulary->slots = calloc(vocabulary->n_slots, sizeof *vocabulary->slots);
    return vocabulary->slots ? OQ_OK : OQ_NO_MEMORY(err);
}

void oq_vocabulary_free(oq_vocabulary *vocabulary) {
    free(vocabulary->slots);
    oq_buffer_free(&vocabulary->texts);
    *vocabulary = (oq_vocabulary){0};
}

static uint64_t fnv1a(oq_span text, uint64_t hash) {
    for (size_t i = 0; i < text.size; i++)
        hash = (hash ^ (uint8_t)text.data[i]) * 0x100000001b3U;
    return hash;
}

/* The slot that holds the token, or the free one where it belongs. */
static oq_vocabulary_slot *slot_for(const oq_vocabulary *vocabulary, oq_span token) {
    for (size_t i = oq_table_hash(fnv1a(token, vocabulary->seed));; i++) {
        oq_vocabulary_slot *slot = &vocabulary->slots[i & (vocabulary->n_slots - 1)];
        if (!slot->size ||
            (slot->size == token.size && memcmp(vocabulary->texts.data + slot->offset, token.data, token.size) == 0))
            return slot;
    }
}

oq_status oq_vocabulary_add(oq_vocabulary *vocabulary, oq_span token, int32_t id, oq_error *err) {
    OQ_TRY(oq_check_token_length(token, err));
    oq_vocabulary_slot *slot = slot_for(vocabulary, token);
    size_t offset = vocabulary->texts.size;
    OQ_TRY(oq_buffer_append(&vocabulary->texts, token.data, token.size, err));
    vocabulary->count += !slot->size;
    *slot = (oq_vocabulary_slot){offset, token.size, id};
    return OQ_OK;
}

int32_t oq_vocabulary_find(const oq_vocabulary *vocabulary, oq_span token) {
    const oq_vocabulary_slot *slot = slot_for(vocabulary, token);
    return slot->size ? slot->id : OQ_NO_TOKEN;
}

size_t oq_vocabulary_list(const oq_vocabulary *vocabulary, oq_span *texts, size_t count) {
    size_t beyond = 0;
    for (size_t id = 0; id < count; id++)
        texts[id] = (oq_span){0};
    for (size_t i = 0; i < vocabulary->n_slots; i++) {
        const oq_vocabulary_slot *slot = &vocabulary->slots[i];
        if (!slot->size)
            continue;
        oq_span text = {vocabulary->texts.data + slot->offset, slot->size};
        if ((size_t)slot->id >= count)
            beyond++;
        else if (!texts[slot->id].data || text.data > texts[slot->id].data)
            texts[slot->id] = text;
    }
    return beyond;
}
