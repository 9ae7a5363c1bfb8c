#include <unistd.h>
#define ZLIB_CONST
#include <zlib.h>

#include "lib/corpus/corpus.h"
#include "tests/text/fixtures.h"

#define HERE ((oq_tokenizer_source){.path = "."})

#define NAMED(name, literal)                                                                                           \
    { (name), (literal), sizeof(literal) - 1 }
#define NPY_OF_SHAPE(shape, elements)                                                                                  \
    "\x93NUMPY\1\0\x3a\0{'descr': '<i4', 'fortran_order': False, 'shape': " shape "}\n" elements
#define TWO_IDS "\1\0\0\0\6\0\0\0"
#define ONE_WINDOW NPY_OF_SHAPE("(1, 2)", TWO_IDS)

static oq_status read_all(const oq_text_source *sources, size_t count, oq_corpus *corpus, oq_error *err) {
    return oq_corpus_read(sources, count, (oq_text_options){0}, HERE, TINY_VOCABULARY, corpus, err);
}

static oq_status read_bytes(const void *data, size_t size, oq_corpus *corpus, oq_error *err) {
    return read_all(&(oq_text_source){"sample", data, size}, 1, corpus, err);
}

enum { PACKED_ROOM = 128 };

static size_t gzip(const char *data, size_t size, uint8_t *packed) {
    z_stream stream = {
        .next_in = (const Bytef *)data, .avail_in = (uInt)size, .next_out = packed, .avail_out = PACKED_ROOM};
    require(deflateInit2(&stream, 6, Z_DEFLATED, 16 + MAX_WBITS, 8, Z_DEFAULT_STRATEGY) == Z_OK);
    require(deflate(&stream, Z_FINISH) == Z_STREAM_END);
    deflateEnd(&stream);
    return stream.total_out;
}

static void every_way_to_save_a_text_gives_the_same_ids(void **state) {
    (void)state;
    static const oq_text_source sources[] = {
        NAMED("plain.txt", "ab\nb"),
        NAMED("windows.TXT", "\357\273\277ab\r\nb"),
        NAMED("stray-nul.txt", "ab\nb-unknown\0"),
        NAMED("final-newlines.txt", "ab\nb\r\n\n"),
        NAMED("record.jsonl", "{\"prompt\": \"ab\", \"completion\": \"b\"}\n"),
        NAMED("record.csv", "text\r\n\"ab\r\nb\"\r\n"),
        NAMED("old-mac", "ab\rb"),
        NAMED("little.txt", "\377\376a\0b\0\r\0\n\0b\0"),
        NAMED("big.txt", "\376\377\0a\0b\0\n\0b"),
        NAMED("unpacked-by-a-browser.txt.gz", "ab\nb"),
    };
    write_tokenizer(TINY_MODEL ", " TEMPLATE(BOS_ITEM ", " TEXT_ITEM));
    for (size_t i = 0; i < OQ_COUNT(sources); i++) {
        oq_error err;
        oq_corpus corpus;
        scratch_write(sources[i].name, sources[i].data, sources[i].size);
        assert_ok(read_all(&(oq_text_source){.name = sources[i].name}, 1, &corpus, &err));
        assert_ids(corpus.ids, corpus.count, AB, LF, B);
        assert_int_equal(corpus.bos, BOS);
        assert_int_equal(corpus.window_length, 0);
        assert_int_equal(corpus.crc32, crc32(0, (const Bytef *)corpus.ids, 3 * sizeof(int32_t)));
        oq_corpus_free(&corpus);
    }
}

static void texts_are_joined_with_one_blank_line(void **state) {
    (void)state;
    static const oq_text_source sources[] = {NAMED("1", "a"), NAMED("2", "b\rb\r\n"), NAMED("3", "a\n\n"),
                                             NAMED("4", "b")};
    write_tokenizer(TINY_MODEL);
    oq_error err;
    oq_corpus corpus;
    assert_ok(read_all(sources, OQ_COUNT(sources), &corpus, &err));
    assert_ids(corpus.ids, corpus.count, A, LF, LF, B, CR, B, LF, LF, A, LF, LF, B);
    oq_corpus_free(&corpus);
}

static void reads_a_pipe(void **state) {
    (void)state;
    int ends[2];
    require(pipe(ends) == 0 && write(ends[1], "ab a", 4) == 4 && close(ends[1]) == 0);
    char path[32];
    snprintf(path, sizeof path, "/dev/fd/%d", ends[0]);
    write_tokenizer(TINY_MODEL);
    oq_error err;
    oq_corpus corpus;
    assert_ok(read_all(&(oq_text_source){.name = path}, 1, &corpus, &err));
    assert_ids(corpus.ids, corpus.count, AB, SPACE, A);
    oq_corpus_free(&corpus);
    close(ends[0]);
}

