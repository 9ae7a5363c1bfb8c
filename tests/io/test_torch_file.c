/* The reader of pytorch_model.bin on odd and damaged files. */
#include <stdio.h>

#include "kernels/philox.h"
#include "lib/io/pickle.h"
#include "lib/io/tensor_set.h"
#include "lib/io/zip.h"
#include "tests/io/torch_samples.h"
#include "tests/support/scratch.h"

#define FILE_NAME "pytorch_model.bin"
#define ONE_ENTRY(value) SAMPLE("\x80\2}U\1w" value "s.")
#define TWO_TO_THE_62 "\x8a\10\0\0\0\0\0\0\0\x40"

// clang-format off
#define EVERY_KIND_OF_VIEW SAMPLE(                                                                                     \
    "\x80\4\x8c\13collections\x94\x8c\13OrderedDict\x94\x93)R("                                                        \
    "U\4rows" VIEW_OF(STORAGE "q\2", "K\4", "K\2K\3", "K\3K\1")                                                        \
    "U\7columns" VIEW_OF("h\2", "K\1", "K\3K\2", "K\1K\3")                                                             \
    "U\10permuted" VIEW_OF("h\2", "K\0", "K\2K\2K\2", "K\1K\14K\4")                                                    \
    "U\10repeated" VIEW_OF("h\2", "K\5", "K\3", "K\0")                                                                 \
    "U\7one row" VIEW_OF("h\2", "K\26", "K\1K\2", "K\0K\1")                                                            \
    "U\4none" VIEW_OF("h\2", "K\77", "K\0K\2", "K\1K\7")                                                               \
    "U\6scalar" "ctorch._utils\n_rebuild_parameter\n" VIEW_OF("h\2", "K\27", "", "") "\x88}\x87R"                      \
    "u}U\11_metadata](NG12345678J\xff\xff\xff\xffM\1\1esb.")
// clang-format on

/* Not scratch_write, which would wait for the disk thousands of times. */
static oq_status open_sample(const sample *file, oq_tensor_set *set, oq_error *err) {
    remove(FILE_NAME);
    FILE *stream = fopen(FILE_NAME, "w");
    require(stream && fwrite(file->data, 1, file->size, stream) == file->size && fclose(stream) == 0);
    return oq_tensor_set_open_directory(set, ".", err);
}

static oq_status try_file(sample file, oq_error *err) {
    oq_tensor_set set = {0};
    oq_status status = open_sample(&file, &set, err);
    oq_tensor_set_free(&set);
    return status;
}

static bool lies_in(const oq_mapped_file *file, const uint8_t *data, size_t size) {
    uintptr_t offset = (uintptr_t)data - (uintptr_t)file->data;
    return offset <= file->size && size <= file->size - offset;
}

static void views_are_row_major_and_outlive_their_pages(void **state) {
    (void)state;
    static const struct {
        const char *name;
        oq_shape shape;
        bool in_place;
        int16_t values[8];
    } expected[] = {
        {"rows", {2, {2, 3}}, true, {4, 5, 6, 7, 8, 9}},
        {"columns", {2, {3, 2}}, false, {1, 4, 2, 5, 3, 6}},
        {"permuted", {3, {2, 2, 2}}, false, {0, 4, 12, 16, 1, 5, 13, 17}},
        {"repeated", {1, {3}}, false, {5, 5, 5}},
        {"one row", {2, {1, 2}}, true, {22, 23}},
        {"none", {2, {0, 2}}, true, {0}},
        {"scalar", {0}, true, {23}},
    };
    for (sample_form form = 0; form < FORMS; form++) {
        oq_error err;
        oq_tensor_set set = {0};
        sample file = sample_file(form, EVERY_KIND_OF_VIEW);
        assert_ok(open_sample(&file, &set, &err));
        assert_int_equal(set.count, OQ_COUNT(expected));
        for (size_t i = 0; i < OQ_COUNT(expected); i++) {
            const oq_tensor *tensor = oq_tensor_set_find(&set, expected[i].name);
            require(tensor && strcmp(tensor->dtype, "I16") == 0 && oq_shape_equal(tensor->shape, expected[i].shape));
            require(tensor->bytes == oq_shape_count(tensor->shape) * sizeof(int16_t));
            require(lies_in(&set.shards->mapping, tensor->data, tensor->bytes) == expected[i].in_place);
            oq_release_pages(tensor->data, tensor->bytes);
            assert_memory_equal(tensor->data, expected[i].values, tensor->bytes);
        }
        oq_tensor_set_free(&set);
    }
}

