/* Input past each limit in docs/inputs.md is refused by name, and soon. So is input too large to keep in inputs/ that
 * would make a parser slow. The numbers are spelled out, so that a limit cannot move unnoticed. */
#include <time.h>
#include <unistd.h>
#define ZLIB_CONST
#include <zlib.h>

#include "lib/corpus/document.h"
#include "lib/corpus/npy.h"
#include "lib/corpus/source.h"
#include "lib/formats/gguf/config.h"
#include "lib/models/names.h"
#include "lib/tokenizer/tokenizer.h"
#include "tests/text/fixtures.h"

#define HERE ((oq_tokenizer_source){.path = "."})

enum { HEADER_BYTES = 100000000, MEGA = 1 << 20 };

/* Of the processor's time, so that a busy machine does not matter. It is enough under the sanitizers too. */
#define SOON (5 * CLOCKS_PER_SEC)

static clock_t started;

#define assert_refused_soon(call, words)                                                                               \
    (started = clock(), assert_refused(call, words), require(clock() - started < SOON), file.size = 0)
#define assert_ok_soon(call) (started = clock(), assert_ok(call), require(clock() - started < SOON), file.size = 0)

/* ---- The file being made, which those assertions empty ---- */

static oq_buffer file;
static oq_error err;

static void put(const void *data, size_t size) {
    assert_ok(oq_buffer_append(&file, data, size, &err));
}

static void put_number(uint64_t number, size_t bytes) {
    put(&number, bytes);
}

/* In which ' stands for ". */
static void put_text(const char *text) {
    for (; *text; text++)
        put(*text == '\'' ? "\"" : text, 1);
}

static void put_repeated(const char *text, size_t times) {
    size_t start = file.size, size = strlen(text) * times;
    assert_ok(oq_buffer_reserve(&file, size, &err));
    put_text(text);
    for (size_t done; (done = file.size - start) < size;)
        put(file.data + start, done < size - done ? done : size - done);
}

static void put_list(const char *before, const char *unit, size_t times, const char *after) {
    put_text(before);
    put_repeated(unit, times);
    put_text(after);
}

static void put_numbered(const char *before, size_t number, const char *after) {
    char digits[24];
    snprintf(digits, sizeof digits, "%zu", number);
    put_list(before, digits, 1, after);
}

/* Zeros, which take no room on the disk, fill it up to `size`. */
static void save(const char *name, size_t size) {
    scratch_write(name, file.data, file.size);
    require(size <= file.size || truncate(name, (off_t)size) == 0);
    file.size = 0;
}

/* ---- Its readers ---- */

static oq_status open_weights(const char *name, size_t size) {
    save(name, size);
    oq_tensor_set set = {0};
    oq_status status = oq_tensor_set_open_directory(&set, ".", &err);
    oq_tensor_set_free(&set);
    require(unlink(name) == 0);
    return status;
}

static oq_status open_config(size_t size) {
    save("config.json", size);
    oq_model model = {0};
    oq_status status = oq_model_read_config(&model, ".", &err);
    if (status == OQ_OK && oq_find_weights_file(".")) {
        assert_ok(oq_tensor_set_open_directory(&model.tensors, ".", &err));
        status = oq_model_settle_names(&model, &err);
    }
    oq_model_free(&model);
    return status;
}

static oq_status open_gguf(size_t size) {
    save("model.gguf", size);
    oq_model model = {0};
    oq_status status = oq_gguf_open_model(&model, "model.gguf", &err);
    oq_model_free(&model);
    return status;
}

/* Encodes a run of the letter a. */
static oq_status tokenize(const char *name, size_t size, size_t letters) {
    save(name, size);
    put_repeated("a", letters);
    oq_tokenizer *tokenizer;
    int32_t *ids = NULL;
    size_t count;
    oq_status status = oq_tokenizer_open(HERE, &tokenizer, &err);
    if (status == OQ_OK)
        status = oq_tokenizer_encode(tokenizer, file.data, file.size, &ids, &count, &err);
    free(ids);
    oq_tokenizer_close(tokenizer);
    require(unlink(name) == 0);
    return status;
}

