/* Damage to the older tokenizer files. tests/python/test_tokenizer_families.py compares their ids with libraries. */
#include <unistd.h>

#include "lib/io/span.h"
#include "lib/tokenizer/tokenizer.h"
#include "tests/text/fixtures.h"

#define HERE ((oq_tokenizer_source){.path = "."})

#define LFS_POINTER "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 12345\n"

/* A SentencePiece model in protobuf, with the pieces <unk>, <s>, a, b and ab. */
#define UNKNOWN_PIECE "\n\011\n\005<unk>\030\002"
#define OTHER_PIECES "\n\007\n\003<s>\030\003\n\003\n\001a\n\003\n\001b\n\011\n\002ab\025\0\0\200\277"
#define SETTINGS "\022\002\030\002\032\002\030\0"
#define MODEL UNKNOWN_PIECE OTHER_PIECES SETTINGS

static oq_status open_and_encode(oq_error *err) {
    oq_tokenizer *tokenizer;
    OQ_TRY(oq_tokenizer_open(HERE, &tokenizer, err));
    int32_t *ids;
    size_t count;
    oq_span text = OQ_SPAN(" <s>aab  é<unk>b ");
    oq_status status = oq_tokenizer_encode(tokenizer, text.data, text.size, &ids, &count, err);
    free(ids);
    oq_tokenizer_close(tokenizer);
    return status;
}

static void refuses_damaged_and_unsupported_models(void **state) {
    (void)state;
    const struct {
        oq_span file;
        const char *words;
        oq_status status;
    } cases[] = {
        {OQ_SPAN(LFS_POINTER), "git lfs pull", OQ_ERR_INPUT},
        {OQ_SPAN("<html>Not found</html>"), "not a SentencePiece model", OQ_ERR_INPUT},
        {OQ_SPAN("\n\377\377\377\377\377\377\377\377\377\001a"), "truncated at byte 0", OQ_ERR_INPUT},
        {OQ_SPAN(OTHER_PIECES SETTINGS), "no piece for unknown", OQ_ERR_INPUT},
        {OQ_SPAN(MODEL "\n\0"), "piece 5 of the SentencePiece model is empty", OQ_ERR_INPUT},
        {OQ_SPAN(MODEL "\n\003\n\001\303"), "not valid UTF-8", OQ_ERR_INPUT},
        {OQ_SPAN(MODEL "\n\005\n\001c\030\007"), "unknown type", OQ_ERR_INPUT},
        {OQ_SPAN(MODEL "\n\010\n\001c\025\377\377\377\177"), "NaN", OQ_ERR_INPUT},
        {OQ_SPAN(MODEL "\n\003\n\001a"), "\"a\" is there twice", OQ_ERR_INPUT},
        {OQ_SPAN(MODEL "\022\003\230\002\001"), "256 byte pieces", OQ_ERR_INPUT},
        {OQ_SPAN(MODEL "\n\006\n\002ba\030\005"), "marked unused (\"ba\")", OQ_ERR_UNSUPPORTED},
        {OQ_SPAN(MODEL "\032\002\050\0"), "escape_whitespaces", OQ_ERR_UNSUPPORTED},
        {OQ_SPAN("IQ== 0\nIg== 1\n"), "tiktoken", OQ_ERR_UNSUPPORTED},
    };
    for (size_t i = 0; i < OQ_COUNT(cases); i++) {
        oq_error err;
        oq_status status;
        scratch_write("tokenizer.model", cases[i].file.data, cases[i].file.size);
        assert_refused(status = open_and_encode(&err), cases[i].words);
        assert_int_equal(status, cases[i].status);
        require(strstr(err.message, "./tokenizer.model"));
    }
}

static void refuses_a_model_cut_at_any_byte(void **state) {
    (void)state;
    oq_error err;
    for (size_t size = 0; size < sizeof MODEL - 1; size++) {
        scratch_write("tokenizer.model", MODEL, size);
        assert_refused(open_and_encode(&err), "truncated");
    }
    scratch_write("tokenizer.model", MODEL, sizeof MODEL - 1);
    assert_ok(open_and_encode(&err));
}

