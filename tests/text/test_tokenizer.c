/* Refusals, old spellings and long input. tests/python/test_tokenizer.py compares ids with the reference library. */
#include "lib/tokenizer/tokenizer.h"
#include "tests/text/fixtures.h"

#define HERE ((oq_tokenizer_source){.path = "."})

#define WITH(members) TINY_MODEL ", " members
#define BPE_WITH(members) "'model': {" TINY_VOCAB ", " members "}"
#define SPLIT_AT(regex) WITH("'pre_tokenizer': {'type': 'Split', 'pattern': {'Regex': '" regex "'}}")

typedef struct {
    int32_t *ids, bos;
    size_t count;
} encoded;

static oq_status encode(const char *members, const char *text, encoded *result, oq_error *err) {
    write_tokenizer(members);
    oq_tokenizer *tokenizer;
    OQ_TRY(oq_tokenizer_open(HERE, &tokenizer, err));
    result->bos = oq_tokenizer_bos(tokenizer);
    oq_status status = oq_tokenizer_encode(tokenizer, text, strlen(text), &result->ids, &result->count, err);
    oq_tokenizer_close(tokenizer);
    return status;
}

static void reads_both_spellings_of_merges(void **state) {
    (void)state;
    static const char *const files[] = {BPE_WITH("'merges': ['#version: 0.2', 'a b']"),
                                        BPE_WITH("'type': 'BPE', 'dropout': 0.0, 'merges': [['a', 'b']]")};
    for (size_t i = 0; i < OQ_COUNT(files); i++) {
        oq_error err;
        encoded e;
        assert_ok(encode(files[i], "aab ba", &e, &err));
        assert_ids(e.ids, e.count, A, AB, SPACE, B, A);
        assert_int_equal(e.bos, -1);
        free(e.ids);
    }
}

static void reports_the_bos_and_adds_nothing(void **state) {
    (void)state;
    oq_error err;
    encoded e;
    assert_ok(encode(WITH(TEMPLATE(BOS_ITEM ", " TEXT_ITEM ", " BOS_ITEM)), "ab", &e, &err));
    assert_ids(e.ids, e.count, AB);
    assert_int_equal(e.bos, BOS);
    free(e.ids);
}

static void reads_the_old_metaspace_flag(void **state) {
    (void)state;
    oq_error err;
    encoded e;
    assert_ok(encode(WITH("'pre_tokenizer': {'type': 'Metaspace', 'replacement': 'b', 'add_prefix_space': false}"),
                     "a a", &e, &err));
    assert_ids(e.ids, e.count, A, B, A);
    free(e.ids);
}

typedef struct {
    const char *members, *words;
} refusal;

static void check_refusals(const refusal *cases, size_t count, oq_status expected, const char *advice) {
    for (size_t i = 0; i < count; i++) {
        oq_error err;
        oq_status status;
        encoded e;
        assert_refused(status = encode(cases[i].members, "ab", &e, &err), cases[i].words);
        assert_int_equal(status, expected);
        require(strstr(err.message, "./tokenizer.json") && strstr(err.message, advice));
    }
}

static void refuses_unknown_parts_by_name(void **state) {
    (void)state;
    static const refusal cases[] = {
        {"'model': {'type': 'Unigram'}", "model Unigram"},
        {"'model': {'type': 'WordPiece'}", "model WordPiece"},
        {WITH("'normalizer': {'type': 'Precompiled'}"), "normalizer Precompiled"},
        {"'model': {" TINY_VOCAB "}", "without merges"},
        {BPE_WITH("'merges': [], 'dropout': 0.1"), "dropout"},
        {BPE_WITH("'merges': [], 'end_of_word_suffix': '</w>'"), "end_of_word_suffix"},
        {WITH("'normalizer': {'type': 'Sequence', 'normalizers': [{'type': 'NFKC'}]}"), "normalizer NFKC"},
        {WITH("'pre_tokenizer': {'type': 'Whitespace'}"), "pre_tokenizer Whitespace"},
        {WITH("'pre_tokenizer': {'type': 'Punctuation', 'behavior': 'Odd'}"), "behavior Odd"},
        {WITH("'pre_tokenizer': {'type': 'Metaspace', 'replacement': '_', 'prepend_scheme': 'last'}"), "scheme last"},
        {WITH("'post_processor': {'type': 'RobertaProcessing'}"), "post_processor RobertaProcessing"},
        {WITH(TEMPLATE(BOS_ITEM ", " BOS_ITEM ", " TEXT_ITEM)), "several tokens"},
        {SPLIT_AT("(a)\\\\1"), "syntax \\1"},
        {SPLIT_AT("a\\\\g<0>"), "syntax \\g"},
        {SPLIT_AT("(?#[)a*]"), "syntax (?#"},
        {SPLIT_AT("(?x)a"), "syntax (?x)"},
        {SPLIT_AT("(*FAIL)"), "syntax (*"},
        {SPLIT_AT("\\\\c[a*]"), "syntax \\c"},
        {SPLIT_AT("a{2}{3}"), "syntax {3}"},
        {SPLIT_AT("[[:alpha:]]"), "syntax [[:"},
        {SPLIT_AT("\\\\xe9"), "pattern \"\\xe9\""},
        {SPLIT_AT("\\\\p{Odd}"), "property name {Odd}"},
        {SPLIT_AT("(a"), "pattern \"(a\""},
    };
    check_refusals(cases, OQ_COUNT(cases), OQ_ERR_UNSUPPORTED, ".npy");
}

