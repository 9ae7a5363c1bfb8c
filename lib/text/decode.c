#include "lib/text/decode.h"

#include <stdlib.h>
#include <utf8proc.h>

#include "lib/io/unicode.h"

typedef struct {
    bool byte_level, byte_fallback;
    oq_span space_mark;   /* empty if spaces stand for themselves */
    oq_span *own, *added; /* the text of each id, in the vocabulary and among the added tokens */
    size_t n_ids;
    oq_buffer bytes;
} decoder;

static void learn_stages(decoder *d, const oq_stages *stages) {
    for (size_t i = 0; i < stages->count; i++) {
        oq_stage_settings stage = oq_stages_settings(stages, i);
        d->byte_level |= stage.kind == OQ_STAGE_SPELL_BYTES;
        if (stage.kind == OQ_STAGE_REPLACE && oq_span_equal(stage.pattern, OQ_SPAN(" ")))
            d->space_mark = stage.content;
    }
}

/* A token with a character that stands for no byte is taken as it is. */
static oq_status unspell_bytes(oq_span token, oq_buffer *bytes, oq_error *err) {
    size_t start = bytes->size;
    OQ_TRY(oq_buffer_reserve(bytes, token.size, err));
    for (size_t at = 0; at < token.size;) {
        int32_t code;
        utf8proc_ssize_t size = utf8proc_iterate((const uint8_t *)token.data + at, (ssize_t)(token.size - at), &code);
        int byte = size > 0 ? oq_byte_for_character((unsigned)code) : -1;
        if (byte < 0) {
            bytes->size = start;
            return oq_buffer_append(bytes, token.data, token.size, err);
        }
        bytes->data[bytes->size++] = (char)byte;
        at += (size_t)size;
    }
    return OQ_OK;
}

static oq_status unmark_spaces(oq_span token, oq_span mark, oq_buffer *bytes, oq_error *err) {
    for (size_t at = 0; at < token.size;) {
        bool is_mark = mark.size && oq_span_starts_with(oq_span_slice(token, at, token.size), mark);
        OQ_TRY(oq_buffer_append(bytes, is_mark ? " " : token.data + at, 1, err));
        at += is_mark ? mark.size : 1;
    }
    return OQ_OK;
}

static oq_status add_token(decoder *d, size_t id, oq_error *err) {
    bool is_added = d->added[id].size;
    oq_span token = is_added ? d->added[id] : d->own[id];
    if (d->byte_fallback && oq_is_byte_token(token)) {
        uint8_t byte = (uint8_t)strtoul(token.data + strlen("<0x"), NULL, 16);
        return oq_buffer_append(&d->bytes, &byte, 1, err);
    }
    return d->byte_level && !is_added ? unspell_bytes(token, &d->bytes, err)
                                      : unmark_spaces(token, d->space_mark, &d->bytes, err);
}

/* How many bytes one U+FFFD stands for: as Unicode advises, all that could have been the start of a character. */
static size_t broken_size(const char *bytes, size_t left) {
    size_t size = 1;
    for (; size < 3 && size < left; size++) {
        char completed[4] = "\x80\x80\x80\x80";
        memcpy(completed, bytes, size + 1);
        if (oq_valid_utf8_prefix(completed, sizeof completed) <= size)
            break;
    }
    return size;
}

static oq_status append_as_utf8(const oq_buffer *bytes, oq_buffer *text, oq_error *err) {
    for (size_t at = 0; at < bytes->size;) {
        size_t left = bytes->size - at, valid = oq_valid_utf8_prefix(bytes->data + at, left);
        oq_span part = valid ? (oq_span){bytes->data + at, valid} : OQ_SPAN("\ufffd");
        OQ_TRY(oq_buffer_append(text, part.data, part.size, err));
        at += valid ? valid : broken_size(bytes->data + at, left);
    }
    return OQ_OK;
}

oq_status oq_decode_ids(const oq_tokenizer_parts *parts, const int32_t *ids, size_t count, oq_buffer *text,
                        oq_error *err) {
    decoder d = {.byte_fallback = oq_bpe_options_of(parts->bpe).byte_fallback, .n_ids = 1};
    learn_stages(&d, &parts->normalizer);
    learn_stages(&d, &parts->pre_tokenizer);
    for (size_t i = 0; i < count; i++)
        if (ids[i] >= 0 && (size_t)ids[i] >= d.n_ids)
            d.n_ids = (size_t)ids[i] + 1;
    d.own = calloc(2 * d.n_ids, sizeof *d.own);
    if (!d.own)
        return OQ_NO_MEMORY(err);
    d.added = d.own + d.n_ids;
    oq_vocabulary_list(&parts->vocabulary, d.own, d.n_ids);
    oq_vocabulary_list(&parts->added, d.added, d.n_ids);
    oq_status status = OQ_OK;
    for (size_t i = 0; i < count && status == OQ_OK; i++)
        if (ids[i] >= 0)
            status = add_token(&d, (size_t)ids[i], err);
    if (status == OQ_OK)
        status = append_as_utf8(&d.bytes, text, err);
    oq_buffer_free(&d.bytes);
    free(d.own);
    return status;
}