static void gzip_members_are_all_read_and_must_be_whole(void **state) {
    (void)state;
    uint8_t packed[2 * PACKED_ROOM] = {0};
    size_t first = gzip("b a", 3, packed), size = first + gzip("b\nb", 3, packed + first);
    write_tokenizer(TINY_MODEL);
    oq_error err;
    oq_corpus corpus;
    for (size_t padding = 0; padding < 3; padding++) {
        assert_ok(read_bytes(packed, size + padding, &corpus, &err));
        assert_ids(corpus.ids, corpus.count, B, SPACE, AB, LF, B);
        oq_corpus_free(&corpus);
    }
    packed[size] = '\n';
    assert_ok(read_bytes(packed, size + 1, &corpus, &err));
    oq_corpus_free(&corpus);
    packed[size + 1] = 'x';
    assert_refused(read_bytes(packed, size + 2, &corpus, &err), "sample has other data after");
    for (size_t cut = 2; cut < size; cut++)
        if (cut != first)
            assert_refused(read_bytes(packed, cut, &corpus, &err), "sample is a truncated gzip");
    packed[size - 5] ^= 1; /* in the checksum */
    assert_refused(read_bytes(packed, size, &corpus, &err), "sample is a damaged gzip");
}

static void npy_files_are_joined_without_a_tokenizer(void **state) {
    (void)state;
    uint8_t packed[PACKED_ROOM];
    oq_text_source sources[] = {NAMED("misnamed.json", NPY_OF_SHAPE("(2, 2)", "\2\0\0\0\3\0\0\0" TWO_IDS)),
                                {"ids.npy.gz", packed, gzip(ONE_WINDOW, sizeof ONE_WINDOW - 1, packed)}};
    oq_error err;
    oq_corpus corpus;
    assert_ok(read_all(sources, 2, &corpus, &err));
    assert_ids(corpus.ids, corpus.count, 2, 3, 1, 6, 1, 6);
    assert_int_equal(corpus.window_length, 2);
    assert_int_equal(corpus.bos, -1);
    oq_corpus_free(&corpus);
}

static void sources_must_agree(void **state) {
    (void)state;
    static const oq_text_source sources[] = {NAMED("short", NPY_OF_SHAPE("(2, 1)", TWO_IDS)), NAMED("long", ONE_WINDOW),
                                             NAMED("prose", "ab"), NAMED("ids", ONE_WINDOW)};
    oq_error err;
    oq_corpus corpus;
    assert_refused(read_all(sources, 0, &corpus, &err), "no text");
    assert_refused(read_all(sources, 2, &corpus, &err), "long has windows of 2 ids, but short has windows of 1");
    assert_refused(read_all(sources + 1, 2, &corpus, &err), "long holds token ids and prose holds text");
    assert_refused(read_all(sources + 2, 2, &corpus, &err), "ids holds token ids and prose holds text");
}

static void ids_must_be_in_the_vocabulary(void **state) {
    (void)state;
    static const oq_text_source windows = NAMED("ids", ONE_WINDOW), prose = NAMED("prose", "ab");
    oq_error err;
    oq_corpus corpus;
    assert_refused(oq_corpus_read(&windows, 1, (oq_text_options){0}, HERE, 6, &corpus, &err), "id 6 at [0, 1]");
    write_tokenizer(TINY_MODEL);
    assert_refused(oq_corpus_read(&prose, 1, (oq_text_options){0}, HERE, AB, &corpus, &err), "id 2, outside");
    write_tokenizer(TINY_MODEL ", " TEMPLATE(BOS_ITEM ", " TEXT_ITEM));
    assert_refused(oq_corpus_read(&prose, 1, (oq_text_options){0}, HERE, BOS, &corpus, &err), "id 6, outside");
}