static void refuses_damaged_files(void **state) {
    (void)state;
    static const refusal cases[] = {
        {"'model': ", "not valid JSON"},
        {"", "\"model\""},
        {"'model': {'vocab': [], 'merges': []}", "\"vocab\""},
        {"'model': {'vocab': {'a': -1}, 'merges': []}", "\"a\" has no valid id"},
        {BPE_WITH("'type': 'BPE'"), "\"merges\""},
        {BPE_WITH("'merges': ['ab']"), "\"merges\""},
        {BPE_WITH("'merges': [['a', 1]]"), "\"merges\""},
        {BPE_WITH("'merges': ['b a']"), "token \"ba\""},
        {BPE_WITH("'merges': ['a ']"), "token \"\""},
        {WITH("'added_tokens': {}"), "\"added_tokens\""},
        {WITH("'added_tokens': [{'id': 7}]"), "\"content\""},
        {WITH("'normalizer': 'NFC'"), "\"normalizer\""},
        {WITH("'normalizer': {'type': 'Replace', 'content': ''}"), "\"pattern\""},
        {WITH("'pre_tokenizer': {'type': 'Sequence'}"), "\"pretokenizers\""},
        {WITH(TEMPLATE(BOS_ITEM)), "\"single\""},
    };
    check_refusals(cases, OQ_COUNT(cases), OQ_ERR_INPUT, "download it again");
}

static void a_missing_file_points_to_npy(void **state) {
    (void)state;
    oq_error err;
    oq_tokenizer *tokenizer;
    assert_refused(oq_tokenizer_open(HERE, &tokenizer, &err), "token ids in a .npy");
    scratch_write_text("merges.txt", "");
    assert_refused(oq_tokenizer_open(HERE, &tokenizer, &err), "merges.txt but no vocab.json");
    require(rename("merges.txt", "vocab.json") == 0);
    assert_refused(oq_tokenizer_open(HERE, &tokenizer, &err), "vocab.json but no merges.txt");
    scratch_write_text("vocab.txt", "");
    assert_refused(oq_tokenizer_open(HERE, &tokenizer, &err), "vocab.txt (WordPiece) is not supported");
    assert_null(tokenizer);
}

static void refuses_invalid_utf8(void **state) {
    (void)state;
    oq_error err;
    encoded e;
    assert_refused(encode(TINY_MODEL, "ab\xe4\xb8", &e, &err), "at byte 2");
}

static void stops_runaway_backtracking(void **state) {
    (void)state;
    oq_error err;
    encoded e;
    assert_refused(
        encode(SPLIT_AT("(a|aa)+$"), "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaab", &e, &err),
        "tokenizer.json: a pattern cannot be matched");
}

/* The patterns drop nothing, so whichever of them compile must give the text back. */
static void random_patterns_split_without_loss_or_are_refused(void **state) {
    (void)state;
    static const char *const parts[] = {"a", "b", "é", "(", "(?:", ")", "[", "[^", "]", "{",   "{2}",  "{,2}",
                                        "}", "+", "*", "?", "|",   "^", "$", ".",  "s", "p{L", "\\\\", "u00"};
    uint64_t seed = 1;
    int accepted = 0;
    for (int round = 0; round < 300; round++) {
        char regex[64], members[512], *end = regex;
        for (size_t left = 1 + random_below(&seed, 6); left; left--)
            end = stpcpy(end, parts[random_below(&seed, OQ_COUNT(parts))]);
        snprintf(members, sizeof members, SPLIT_AT("%s"), regex);
        oq_error err;
        encoded e;
        if (encode(members, "baaé b\na", &e, &err) != OQ_OK) {
            require(strstr(err.message, "tokenizer.json: pattern"));
            continue;
        }
        assert_ids(e.ids, e.count, B, A, A, SPACE, B, LF, A);
        free(e.ids);
        accepted++;
    }
    require(accepted > 50);
}

/* Anything quadratic in these would run into the test's time limit. */
static void long_lines_take_no_quadratic_time(void **state) {
    (void)state;
    enum { REPEATS = 400000 };
    static const struct {
        const char *members, *unit;
        size_t ids_per_unit;
    } cases[] = {
        {TINY_MODEL, "ab", 1},
        {SPLIT_AT("a"), "aé", 1},
        {SPLIT_AT("\\\\s*[\\\\r\\\\n]+|\\\\s+(?!\\\\S)|\\\\s+"), " ", 1},
        {SPLIT_AT("a{1,3}+"), "a", 1},
        {WITH("'normalizer': {'type': 'NFC'}"), "b\u0301\u0323", 0},
        {WITH("'added_tokens': [{'content': ' ', 'rstrip': true}]"), " ", 1},
    };
    for (size_t i = 0; i < OQ_COUNT(cases); i++) {
        char *text = malloc(REPEATS * strlen(cases[i].unit) + 1), *end = text;
        require(text);
        for (size_t repeat = 0; repeat < REPEATS; repeat++)
            end = stpcpy(end, cases[i].unit);
        oq_error err;
        encoded e;
        assert_ok(encode(cases[i].members, text, &e, &err));
        assert_int_equal(e.count, REPEATS * cases[i].ids_per_unit);
        free(e.ids);
        free(text);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(reads_both_spellings_of_merges),
        scratch_test(reports_the_bos_and_adds_nothing),
        scratch_test(reads_the_old_metaspace_flag),
        scratch_test(refuses_unknown_parts_by_name),
        scratch_test(refuses_damaged_files),
        scratch_test(a_missing_file_points_to_npy),
        scratch_test(refuses_invalid_utf8),
        scratch_test(stops_runaway_backtracking),
        scratch_test(random_patterns_split_without_loss_or_are_refused),
        scratch_test(long_lines_take_no_quadratic_time),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