static void only_non_contiguous_tensors_need_a_temporary_directory(void **state) {
    (void)state;
    oq_error err;
    const char *setting = getenv("TMPDIR");
    oq_path before;
    assert_ok(oq_path_format(&before, &err, "%s", setting ? setting : ""));
    setenv("TMPDIR", "absent", 1);
    oq_status contiguous = try_file(sample_file(FORM_ZIP, ONE_ENTRY(VIEW("K\0", "K\2", "K\1"))), &err);
    oq_status strided = try_file(sample_file(FORM_ZIP, ONE_ENTRY(VIEW("K\0", "K\2", "K\2"))), &err);
    require((setting ? setenv("TMPDIR", before.text, 1) : unsetenv("TMPDIR")) == 0);
    require(contiguous == OQ_OK && strided == OQ_ERR_IO && strstr(err.message, "TMPDIR"));
}

static void bad_pickles_are_refused_by_cause(void **state) {
    (void)state;
    const struct {
        sample pickle;
        const char *words;
    } cases[] = {
        {ONE_ENTRY("cmath\nsqrt\nK\4\x85R"), "names math.sqrt;"},
        {ONE_ENTRY("\x8c\4math\x8c\3e\0\n\x93"), "names math.e??;"},
        {ONE_ENTRY("(imath\nsqrt\n"), "opcode INST"},
        {ONE_ENTRY("\x82\1"), "opcode EXT1"},
        {ONE_ENTRY("\xff"), "0xff, is no opcode"},
        {SAMPLE("\x80\6}."), "protocol 6"},
        {ONE_ENTRY("h\7"), "misplaced BINGET"},
        {ONE_ENTRY("Nr\xff\xff\xff\x7f"), "misplaced LONG_BINPUT"},
        {ONE_ENTRY("(N\x86"), "misplaced TUPLE2"},
        {ONE_ENTRY("Nt"), "misplaced TUPLE"},
        {ONE_ENTRY("}(Nu"), "misplaced SETITEMS"},
        {ONE_ENTRY("N)R"), "misplaced REDUCE"},
        {ONE_ENTRY("X\xff\xff\xff\xff"), "truncated within its pickle"},
        {ONE_ENTRY(VIEW("K\27", "K\2", "K\1")), "reaches outside"},
        {ONE_ENTRY(VIEW("K\0", "K\5", TWO_TO_THE_62)), "reaches outside"},
        {ONE_ENTRY(VIEW(TWO_TO_THE_62, "", "")), "reaches outside"},
        {ONE_ENTRY(VIEW("K\1", "K\2", "J\xff\xff\xff\xff")), "no valid storage, shape and strides"},
        {ONE_ENTRY(VIEW("K\0", "K\2K\2", "K\1")), "no valid storage, shape and strides"},
        {ONE_ENTRY(VIEW("K\0", "K\1K\1K\1K\1K\1K\1K\1K\1K\1", "K\1K\1K\1K\1K\1K\1K\1K\1K\1")), "no valid storage"},
        {ONE_ENTRY(VIEW("K\0", "J\0\0\0\1", "K\0")), "repeat its data"},
        {ONE_ENTRY(VIEW("K\0", TWO_TO_THE_62 "K\4", "K\0K\0")), "repeat its data"},
        {ONE_ENTRY(VIEW_OF(STORAGE_OF("Short", "0", "\31"), "K\0", "", "")), "has the wrong size"},
        {ONE_ENTRY(VIEW("K\0", "", "") "sU\1x" VIEW_OF(STORAGE_OF("Short", "1", "\30"), "K\0", "", "")), "is missing"},
        {ONE_ENTRY(VIEW("K\0", "", "") "sU\1w" VIEW("K\1", "", "")), "tensor w twice"},
        {ONE_ENTRY(VIEW("K\0", "", "") "sU\2x\n" VIEW("K\1", "", "")), "not a tensor's name"},
        {ONE_ENTRY(VIEW("K\0", "", "") "Nb"), "\"w\" is not a plain tensor"},
        {ONE_ENTRY("]q\1(h\1" STORAGE "e"), "\"w\" is not a plain tensor"}, /* a list that holds itself */
        {SAMPLE("\x80\2" VIEW("K\0", "", "") "."), "no dictionary"},
    };
    oq_error err;
    for (sample_form form = 0; form < FORMS; form++)
        for (size_t i = 0; i < OQ_COUNT(cases); i++)
            assert_refused(try_file(sample_file(form, cases[i].pickle), &err), cases[i].words);
}