static oq_status tokenize_with_json(size_t letters) {
    return tokenize("tokenizer.json", 0, letters);
}

static oq_status read_text(const char *name) {
    oq_buffer bytes = {0}, text = {0};
    oq_source_kind kind;
    bool has_fields = false;
    oq_status status = oq_source_load(&(oq_text_source){name, file.data, file.size}, &bytes, &kind, &err);
    oq_span loaded = {bytes.data, bytes.size};
    if (status == OQ_OK)
        status = kind == OQ_SOURCE_NPY
                     ? oq_npy_read_windows(loaded, name, 1, &text, &(size_t){0}, &err)
                     : oq_append_document(name, loaded, (oq_text_options){0}, &text, &has_fields, &err);
    oq_buffer_free(&bytes);
    oq_buffer_free(&text);
    return status;
}

/* ---- The tests ---- */

static void files_that_describe_a_model(void **state) {
    (void)state;
    assert_refused_soon(open_config(HEADER_BYTES + 1), "config.json has 100000001 bytes");
    require(unlink("config.json") == 0);
    assert_refused_soon(open_weights("model.safetensors.index.json", HEADER_BYTES + 1), "at most 100000000");
    assert_refused_soon(tokenize("tokenizer.json", HEADER_BYTES + 1, 1), "at most 100000000");
    assert_refused_soon(tokenize("tokenizer.model", HEADER_BYTES + 1, 1), "at most 100000000");
    scratch_write_text("vocab.json", "{\"a\": 0}");
    assert_refused_soon(tokenize("merges.txt", HEADER_BYTES + 1, 1), "at most 100000000");
}

static void put_nested_config(size_t depth) {
    put_list("{'model_type': 'gpt2', 'brackets': '\\'[[[', 'x': ", "[", depth - 1, "");
    put_list("", "]", depth - 1, "}");
}

static void json(void **state) {
    (void)state;
    put_nested_config(128);
    assert_ok_soon(open_config(0));
    put_nested_config(129);
    assert_refused_soon(open_config(0), "more than 128 deep");
    put_repeated("[", MEGA);
    assert_refused_soon(read_text("a.json"), "more than 128 deep");
    put("[1\0,", 4); /* Jansson reads on past such a NUL */
    put_repeated("[", 200);
    assert_refused_soon(open_config(0), "more than 128 deep");
    put_list("[", "0,", (size_t)5 * MEGA, "0]");
    assert_refused_soon(open_config(0), "values in one piece of JSON");
    put_list("'a'\n[", "0,", (size_t)5 * MEGA, "0]\n");
    assert_refused_soon(read_text("a.jsonl"), "values in one piece of JSON, from line 2 on");
}

#define EMPTY_TENSOR "{'dtype': 'U8', 'shape': [0], 'data_offsets': [0, 0]}"

static void set_header_length(void) {
    memcpy(file.data, &(uint64_t){file.size - 8}, 8);
}

static void safetensors(void **state) {
    (void)state;
    put_number(HEADER_BYTES + 1, 8);
    put_text("{");
    assert_refused_soon(open_weights("model.safetensors", HEADER_BYTES + 9), "header of 100000001 bytes");
    put_list("........{'", "a", 1024, "': " EMPTY_TENSOR "}");
    set_header_length();
    assert_refused_soon(open_weights("model.safetensors", 0), "name of more than 1023 bytes");
    put_text("{'weight_map': {");
    for (size_t i = 0; i <= 4096; i++) {
        put_numbered("'", i, "': ");
        put_numbered("'", i, i < 4096 ? "', " : "'}}");
    }
    assert_refused_soon(open_weights("model.safetensors.index.json", 0), "more than 4096 shards");

    put_list("........{'a': ", EMPTY_TENSOR, 1, ", 'b': " EMPTY_TENSOR "}");
    set_header_length();
    save("shard", 0);
    put_text("{'weight_map': {'a': 'shard', 'b': './shard'}}");
    assert_refused_soon(open_weights("model.safetensors.index.json", 0), "shard and ./shard are one file");
}

