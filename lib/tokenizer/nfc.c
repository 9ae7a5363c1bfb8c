/* utf8proc decomposes and composes. Marks are ordered here, because its own sort is quadratic in a run of them. */
#include "lib/tokenizer/nfc.h"

#include <stdint.h>
#include <stdlib.h>
#include <utf8proc.h>

enum { LONGEST_DECOMPOSITION = 4, CODE_BITS = 21, CLASS_SHIFT = 56 };

static const utf8proc_option_t form_c = UTF8PROC_STABLE | UTF8PROC_COMPOSE;

static int combining_class(int32_t code) {
    return utf8proc_get_property(code)->combining_class;
}

static int compare_keys(const void *a, const void *b) {
    uint64_t left = *(const uint64_t *)a, right = *(const uint64_t *)b;
    return (left > right) - (left < right);
}

/* A stable sort by combining class: each key is the class, then the position, then the mark itself. */
static oq_status sort_marks(int32_t *marks, size_t count, oq_error *err) {
    uint64_t *keys = calloc(count, sizeof *keys);
    if (!keys)
        return OQ_NO_MEMORY(err);
    for (size_t i = 0; i < count; i++)
        keys[i] = (uint64_t)combining_class(marks[i]) << CLASS_SHIFT | (uint64_t)i << CODE_BITS | (uint64_t)marks[i];
    qsort(keys, count, sizeof *keys, compare_keys);
    for (size_t i = 0; i < count; i++)
        marks[i] = (int32_t)(keys[i] & ((1U << CODE_BITS) - 1));
    free(keys);
    return OQ_OK;
}

static oq_status order_marks(int32_t *codes, size_t count, oq_error *err) {
    for (size_t start = 0, end = 0; start < count; start = ++end) {
        while (end < count && combining_class(codes[end]))
            end++;
        if (end - start > 1)
            OQ_TRY(sort_marks(codes + start, end - start, err));
    }
    return OQ_OK;
}

static oq_status decompose(oq_span text, oq_buffer *codes, oq_error *err) {
    codes->size = 0;
    for (size_t at = 0; at < text.size; at = oq_next_character(text, at)) {
        int32_t code, parts[LONGEST_DECOMPOSITION];
        int unused = 0;
        utf8proc_iterate((const uint8_t *)text.data + at, (utf8proc_ssize_t)(text.size - at), &code);
        utf8proc_ssize_t count = utf8proc_decompose_char(code, parts, LONGEST_DECOMPOSITION, form_c, &unused);
        if (count < 1 || count > LONGEST_DECOMPOSITION)
            return OQ_FAIL(err, OQ_ERR_INPUT, "cannot normalize U+%04X; remove it from the text", (unsigned)code);
        OQ_TRY(oq_buffer_append(codes, parts, (size_t)count * sizeof *parts, err));
    }
    return OQ_OK;
}

static oq_status append_composed(oq_buffer *out, oq_span text, oq_buffer *scratch, oq_error *err) {
    OQ_TRY(decompose(text, scratch, err));
    int32_t *codes = (int32_t *)scratch->data;
    size_t count = scratch->size / sizeof *codes;
    OQ_TRY(order_marks(codes, count, err));
    OQ_TRY(oq_buffer_reserve(out, 4 * count, err));
    utf8proc_ssize_t composed = utf8proc_normalize_utf32(codes, (utf8proc_ssize_t)count, form_c);
    for (utf8proc_ssize_t i = 0; i < composed; i++)
        out->size += (size_t)utf8proc_encode_char(codes[i], (uint8_t *)out->data + out->size);
    return OQ_OK;
}

/* Nothing before such a character combines with it or with what follows. U+11A7 is listed because some versions of
 * utf8proc drop it after a Hangul syllable. */
static bool starts_segment(oq_span rest) {
    return (uint8_t)rest.data[0] < 0x80 || oq_span_starts_with(rest, OQ_SPAN("\u11a7"));
}

oq_status oq_append_nfc(oq_buffer *out, oq_span text, oq_error *err) {
    oq_buffer scratch = {0};
    oq_status status = OQ_OK;
    for (size_t start = 0, end = 1; start < text.size && status == OQ_OK; start = end++) {
        while (end < text.size && !starts_segment(oq_span_slice(text, end, text.size)))
            end++;
        status = end - start == 1 ? oq_buffer_append(out, text.data + start, 1, err)
                                  : append_composed(out, oq_span_slice(text, start, end), &scratch, err);
    }
    oq_buffer_free(&scratch);
    return status;
}