static void a_model_with_any_bit_flipped_works_or_is_refused(void **state) {
    (void)state;
    size_t refused = 0;
    for (size_t bit = 0; bit < 8 * (sizeof MODEL - 1); bit++) {
        uint8_t file[] = MODEL;
        file[bit / 8] ^= (uint8_t)(1U << bit % 8);
        scratch_write("tokenizer.model", file, sizeof file - 1);
        oq_error err;
        if (open_and_encode(&err) != OQ_OK) {
            require(strstr(err.message, "./tokenizer.model"));
            refused++;
        }
    }
    require(refused > sizeof MODEL);
}

static void names_the_side_file_at_fault(void **state) {
    (void)state;
    static const char *const cases[][3] = {
        {"vocab.json", LFS_POINTER, "git lfs pull"},
        {"vocab.json", "{}", "no tokens"},
        {"vocab.json", "{\"a\": \"0\"}", "\"a\" has no valid id"},
        {"merges.txt", LFS_POINTER, "git lfs pull"},
        {"merges.txt", "", "empty"},
        {"merges.txt", "#version: 0.2\r\na b\r\nab", "line 3: a merge must be two tokens"},
        {"merges.txt", "b a\n", "line 1: a merge needs the token \"ba\""},
        {"merges.txt", "a \xff", "UTF-8"},
        {"tokenizer_config.json", "{", "not valid JSON"},
        {"tokenizer_config.json", "{\"bos_token\": 1}", "\"bos_token\" must be"},
        {"tokenizer_config.json", "{\"added_tokens_decoder\": []}", "\"added_tokens_decoder\" must be"},
        {"tokenizer_config.json", "{\"added_tokens_decoder\": {\"-1\": {}}}", "no valid id"},
        {"tokenizer_config.json", "{\"added_tokens_decoder\": {\"99999999999999999999\": {}}}", "no valid id"},
        {"tokenizer_config.json", "{\"added_tokens_decoder\": {\"3\": \"x\"}}", "\"content\" must be"},
        {"special_tokens_map.json", "{\"eos_token\": {}}", "\"eos_token\" must be"},
        {"special_tokens_map.json", "{\"additional_special_tokens\": \"x\"}", "must be a list"},
        {"added_tokens.json", "{\"x\": 1.5}", "\"x\" has no valid id"},
    };
    for (size_t i = 0; i < OQ_COUNT(cases); i++) {
        oq_error err;
        scratch_write_text("vocab.json", "{\"a\": 0, \"b\": 1, \"ab\": 2}");
        scratch_write_text("merges.txt", "a b\n\n");
        assert_ok(open_and_encode(&err));
        scratch_write_text(cases[i][0], cases[i][1]);
        assert_refused(open_and_encode(&err), cases[i][2]);
        require(strstr(err.message, cases[i][0]) && unlink(cases[i][0]) == 0);
    }
}

static void refuses_an_unknown_class(void **state) {
    (void)state;
    oq_error err;
    scratch_write("tokenizer.model", MODEL, sizeof MODEL - 1);
    scratch_write_text("config.json", "{\"tokenizer_class\": \"BaichuanTokenizer\"}");
    assert_refused(open_and_encode(&err), "tokenizer.model is not supported with the tokenizer_class Baichuan");
    scratch_write_text("vocab.json", "{\"a\": 0}");
    scratch_write_text("merges.txt", "#version: 0.2\n");
    scratch_write_text("tokenizer_config.json", "{\"tokenizer_class\": \"RobertaTokenizerFast\"}");
    assert_refused(open_and_encode(&err), "vocab.json is not supported with the tokenizer_class Roberta");
    require(strstr(err.message, "save_pretrained"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(refuses_damaged_and_unsupported_models),
        scratch_test(refuses_a_model_cut_at_any_byte),
        scratch_test(a_model_with_any_bit_flipped_works_or_is_refused),
        scratch_test(names_the_side_file_at_fault),
        scratch_test(refuses_an_unknown_class),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