static sample with_change(sample_form form, const char *landmark, size_t distance, uint8_t byte) {
    sample file = sample_file(form, EVERY_KIND_OF_VIEW);
    uint8_t *found = memmem(file.data, file.size, landmark, strlen(landmark));
    require(found);
    found[distance] = byte;
    return file;
}

static void bad_containers_are_refused_by_cause(void **state) {
    (void)state;
    oq_error err;
    assert_refused(try_file(with_change(FORM_ZIP, "PK\1\2", 8, 1), &err), "an encrypted zip");
    assert_refused(try_file(with_change(FORM_ZIP, "PK\1\2", 10, 8), &err), "a compressed zip");
    assert_refused(try_file(with_change(FORM_ZIP, "PK\1\2", 16, 1), &err), "wrong checksum");
    assert_refused(try_file(with_change(FORM_ZIP, "PK\1\2", 42, 1), &err), "zip directory does not fit");
    assert_refused(try_file(with_change(FORM_ZIP64, "PK\6\6", 39, 0x80), &err), "zip directory does not fit");
    assert_refused(try_file(with_change(FORM_LEGACY, "little_endian", 13, 0x89), &err), "big-endian");
    assert_refused(try_file(with_change(FORM_LEGACY, "\x8a", 2, 0), &err), "not a file that torch.save wrote");
    assert_refused(try_file(SAMPLE("<!DOCTYPE html>"), &err), "not a file that torch.save wrote");
}

static int any_global(const char *name) {
    (void)name;
    return 0;
}

static void deep_nesting_is_harmless_and_an_endless_pickle_is_refused(void **state) {
    (void)state;
    const size_t depth = 200000, size = 5000000;
    uint8_t *bytes = malloc(size);
    require(bytes);
    memset(bytes, 0x85, depth); /* TUPLE1 */
    bytes[0] = 'N';
    bytes[depth] = '.';
    oq_error err;
    oq_pickle pickle = {0};
    assert_ok(oq_pickle_read(&pickle, bytes, size, any_global, "file", &err));
    assert_int_equal(pickle.values.count, depth);
    oq_pickle_free(&pickle);
    memset(bytes, '(', size);
    assert_refused(oq_pickle_read(&pickle, bytes, size, any_global, "file", &err), "opcodes");
    oq_pickle_free(&pickle);
    free(bytes);
}

static void a_file_cut_anywhere_is_called_truncated(void **state) {
    (void)state;
    oq_error err;
    for (sample_form form = 0; form < FORMS; form++)
        for (sample file = sample_file(form, ONE_ENTRY(VIEW("K\0", "K\2", "K\1"))); file.size-- > 0;)
            assert_refused(try_file(file, &err), "truncated");
}

