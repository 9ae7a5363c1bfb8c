#include "lib/tokenizer/parts.h"

#include <ctype.h>

#include "lib/tokenizer/json_fields.h"

void oq_tokenizer_parts_free(oq_tokenizer_parts *parts) {
    oq_added_tokens_free(&parts->raw_tokens);
    oq_stages_free(&parts->normalizer);
    oq_added_tokens_free(&parts->normalized_tokens);
    oq_stages_free(&parts->pre_tokenizer);
    oq_bpe_free(parts->bpe);
    oq_vocabulary_free(&parts->vocabulary);
    oq_vocabulary_free(&parts->added);
    oq_buffer_free(&parts->types);
}

oq_status oq_record_token_type(oq_tokenizer_parts *parts, int32_t id, oq_sp_type type, oq_error *err) {
    return oq_buffer_append(&parts->types, &(oq_typed_token){id, type}, sizeof(oq_typed_token), err);
}

bool oq_is_byte_token(oq_span text) {
    return text.size == 6 && oq_span_starts_with(text, OQ_SPAN("<0x")) && isxdigit((uint8_t)text.data[3]) &&
           isxdigit((uint8_t)text.data[4]) && text.data[5] == '>';
}

static oq_status read_token(const char *key, const json_t *id, oq_buffer *scratch, oq_vocabulary *vocabulary,
                            oq_error *err) {
    if (!is_id(id))
        return OQ_FAIL(err, OQ_ERR_INPUT, "the token \"%.100s\" has no valid id", key);
    OQ_TRY(oq_buffer_reserve(scratch, strlen(key), err));
    oq_span token = {scratch->data, oq_json_unescape_key(key, scratch->data)};
    return oq_vocabulary_add(vocabulary, token, (int32_t)json_integer_value(id), err);
}

oq_status oq_read_vocabulary(json_t *tokens, oq_vocabulary *vocabulary, oq_error *err) {
    oq_buffer scratch = {0};
    oq_status status = oq_vocabulary_init(vocabulary, json_object_size(tokens), err);
    for (void *at = json_object_iter(tokens); at && status == OQ_OK; at = json_object_iter_next(tokens, at))
        status = read_token(json_object_iter_key(at), json_object_iter_value(at), &scratch, vocabulary, err);
    oq_buffer_free(&scratch);
    return status;
}

static bool is_version_line(oq_span line) {
    return oq_span_starts_with(line, OQ_SPAN("#version"));
}

bool oq_is_merge_line(oq_span line) {
    return is_version_line(line) || memchr(line.data, ' ', line.size);
}

oq_status oq_add_merge_line(oq_bpe *bpe, oq_span line, oq_error *err) {
    if (is_version_line(line))
        return OQ_OK;
    size_t cut = (size_t)((const char *)memchr(line.data, ' ', line.size) - line.data);
    return oq_bpe_add_merge(bpe, oq_span_slice(line, 0, cut), oq_span_slice(line, cut + 1, line.size), err);
}

oq_status oq_read_token_entry(const json_t *object, bool special, oq_token_entry *entry, oq_error *err) {
    *entry = (oq_token_entry){.token = {.id = OQ_NO_TOKEN,
                                        .single_word = flag(object, "single_word", false),
                                        .lstrip = flag(object, "lstrip", false),
                                        .rstrip = flag(object, "rstrip", false)},
                              .special = special,
                              .normalized = flag(object, "normalized", !special)};
    return read_string(object, "content", &entry->content, err);
}

typedef struct {
    oq_tokenizer_parts *parts;
    size_t next_id;
    oq_added_token token; /* the one being added */
} adding;

static oq_status add_as_normalized(void *context, oq_piece piece, oq_error *err) {
    adding *a = context;
    return oq_added_tokens_add(&a->parts->normalized_tokens, piece.text, a->token, err);
}

static oq_status add_entry(adding *a, const oq_token_entry *entry, oq_error *err) {
    int32_t id = oq_vocabulary_find(&a->parts->added, entry->content);
    if (!entry->content.size || (id != OQ_NO_TOKEN && entry->only_if_new))
        return OQ_OK;
    if (id == OQ_NO_TOKEN)
        id = oq_vocabulary_find(&a->parts->vocabulary, entry->content);
    a->token = entry->token;
    a->token.id = id == OQ_NO_TOKEN ? (int32_t)a->next_id++ : id;
    OQ_TRY(oq_vocabulary_add(&a->parts->added, entry->content, a->token.id, err));
    OQ_TRY(oq_record_token_type(a->parts, a->token.id, entry->special ? OQ_SP_CONTROL : OQ_SP_USER_DEFINED, err));
    if (!entry->normalized)
        return oq_added_tokens_add(&a->parts->raw_tokens, entry->content, a->token, err);
    return oq_stages_run(&a->parts->normalizer, (oq_piece){entry->content, true}, add_as_normalized, a, err);
}

oq_status oq_add_token_entries(const oq_buffer *entries, size_t first_new_id, oq_span bos, oq_tokenizer_parts *parts,
                               oq_error *err) {
    size_t count = entries->size / sizeof(oq_token_entry);
    adding a = {.parts = parts, .next_id = first_new_id};
    oq_status status = oq_vocabulary_init(&parts->added, count, err);
    for (size_t i = 0; i < count && status == OQ_OK; i++)
        status = add_entry(&a, (const oq_token_entry *)entries->data + i, err);
    if (status == OQ_OK && bos.size)
        parts->bos = oq_vocabulary_find(&parts->added, bos);
    return status;
}
