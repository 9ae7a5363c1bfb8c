/* What a tokenizer is made of, and the steps that its readers share. */
#ifndef OQ_TOKENIZER_PARTS_H
#define OQ_TOKENIZER_PARTS_H

#include "lib/io/files.h"
#include "lib/io/json.h"
#include "lib/tokenizer/added_tokens.h"
#include "lib/tokenizer/bpe.h"
#include "lib/tokenizer/sentencepiece.h"
#include "lib/tokenizer/stages.h"

/* GGUF numbers the types of tokens as SentencePiece does. */
typedef struct {
    int32_t id;
    oq_sp_type type;
} oq_typed_token;

/* In the order in which text passes through them. */
typedef struct {
    oq_added_tokens raw_tokens;
    oq_stages normalizer;
    oq_added_tokens normalized_tokens;
    oq_stages pre_tokenizer;
    oq_vocabulary vocabulary;
    oq_bpe *bpe;
    int32_t bos;

    /* Encoding needs neither of these. They are for decoding, and for describing the tokenizer. */
    oq_vocabulary added; /* the added tokens, as the files spell them */
    oq_buffer types;     /* of oq_typed_token, for added and unused tokens; a later one overrides */
} oq_tokenizer_parts;

void oq_tokenizer_parts_free(oq_tokenizer_parts *parts);
oq_status oq_record_token_type(oq_tokenizer_parts *parts, int32_t id, oq_sp_type type, oq_error *err);

/* Yields `status`. After a failure it names the file and, if that is damaged, says what to do. */
static inline oq_status oq_blame_file(const char *path, oq_status status, oq_error *err) {
    if (status == OQ_ERR_INPUT)
        oq_set_message(err, "%s; repair the file or download it again", err->message);
    if (status != OQ_OK)
        oq_add_context(err, "%s", path);
    return status;
}

/* Whether it is spelled like <0x0A>. */
bool oq_is_byte_token(oq_span text);

/* From an object that maps tokens to ids, read by oq_json_read_escaping_keys. */
oq_status oq_read_vocabulary(json_t *tokens, oq_vocabulary *vocabulary, oq_error *err);

/* Two tokens with a space between them, or the "#version" line, which adds nothing. */
bool oq_is_merge_line(oq_span line);
oq_status oq_add_merge_line(oq_bpe *bpe, oq_span line, oq_error *err);

/* An added token as a file describes it. */
typedef struct {
    oq_span content;
    oq_added_token token; /* with the id that the file states, or OQ_NO_TOKEN */
    bool special;         /* it stands for no text */
    bool normalized;      /* it is looked for after the normalizer has run */
    bool only_if_new;     /* otherwise it replaces an earlier entry with the same content */
} oq_token_entry;

/* Unless the object says otherwise, a token is normalized if it is not special. The entry points into the object. */
oq_status oq_read_token_entry(const json_t *object, bool special, oq_token_entry *entry, oq_error *err);

/* Needs the vocabulary and the normalizer. Like the `tokenizers` library, this disregards the ids that entries state:
 * those that the vocabulary lacks are numbered from `first_new_id`. Unless it is empty, `bos` is the content of the
 * entry that becomes the BOS. */
oq_status oq_add_token_entries(const oq_buffer *entries, size_t first_new_id, oq_span bos, oq_tokenizer_parts *parts,
                               oq_error *err);

#endif