/* Changes, drops or repeats a few bytes. */
static sample mutated(sample file, uint64_t seed) {
    static const uint8_t telling[] = "\0\1\x7f\x80\xff(t)RQbsueah\x85\x8a\x93.";
    for (uint64_t change = 0; change <= seed % 3; change++) {
        size_t at = oq_philox_word(seed, 2 * change) % (file.size - 1);
        uint32_t choice = oq_philox_word(seed, 2 * change + 1), byte = choice >> 8;
        if (choice % 8 == 0)
            memmove(file.data + at, file.data + at + 1, --file.size - at);
        else if (choice % 8 == 1)
            memmove(file.data + at + 1, file.data + at, file.size++ - at);
        else
            file.data[at] = choice % 2 ? (uint8_t)byte : telling[byte % (sizeof telling - 1)];
    }
    return file;
}

static void a_mutated_file_is_refused_or_stays_in_bounds(void **state) {
    (void)state;
    const size_t trials = 3000;
    size_t refusals = 0;
    for (uint64_t seed = 0; seed < trials; seed++) {
        oq_error err;
        oq_tensor_set set = {0};
        sample file = mutated(sample_file(seed / 3 % FORMS, EVERY_KIND_OF_VIEW), seed);
        oq_status status = open_sample(&file, &set, &err);
        require(status == OQ_OK ||
                ((status == OQ_ERR_INPUT || status == OQ_ERR_UNSUPPORTED) && strstr(err.message, FILE_NAME)));
        refusals += status != OQ_OK;
        for (const oq_tensor *t = set.tensors; status == OQ_OK && t < set.tensors + set.count; t++) {
            require(t->bytes == oq_shape_count(t->shape) * oq_dtype_bits(t->dtype) / 8);
            require(lies_in(&set.shards->mapping, t->data, t->bytes) ||
                    lies_in(&set.shards->copies, t->data, t->bytes));
        }
        oq_tensor_set_free(&set);
    }
    require(refusals > trials / 2 && refusals < trials);
}

/* The sanitizers see a read past the end of an allocation, but not past the end of a mapped file. */
static oq_mapped_file on_heap(sample file) {
    uint8_t *copy = malloc(file.size);
    require(copy);
    return (oq_mapped_file){memcpy(copy, file.data, file.size), file.size};
}

static void the_parsers_read_nothing_past_their_input(void **state) {
    (void)state;
    for (uint64_t seed = 0; seed < 10000; seed++) {
        oq_error err;
        oq_pickle pickle = {0};
        oq_mapped_file file = on_heap(mutated(EVERY_KIND_OF_VIEW, seed));
        if (oq_pickle_read(&pickle, file.data, file.size, any_global, "file", &err) == OQ_OK)
            require(pickle.root && pickle.length <= file.size);
        oq_pickle_free(&pickle);
        free((void *)file.data);

        oq_zip_entry *entries;
        size_t count;
        file = on_heap(mutated(sample_file(seed % 2 ? FORM_ZIP : FORM_ZIP64, SAMPLE("}.")), seed));
        if (oq_zip_list(&file, "file", &entries, &count, &err) == OQ_OK)
            for (size_t i = 0; i < count; i++)
                require(lies_in(&file, entries[i].data, entries[i].size));
        free(entries);
        free((void *)file.data);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(views_are_row_major_and_outlive_their_pages),
        scratch_test(only_non_contiguous_tensors_need_a_temporary_directory),
        scratch_test(bad_pickles_are_refused_by_cause),
        scratch_test(bad_containers_are_refused_by_cause),
        cmocka_unit_test(deep_nesting_is_harmless_and_an_endless_pickle_is_refused),
        scratch_test(a_file_cut_anywhere_is_called_truncated),
        scratch_test(a_mutated_file_is_refused_or_stays_in_bounds),
        cmocka_unit_test(the_parsers_read_nothing_past_their_input),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