static void put_gguf_start(uint64_t tensors, uint64_t keys) {
    put("GGUF\3\0\0\0", 8);
    put_number(tensors, 8);
    put_number(keys, 8);
}

static void put_gguf_string(const char *text) {
    put_number(strlen(text), 8);
    put_text(text);
}

static void gguf(void **state) {
    (void)state;
    enum { U8 = 0, STRING = 8, ARRAY = 9, F32_TENSOR = 0, FACTORS = 1 << 25 };
    put_gguf_start(MEGA + 1, 0);
    assert_refused_soon(open_gguf(HEADER_BYTES), "at most 1048576 of each");
    put_gguf_start(0, 1);
    put_gguf_string("key");
    put_number(STRING, 4);
    put_number(HEADER_BYTES, 8);
    assert_refused_soon(open_gguf((size_t)2 * HEADER_BYTES), "header of more than 100000000 bytes");
    put_gguf_start(0, 1);
    put_gguf_string("key");
    put_number(ARRAY, 4);
    put_number(U8, 4);
    put_number((uint64_t)8 * MEGA + 1, 8);
    assert_refused_soon(open_gguf(HEADER_BYTES), "at most 8388608 in all");

    put_gguf_start(1, 1);
    put_gguf_string("general.architecture");
    put_number(STRING, 4);
    put_gguf_string("llama");
    put_gguf_string("rope_freqs.weight");
    put_number(1, 4);
    put_number(FACTORS, 8);
    put_number(F32_TENSOR, 4);
    put_number(0, 8);
    assert_refused_soon(open_gguf(FACTORS * sizeof(float) + 1024), "short_factor must be a list of 64");
}

static void torch_files(void **state) {
    (void)state;
    put_text("PK\3\4PK\6\6");
    put_repeated(".", 28);
    put_number(MEGA + 1, 8);
    put_number(0, 8);
    put_number(0, 8);
    put_repeated(".", (size_t)47 * MEGA); /* room for that many entries */
    put_text("PK\6\7....");
    put_number(4, 8);
    put_list("....PK\5\6", ".", 18, "");
    assert_refused_soon(open_weights("pytorch_model.bin", 0), "at most 1048576");
    put_list("\x80\2", "(", (size_t)4 * MEGA, ".");
    assert_refused_soon(open_weights("pytorch_model.bin", 0), "more than 4194304 opcodes");
}

static void configs(void **state) {
    (void)state;
    put_text("{'model_type': 'gpt2', 'n_layer': 1025}");
    assert_refused_soon(open_config(0), "1025 blocks; omniq handles up to 1024");
    put_text("{'model_type': 'falcon', 'hidden_size': 268435456, 'ffn_hidden_size': 1, 'num_attention_heads': 1}");
    assert_refused_soon(open_config(0), "head_dim is 268435456");

    put_text("........{");
    for (size_t i = 0; i < 512; i++)
        put_numbered(i ? ", '" : "'", i,
                     ".experts.gate_up_proj': {'dtype': 'U8', 'shape': [1024, 0, 0], 'data_offsets': [0, 0]}");
    put_text("}");
    set_header_length();
    save("model.safetensors", 0);
    put_text("{'model_type': 'mixtral', 'num_local_experts': 1024}");
    assert_refused_soon(open_config(0), "at most 1048576");
}

