/* Reads tokenizer.model. Added and special tokens are cut out as transformers does it, and the text between them is
 * encoded as SentencePiece does it. */
#include <stdlib.h>

#include "lib/io/files.h"
#include "lib/tokenizer/json_fields.h"
#include "lib/tokenizer/readers.h"
#include "lib/tokenizer/sentencepiece.h"
#include "lib/tokenizer/tokenizer_config.h"

#define ANY_SPACE "[ " OQ_SPACE_MARK "]"

/* A class that names no BOS takes the model's. */
static const oq_tokenizer_class classes[] = {
    {"GemmaTokenizer", .bos = "<bos>", .eos = "<eos>", .pad = "<pad>", .add_bos = true},
    {.name = "PreTrainedTokenizer"},
    {.name = "TokenizersBackend"},
    {"LlamaTokenizer", .add_bos = true},
};

static oq_status add_replace(oq_stages *stages, oq_span regex, oq_span content, oq_error *err) {
    oq_stage_settings replace = {
        .kind = OQ_STAGE_REPLACE, .pattern = regex, .syntax = OQ_PATTERN_REGEX, .content = content};
    return oq_stages_add(stages, replace, err);
}

static oq_status add_normalizer(const oq_sentencepiece *model, const json_t *settings, oq_stages *stages,
                                oq_error *err) {
    if (model->remove_extra_whitespaces) {
        /* At the end SentencePiece also drops marks that were in the text. Looking behind keeps that search linear. */
        OQ_TRY(add_replace(stages, OQ_SPAN("(?<!" ANY_SPACE ")" ANY_SPACE "++\\z"), OQ_SPAN(""), err));
        OQ_TRY(add_replace(stages, OQ_SPAN("\\A +|(?<= ) +"), OQ_SPAN(""), err));
    }
    OQ_TRY(add_replace(stages, OQ_SPAN(" "), OQ_SPAN(OQ_SPACE_MARK), err));
    if (!model->add_dummy_prefix || !flag(settings, "add_prefix_space", true))
        return OQ_OK;
    bool legacy = flag(settings, "legacy", true);
    oq_stage_settings prepend = {
        .kind = OQ_STAGE_PREPEND, .content = OQ_SPAN(OQ_SPACE_MARK), .if_absent = !legacy, .first_only = !legacy};
    return oq_stages_add(stages, prepend, err);
}

static oq_status fill_vocabulary(const oq_sentencepiece *model, size_t spare, oq_vocabulary *vocabulary,
                                 oq_error *err) {
    OQ_TRY(oq_vocabulary_init(vocabulary, model->n_pieces + spare, err));
    size_t n_bytes = 0;
    for (size_t id = 0; id < model->n_pieces; id++) {
        oq_span text = model->pieces[id].text;
        OQ_TRY(oq_vocabulary_add(vocabulary, text, (int32_t)id, err));
        if (vocabulary->count != id + 1)
            return OQ_FAIL(err, OQ_ERR_INPUT, "the piece \"%.*s\" is there twice", oq_quoted_size(text), text.data);
        n_bytes += model->pieces[id].type == OQ_SP_BYTE;
    }
    if (model->byte_fallback && n_bytes != 256)
        return OQ_FAIL(err, OQ_ERR_INPUT, "byte fallback needs 256 byte pieces, and there are %zu", n_bytes);
    return OQ_OK;
}

/* Fine-tuned models give new names to placeholders, such as <unused0>, in tokenizer_config.json alone. */
static oq_status rename_piece(oq_sentencepiece *model, const oq_token_entry *entry, oq_vocabulary *vocabulary,
                              oq_error *err) {
    int32_t id = entry->token.id;
    if (id == OQ_NO_TOKEN || (size_t)id >= model->n_pieces || !entry->content.size ||
        oq_vocabulary_find(vocabulary, entry->content) != OQ_NO_TOKEN)
        return OQ_OK;
    model->pieces[id].text = entry->content;
    return oq_vocabulary_add(vocabulary, entry->content, id, err);
}

static bool can_be_symbol(const oq_sentencepiece *model, const oq_vocabulary *vocabulary, oq_span text) {
    int32_t id = oq_vocabulary_find(vocabulary, text);
    return oq_next_character(text, 0) == text.size || (id != OQ_NO_TOKEN && model->pieces[id].type == OQ_SP_NORMAL);
}

