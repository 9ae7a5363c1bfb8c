#include "lib/tokenizer/tokenizer.h"

#include <stdlib.h>
#include <utf8proc.h>

#include "lib/io/gguf.h"
#include "lib/io/unicode.h"
#include "lib/tokenizer/readers.h"

#define USE_IDS "token ids in a .npy file, shaped [windows, length], work without a tokenizer"

struct oq_tokenizer {
    oq_path path;
    oq_tokenizer_parts parts;
};

static const char *const other_formats[][2] = {{"vocab.txt", "WordPiece"},
                                               {"spiece.model", "SentencePiece, usually Unigram"},
                                               {"sentencepiece.bpe.model", "SentencePiece with shifted ids"},
                                               {"tekken.json", "Mistral's own format"},
                                               {"qwen.tiktoken", "tiktoken"},
                                               {"tiktoken.model", "tiktoken"}};

static oq_status refuse_missing(const char *directory, oq_error *err) {
    for (size_t i = 0; i < OQ_COUNT(other_formats); i++)
        if (oq_directory_has(directory, other_formats[i][0]))
            return OQ_FAIL(err, OQ_ERR_UNSUPPORTED,
                           "%s has no tokenizer.json, and %s (%s) is not supported; copy a tokenizer.json from the "
                           "original model, if it has one",
                           directory, other_formats[i][0], other_formats[i][1]);
    bool vocab = oq_directory_has(directory, "vocab.json"), merges = oq_directory_has(directory, "merges.txt");
    return OQ_FAIL(err, OQ_ERR_INPUT, "%s has %s; copy it from the original model; " USE_IDS, directory,
                   vocab    ? "vocab.json but no merges.txt"
                   : merges ? "merges.txt but no vocab.json"
                            : "no tokenizer.json, nor an older kind of tokenizer");
}

static oq_status read_files(oq_tokenizer_source source, oq_tokenizer_parts *parts, oq_path *path, oq_error *err) {
    parts->bos = OQ_NO_TOKEN;
    OQ_TRY(oq_path_join(path, source.path, "tokenizer.json", err));
    if (oq_is_file(path->text))
        return oq_read_tokenizer_json(source, parts, err);
    OQ_TRY(oq_path_join(path, source.path, "vocab.json", err));
    if (oq_is_file(path->text) && oq_directory_has(source.path, "merges.txt"))
        return oq_read_vocab_and_merges(source, parts, err);
    OQ_TRY(oq_path_join(path, source.path, "tokenizer.model", err));
    if (oq_is_file(path->text))
        return oq_read_tokenizer_model(source, parts, err);
    if (oq_find_gguf(source.path, path))
        return oq_read_gguf_tokenizer(path->text, parts, err);
    return refuse_missing(source.path, err);
}

oq_status oq_read_tokenizer(oq_tokenizer_source source, oq_tokenizer_parts *parts, oq_path *path, oq_error *err) {
    OQ_TRY(read_files(source, parts, path, err));
    const oq_vocabulary *lists[] = {&parts->added, &parts->vocabulary};
    for (size_t i = 0; source.traits.needed_bos && parts->bos == OQ_NO_TOKEN && i < OQ_COUNT(lists); i++)
        parts->bos = oq_vocabulary_find(lists[i], oq_span_of(source.traits.needed_bos));
    return OQ_OK;
}

bool oq_has_tokenizer_files(const char *directory) {
    static const char *const names[] = {"tokenizer.json", "vocab.json", "merges.txt", "tokenizer.model"};
    bool found = false;
    for (size_t i = 0; i < OQ_COUNT(names); i++)
        found |= oq_directory_has(directory, names[i]);
    for (size_t i = 0; i < OQ_COUNT(other_formats); i++)
        found |= oq_directory_has(directory, other_formats[i][0]);
    return found;
}

oq_status oq_tokenizer_open(oq_tokenizer_source source, oq_tokenizer **tokenizer, oq_error *err) {
    *tokenizer = calloc(1, sizeof **tokenizer);
    if (!*tokenizer)
        return OQ_NO_MEMORY(err);
    oq_status status = oq_read_tokenizer(source, &(*tokenizer)->parts, &(*tokenizer)->path, err);
    if (status == OQ_ERR_UNSUPPORTED)
        oq_set_message(err, "%s; " USE_IDS, err->message);
    if (status != OQ_OK) {
        oq_tokenizer_close(*tokenizer);
        *tokenizer = NULL;
    }
    return status;
}

void oq_tokenizer_close(oq_tokenizer *tokenizer) {
    if (!tokenizer)
        return;
    oq_tokenizer_parts_free(&tokenizer->parts);
    free(tokenizer);
}

int32_t oq_tokenizer_bos(const oq_tokenizer *tokenizer) {
    return tokenizer->parts.bos;
}

/* Each step below hands its pieces to the one above it. */
typedef struct {
    oq_tokenizer_parts *parts;
    oq_buffer ids;
} encoding;

static oq_status merge_word(void *context, oq_piece piece, oq_error *err) {
    encoding *e = context;
    return oq_bpe_encode(e->parts->bpe, piece.text, &e->ids, err);
}

static oq_status pre_tokenize(void *context, oq_piece piece, oq_error *err) {
    encoding *e = context;
    return oq_stages_run(&e->parts->pre_tokenizer, piece, merge_word, e, err);
}

static oq_status cut_normalized_tokens(void *context, oq_piece piece, oq_error *err) {
    encoding *e = context;
    return oq_added_tokens_cut(&e->parts->normalized_tokens, piece, &e->ids, pre_tokenize, e, err);
}

static oq_status normalize(void *context, oq_piece piece, oq_error *err) {
    encoding *e = context;
    return oq_stages_run(&e->parts->normalizer, piece, cut_normalized_tokens, e, err);
}

oq_status oq_tokenizer_encode(oq_tokenizer *tokenizer, const char *text, size_t length, int32_t **ids, size_t *count,
                              oq_error *err) {
    *ids = NULL;
    *count = 0;
    size_t valid = oq_valid_utf8_prefix(text, length);
    if (valid != length)
        return OQ_FAIL(err, OQ_ERR_INPUT, "the text is not valid UTF-8 at byte %zu; convert it to UTF-8", valid);
    encoding e = {.parts = &tokenizer->parts};
    oq_piece whole = {{text, length}, true};
    oq_status status = oq_added_tokens_cut(&e.parts->raw_tokens, whole, &e.ids, normalize, &e, err);
    if (status == OQ_ERR_UNSUPPORTED)
        oq_set_message(err, "%s: %s; " USE_IDS, tokenizer->path.text, err->message);
    if (status != OQ_OK) {
        oq_buffer_free(&e.ids);
        return status;
    }
    *ids = (int32_t *)e.ids.data;
    *count = e.ids.size / sizeof **ids;
    return OQ_OK;
}

/* Decoding undoes the stages that encode, since only tokenizer.json has a decoder of its own. */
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

static oq_status decode_ids(const oq_tokenizer_parts *parts, const int32_t *ids, size_t count, oq_buffer *text,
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

oq_status oq_tokenizer_decode(const oq_tokenizer *tokenizer, const int32_t *ids, size_t count, char **text,
                              size_t *length, oq_error *err) {
    oq_buffer decoded = {0};
    oq_status status = decode_ids(&tokenizer->parts, ids, count, &decoded, err);
    *length = decoded.size;
    if (status == OQ_OK)
        status = oq_buffer_append(&decoded, "", 1, err);
    if (status != OQ_OK)
        oq_buffer_free(&decoded);
    *text = decoded.data;
    return status;
}