static void tokens(void **state) {
    (void)state;
    put_list("{'model': {'merges': [], 'vocab': {'", "a", 4096, "': 0}}}");
    assert_ok_soon(tokenize_with_json(1));
    put_list("{'model': {'merges': [], 'vocab': {'", "a", 4097, "': 0}}}");
    assert_refused_soon(tokenize_with_json(1), "more than 4096 bytes");
    put_list("{" TINY_MODEL ", 'added_tokens': [{'content': '", "a", 100000, "b'}]}");
    assert_refused_soon(tokenize_with_json(200000), "more than 4096 bytes");
    put_text("{" TINY_MODEL ", 'added_tokens': [");
    for (size_t i = 0; i < 1100; i++) {
        put_numbered("{'special': true, 'content': '", i, "");
        put_list("", "a", 4000, "'}, ");
    }
    put_text("{'content': ''}]}");
    assert_refused_soon(tokenize_with_json(1), "added tokens of more than 4194304 bytes");

    put_repeated("\n\3\n\1a", (size_t)2 * MEGA + 1);
    assert_refused_soon(tokenize("tokenizer.model", 0, 1), "more than 2097152 tokens");
    put_list("\n\5\n\1?\30\2\n\x86\2\n\x81\2", "a", 257, "\30\5\22\2\30\2\32\2\30\1");
    assert_refused_soon(tokenize("tokenizer.model", 0, 1), "unused piece of more than 256 bytes");
    scratch_write_text("vocab.json", "{\"a\": 0, \"aa\": 1}");
    put_repeated("a a\n", (size_t)2 * MEGA + 1);
    assert_refused_soon(tokenize("merges.txt", 0, 1), "more than 2097152 merges");
    put_list("a a", "\n", (size_t)2 * MEGA + 1, "");
    assert_ok_soon(tokenize("merges.txt", 0, 1));
}

/* These fall into one stretch of a table that goes by FNV-1a without a seed, where each would pass all the others. */
static void colliding_tokens(void **state) {
    (void)state;
    enum { TOKENS = 1 << 16 };
    put_text("{'model': {'merges': [], 'vocab': {");
    for (size_t number = 0, found = 0; found < TOKENS - 1; number++) {
        char token[7] = "";
        uint32_t hash = 2166136261U;
        for (size_t i = 0; i < 6; i++) {
            token[i] = (char)('a' + (number >> 4 * i & 15));
            hash = (hash ^ (uint8_t)token[i]) * 16777619U;
        }
        if (hash % (2 * TOKENS) < TOKENS / 16) {
            put_list("'", token, 1, "': 0, ");
            found++;
        }
    }
    put_text("'a': 0}}}");
    assert_ok_soon(tokenize_with_json(1));
}

#define SPLIT_AT "{" TINY_MODEL ", 'pre_tokenizer': {'type': 'Split', 'pattern': {'Regex': '"
#define NORMALIZERS "{" TINY_MODEL ", 'normalizer': {'type': 'Sequence', 'normalizers': ["
#define REPLACE_WITH "{'type': 'Replace', 'pattern': {'String': 'a'}, 'content': '"

static void stages(void **state) {
    (void)state;
    put_list(NORMALIZERS, "{'type': 'NFC'}, ", 256, "{'type': 'NFC'}]}}");
    assert_refused_soon(tokenize_with_json(1), "over 256 stages");
    put_list(NORMALIZERS, REPLACE_WITH "aa'}, ", 60, "{'type': 'NFC'}]}}");
    assert_refused_soon(tokenize_with_json(1), "more than 16 times as long");
    put_list(NORMALIZERS REPLACE_WITH, "b", 100000, "'}]}}");
    assert_refused_soon(tokenize_with_json(100000), "more than 16 times as long");
    put_list(NORMALIZERS REPLACE_WITH, "b", 16, "'}]}}");
    assert_ok_soon(tokenize_with_json(100000));
}

