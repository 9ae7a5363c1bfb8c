#include "lib/text/tokenizer.h"

#include <stdlib.h>

#include "lib/io/files.h"
#include "lib/io/unicode.h"
#include "lib/text/tokenizer_parts.h"

#define USE_IDS "token ids in a .npy file, shaped [windows, length], work without a tokenizer"

struct oq_tokenizer {
    oq_path path;
    oq_tokenizer_parts parts;
};

static oq_status refuse_missing(const char *directory, oq_error *err) {
    static const char *const other_formats[][2] = {{"vocab.txt", "WordPiece"},
                                                   {"spiece.model", "SentencePiece, usually Unigram"},
                                                   {"sentencepiece.bpe.model", "SentencePiece with shifted ids"},
                                                   {"tekken.json", "Mistral's own format"},
                                                   {"qwen.tiktoken", "tiktoken"}};
    for (size_t i = 0; i < OQ_COUNT(other_formats); i++)
        if (oq_directory_has(directory, other_formats[i][0]))
            return OQ_FAIL(err, OQ_ERR_UNSUPPORTED,
                           "%s has no tokenizer.json, and %s (%s) is not supported; copy a tokenizer.json from the "
                           "original model",
                           directory, other_formats[i][0], other_formats[i][1]);
    bool vocab = oq_directory_has(directory, "vocab.json"), merges = oq_directory_has(directory, "merges.txt");
    return OQ_FAIL(err, OQ_ERR_INPUT, "%s has %s; copy it from the original model; " USE_IDS, directory,
                   vocab    ? "vocab.json but no merges.txt"
                   : merges ? "merges.txt but no vocab.json"
                            : "no tokenizer.json, nor an older kind of tokenizer");
}

static oq_status read_first_format(const char *directory, oq_tokenizer *tokenizer, oq_error *err) {
    OQ_TRY(oq_path_join(&tokenizer->path, directory, "tokenizer.json", err));
    if (oq_is_file(tokenizer->path.text))
        return oq_read_tokenizer_json(tokenizer->path.text, &tokenizer->parts, err);
    OQ_TRY(oq_path_join(&tokenizer->path, directory, "vocab.json", err));
    if (oq_is_file(tokenizer->path.text) && oq_directory_has(directory, "merges.txt"))
        return oq_read_vocab_and_merges(directory, &tokenizer->parts, err);
    OQ_TRY(oq_path_join(&tokenizer->path, directory, "tokenizer.model", err));
    if (oq_is_file(tokenizer->path.text))
        return oq_read_tokenizer_model(directory, &tokenizer->parts, err);
    return refuse_missing(directory, err);
}

oq_status oq_tokenizer_open(const char *model_directory, oq_tokenizer **tokenizer, oq_error *err) {
    *tokenizer = calloc(1, sizeof **tokenizer);
    if (!*tokenizer)
        return OQ_NO_MEMORY(err);
    (*tokenizer)->parts.bos = OQ_NO_TOKEN;
    oq_status status = read_first_format(model_directory, *tokenizer, err);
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
    oq_tokenizer_parts *parts = &tokenizer->parts;
    oq_added_tokens_free(&parts->raw_tokens);
    oq_stages_free(&parts->normalizer);
    oq_added_tokens_free(&parts->normalized_tokens);
    oq_stages_free(&parts->pre_tokenizer);
    oq_bpe_free(parts->bpe);
    oq_vocabulary_free(&parts->vocabulary);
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
