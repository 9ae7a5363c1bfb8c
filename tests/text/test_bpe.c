/* The heap against the definition of BPE, on random merge tables. */
#include "lib/tokenizer/bpe.h"
#include "tests/text/fixtures.h"

enum { LETTERS = 4, MERGES = 24, LONGEST_TOKEN = 8, LONGEST_TEXT = 60 };

typedef struct {
    int32_t left, right, joined;
} rule;

typedef struct {
    char tokens[LETTERS + MERGES][LONGEST_TOKEN + 1];
    size_t n_tokens;
    rule rules[MERGES];
    oq_vocabulary vocabulary;
} table;

static oq_span token_text(const table *t, int32_t id) {
    return (oq_span){t->tokens[id], strlen(t->tokens[id])};
}

static int32_t intern(table *t, oq_span text) {
    oq_error err;
    int32_t id = oq_vocabulary_find(&t->vocabulary, text);
    if (id != OQ_NO_TOKEN)
        return id;
    id = (int32_t)t->n_tokens++;
    memcpy(t->tokens[id], text.data, text.size);
    assert_ok(oq_vocabulary_add(&t->vocabulary, text, id, &err));
    return id;
}

static size_t rank_of(const rule *rules, size_t n_rules, int32_t left, int32_t right) {
    size_t rank = 0;
    while (rank < n_rules && (rules[rank].left != left || rules[rank].right != right))
        rank++;
    return rank;
}

/* Rules are shuffled as they are made, so a merge may rank ahead of those that make its parts. */
static void make_table(table *t, uint64_t *seed) {
    oq_error err;
    assert_ok(oq_vocabulary_init(&t->vocabulary, OQ_COUNT(t->tokens), &err));
    for (size_t i = 0; i < LETTERS; i++)
        intern(t, (oq_span){&"abcd"[i], 1});
    for (size_t made = 0; made < MERGES;) {
        int32_t left = (int32_t)random_below(seed, t->n_tokens), right = (int32_t)random_below(seed, t->n_tokens);
        char joined[2 * LONGEST_TOKEN + 1];
        size_t size = (size_t)snprintf(joined, sizeof joined, "%s%s", t->tokens[left], t->tokens[right]);
        if (size > LONGEST_TOKEN || rank_of(t->rules, made, left, right) < made)
            continue;
        size_t place = random_below(seed, made + 1);
        t->rules[made++] = t->rules[place];
        t->rules[place] = (rule){left, right, intern(t, (oq_span){joined, size})};
    }
}

static size_t merge_by_definition(const table *t, int32_t *ids, size_t count) {
    for (;; count--) {
        size_t best = MERGES, at = 0;
        for (size_t i = 0; i + 1 < count; i++) {
            size_t rank = rank_of(t->rules, MERGES, ids[i], ids[i + 1]);
            if (rank < best)
                best = rank, at = i;
        }
        if (best == MERGES)
            return count;
        memmove(ids + at, ids + at + 1, (count - at - 1) * sizeof *ids);
        ids[at] = t->rules[best].joined;
    }
}

static void check_random_text(const table *t, oq_bpe *bpe, uint64_t *seed) {
    oq_error err;
    char text[LONGEST_TEXT];
    int32_t expected[LONGEST_TEXT];
    size_t length = 1 + random_below(seed, LONGEST_TEXT);
    for (size_t i = 0; i < length; i++) {
        expected[i] = (int32_t)random_below(seed, LETTERS);
        text[i] = t->tokens[expected[i]][0];
    }
    size_t count = merge_by_definition(t, expected, length);
    oq_buffer ids = {0};
    assert_ok(oq_bpe_encode(bpe, (oq_span){text, length}, &ids, &err));
    require_ids((int32_t *)ids.data, ids.size / sizeof(int32_t), expected, count * sizeof *expected);
    oq_buffer_free(&ids);
}

static void merges_lowest_rank_first_and_leftmost_on_ties(void **state) {
    (void)state;
    oq_error err;
    uint64_t seed = 1;
    for (int round = 0; round < 200; round++) {
        table t = {0};
        make_table(&t, &seed);
        oq_bpe *bpe;
        assert_ok(oq_bpe_create(&t.vocabulary, MERGES, (oq_bpe_options){.unknown = OQ_NO_TOKEN}, &bpe, &err));
        for (size_t i = 0; i < MERGES; i++)
            assert_ok(oq_bpe_add_merge(bpe, token_text(&t, t.rules[i].left), token_text(&t, t.rules[i].right), &err));
        for (int i = 0; i < 20; i++)
            check_random_text(&t, bpe, &seed);
        oq_bpe_free(bpe);
        oq_vocabulary_free(&t.vocabulary);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(merges_lowest_rank_first_and_leftmost_on_ties)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