/* Each run is in the order that takes longest to sort. */
static void marks(void **state) {
    (void)state;
    put_text(NORMALIZERS "{'type': 'NFC'}]}}");
    save("tokenizer.json", 0);
    oq_tokenizer *tokenizer;
    int32_t *ids;
    size_t count;
    assert_ok(oq_tokenizer_open(HERE, &tokenizer, &err));
    for (size_t i = 0; i < 100; i++) {
        put_list("a", "\u0301", 500, "");
        put_repeated("\u0323", 500);
    }
    assert_ok_soon(oq_tokenizer_encode(tokenizer, file.data, file.size, &ids, &count, &err));
    free(ids);
    put_list("a", "\u0301\u0323", 500, "\u0301");
    assert_refused_soon(oq_tokenizer_encode(tokenizer, file.data, file.size, &ids, &count, &err),
                        "more than 1000 combining marks");
    put_repeated("\u0f73", 400000); /* it has no combining class, but its two parts have */
    assert_refused_soon(oq_tokenizer_encode(tokenizer, file.data, file.size, &ids, &count, &err),
                        "more than 1000 combining marks");
    oq_tokenizer_close(tokenizer);
}

static void patterns(void **state) {
    (void)state;
    put_list(SPLIT_AT "a", "{1}+", 200000, "'}}}");
    assert_refused_soon(tokenize_with_json(1), "more than 16384 bytes");
    put_list(SPLIT_AT, "(", 33, "'}}}");
    assert_refused_soon(tokenize_with_json(1), "nested over 32 deep");

    /* Each stays below Oniguruma's own limit, which starts afresh at every character and does not count a scan. */
    static const char *const slow[] = {"(?:a|a){1,20}[bc]|a", "(?=a*+)(?=a*+)(?=a*+)a", "(?:(?=a*+)a)*[bc]|a",
                                       "(?:(?=a*+)a)*", "a*+[bc]|a"};
    for (size_t i = 0; i < OQ_COUNT(slow); i++) {
        put_list(SPLIT_AT, slow[i], 1, "'}}}");
        assert_refused_soon(tokenize_with_json(20000), "more than 1000 steps for each byte");
    }
    put_text(SPLIT_AT "(a|b)+'}}}"); /* a long match is no fault */
    assert_ok_soon(tokenize_with_json(200000));
}

static void gzip(void **state) {
    (void)state;
    uint8_t member[8192];
    put_repeated("a", MEGA);
    z_stream stream = {
        .next_in = (const Bytef *)file.data, .avail_in = MEGA, .next_out = member, .avail_out = sizeof member};
    require(deflateInit2(&stream, Z_BEST_COMPRESSION, Z_DEFLATED, 16 + MAX_WBITS, 8, Z_DEFAULT_STRATEGY) == Z_OK);
    require(deflate(&stream, Z_FINISH) == Z_STREAM_END && deflateEnd(&stream) == Z_OK);
    file.size = 0;
    put(member, stream.total_out);
    assert_ok_soon(read_text("a.txt.gz"));
    for (size_t i = 0; i < 1024; i++)
        put(member, stream.total_out);
    assert_refused_soon(read_text("a.txt.gz"), "more than 100 times");
}

static void tables_and_arrays(void **state) {
    (void)state;
    put_list("id,text\n1,a", ",", MEGA, "\n");
    assert_refused_soon(read_text("a.csv"), "line 2 has more than 1048576 fields");
    put_list("a", ",", MEGA, "a");
    assert_ok_soon(read_text("a.txt"));
    put("\x93NUMPY\2\0", 8);
    put_number(65536, 4);
    put_repeated(" ", 65536);
    assert_refused_soon(read_text("a.npy"), "header of 65536 bytes");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(files_that_describe_a_model),
        scratch_test(json),
        scratch_test(safetensors),
        scratch_test(gguf),
        scratch_test(torch_files),
        scratch_test(configs),
        scratch_test(tokens),
        scratch_test(colliding_tokens),
        scratch_test(stages),
        scratch_test(marks),
        scratch_test(patterns),
        cmocka_unit_test(gzip),
        cmocka_unit_test(tables_and_arrays),
    };
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    oq_buffer_free(&file);
    return failures;
}