/* SentencePiece merges into an unused piece and splits it again later. Placeholders are out of any merge's reach. */
static oq_status check_unused(const oq_sentencepiece *model, const oq_vocabulary *vocabulary, oq_span text,
                              oq_error *err) {
    enum { LONGEST_UNUSED = 256 }; /* the search below is quadratic */
    if (text.size > LONGEST_UNUSED)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "an unused piece of more than %d bytes is not supported",
                       LONGEST_UNUSED);
    for (size_t cut = oq_next_character(text, 0); cut < text.size; cut = oq_next_character(text, cut))
        if (can_be_symbol(model, vocabulary, oq_span_slice(text, 0, cut)) &&
            can_be_symbol(model, vocabulary, oq_span_slice(text, cut, text.size)))
            return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "merging into a piece marked unused (\"%.*s\") is not supported",
                           oq_quoted_size(text), text.data);
    return OQ_OK;
}

static oq_status add_piece(const oq_sentencepiece *model, size_t id, oq_buffer *entries, oq_tokenizer_parts *parts,
                           oq_error *err) {
    const oq_sp_piece *piece = &model->pieces[id];
    oq_token_entry entry = {.content = piece->text, .token.id = (int32_t)id, .special = true, .only_if_new = true};
    switch (piece->type) {
    case OQ_SP_NORMAL:
        oq_bpe_set_score(parts->bpe, piece->text, piece->score);
        return OQ_OK;
    case OQ_SP_UNKNOWN:
    case OQ_SP_CONTROL:
        return oq_buffer_append(entries, &entry, sizeof entry, err);
    case OQ_SP_USER_DEFINED:
        OQ_TRY(oq_record_token_type(parts, entry.token.id, piece->type, err));
        return oq_added_tokens_add(&parts->normalized_tokens, piece->text, entry.token, err);
    case OQ_SP_UNUSED:
        OQ_TRY(oq_record_token_type(parts, entry.token.id, piece->type, err));
        return check_unused(model, &parts->vocabulary, piece->text, err);
    default:
        return OQ_OK;
    }
}

static oq_status assemble(oq_sentencepiece *model, oq_tokenizer_config *config, oq_tokenizer_parts *parts,
                          oq_error *err) {
    oq_token_entry *entries = (oq_token_entry *)config->entries.data;
    size_t n_entries = config->entries.size / sizeof *entries;
    OQ_TRY(fill_vocabulary(model, n_entries, &parts->vocabulary, err));
    for (size_t i = 0; i < n_entries; i++) {
        /* Normalizing would put the prefix on the token, which then matched only after a space. */
        entries[i].normalized &= !model->add_dummy_prefix;
        OQ_TRY(rename_piece(model, &entries[i], &parts->vocabulary, err));
    }
    oq_bpe_options options = {.byte_fallback = model->byte_fallback, .unknown = model->unknown, .fuse_unknown = true};
    OQ_TRY(oq_bpe_create_scored(&parts->vocabulary, model->n_pieces, options, &parts->bpe, err));
    for (size_t id = 0; id < model->n_pieces; id++)
        OQ_TRY(add_piece(model, id, &config->entries, parts, err));
    OQ_TRY(add_normalizer(model, config->settings, &parts->normalizer, err));
    if (config->bos_unnamed)
        parts->bos = oq_vocabulary_find(&parts->vocabulary, model->bos);
    return oq_add_token_entries(&config->entries, model->n_pieces, config->bos, parts, err);
}

oq_status oq_read_tokenizer_model(oq_tokenizer_source source, oq_tokenizer_parts *parts, oq_error *err) {
    oq_path path;
    oq_mapped_file file;
    OQ_TRY(oq_path_join(&path, source.path, "tokenizer.model", err));
    OQ_TRY(oq_map_description(path.text, &file, err));
    oq_sentencepiece model;
    oq_tokenizer_config config = {0};
    oq_span bytes = {(const char *)file.data, file.size};
    oq_status status = oq_blame_file(path.text, oq_sentencepiece_parse(bytes, &model, err), err);
    if (status == OQ_OK)
        status = oq_tokenizer_config_read(source, "tokenizer.model", classes, OQ_COUNT(classes), &config, err);
    if (status == OQ_OK)
        status = oq_blame_file(path.text, assemble(&model, &config, parts, err), err);
    oq_tokenizer_config_free(&config);
    free(model.pieces);
    oq_unmap_file(&file);
    return status;
}