static void refusals_name_the_file_and_the_cause(void **state) {
    (void)state;
    static const struct {
        oq_text_source source;
        oq_status status;
        const char *words;
    } cases[] = {
        {{.name = "absent.txt"}, OQ_ERR_INPUT, "cannot open"},
        {{.name = "./"}, OQ_ERR_INPUT, "is a directory"},
        {{.name = "/dev/zero"}, OQ_ERR_INPUT, "binary"},
        {NAMED("a.txt", ""), OQ_ERR_INPUT, "is empty"},
        {NAMED("a.txt", "\xef\xbb\xbf \r\n"), OQ_ERR_INPUT, "is empty"},
        {NAMED("a.txt", "a\0b\0"), OQ_ERR_INPUT, "UTF-16 without"},
        {NAMED("a.txt", "caf\xe9 "), OQ_ERR_INPUT, "at byte 3"},
        {NAMED("a.txt", "\377\376a\0\0\330b\0"), OQ_ERR_INPUT, "UTF-16 at byte 4"},
        {NAMED("a.txt", "\376\377\0a\0"), OQ_ERR_INPUT, "UTF-16 at byte 4"},
        {NAMED("a.txt", "xyz"), OQ_ERR_INPUT, "knows none"},
        {NAMED("a.txt", "version https://git-lfs.github.com/spec/v1\n"), OQ_ERR_INPUT, "git lfs pull"},
        {NAMED("a.txt", "PAR1\x15\4"), OQ_ERR_UNSUPPORTED, "Parquet"},
        {NAMED("a.txt", "ARROW1\0\0"), OQ_ERR_UNSUPPORTED, "Arrow"},
        {NAMED("a.txt", "\xff\xff\xff\xff"), OQ_ERR_UNSUPPORTED, "Arrow"},
        {NAMED("a.npz", "PK\3\4"), OQ_ERR_UNSUPPORTED, "numpy.save"},
        {NAMED("a.txt.xz", "\3757zXZ\0"), OQ_ERR_UNSUPPORTED, "unpack"},
        {NAMED("a.JSONL.GZ", "PAR1\x15\4"), OQ_ERR_UNSUPPORTED, "from_parquet(path).to_json('calib.jsonl')"},
        {NAMED("a.arrow", "a"), OQ_ERR_UNSUPPORTED, "from_file(path).to_json('calib.jsonl')"},
        {NAMED("a.csv", "\1\0\0\0"), OQ_ERR_INPUT, "binary"},
        {NAMED("a.npy", "1 2 3"), OQ_ERR_INPUT, "not a NumPy file"},
        {NAMED("a.npy", "\x93NUMPY\4\0\0\0\0\0"), OQ_ERR_UNSUPPORTED, "version 4"},
        {NAMED("a.npy", NPY_OF_SHAPE("(2, 2)", TWO_IDS)), OQ_ERR_INPUT, "truncated"},
        {NAMED("a.npy", NPY_OF_SHAPE("(1, 1)", TWO_IDS)), OQ_ERR_INPUT, "more data"},
    };
    write_tokenizer(TINY_MODEL);
    for (size_t i = 0; i < OQ_COUNT(cases); i++) {
        oq_error err;
        oq_corpus corpus;
        oq_status status;
        assert_refused(status = read_all(&cases[i].source, 1, &corpus, &err), cases[i].words);
        assert_int_equal(status, cases[i].status);
        require(strstr(err.message, cases[i].source.name) && !corpus.ids);
    }
}

static void a_damaged_npy_is_refused_or_stays_in_range(void **state) {
    (void)state;
    oq_error err;
    oq_corpus corpus;
    for (size_t cut = 6; cut < sizeof ONE_WINDOW - 1; cut++)
        assert_refused(read_bytes(ONE_WINDOW, cut, &corpus, &err), "truncated");
    uint64_t seed = 1;
    for (int round = 0; round < 5000; round++) {
        static const char replacements[] = "0123456789(),:' <>\xff\2";
        char file[] = ONE_WINDOW;
        for (int change = 0; change < 2; change++) {
            size_t at = 6 + random_below(&seed, sizeof file - 7);
            file[at] = replacements[random_below(&seed, sizeof replacements)];
        }
        if (read_bytes(file, sizeof file - 1, &corpus, &err) != OQ_OK) {
            require(strstr(err.message, "sample "));
            continue;
        }
        require(corpus.count == 2 && (uint32_t)corpus.ids[0] < TINY_VOCABULARY &&
                (uint32_t)corpus.ids[1] < TINY_VOCABULARY);
        oq_corpus_free(&corpus);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(every_way_to_save_a_text_gives_the_same_ids),
        scratch_test(texts_are_joined_with_one_blank_line),
        scratch_test(reads_a_pipe),
        scratch_test(gzip_members_are_all_read_and_must_be_whole),
        scratch_test(npy_files_are_joined_without_a_tokenizer),
        scratch_test(sources_must_agree),
        scratch_test(ids_must_be_in_the_vocabulary),
        scratch_test(refusals_name_the_file_and_the_cause),
        scratch_test(a_damaged_npy_is_refused_or_stays_in_range),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
