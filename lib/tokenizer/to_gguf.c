#include "lib/tokenizer/to_gguf.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "lib/io/files.h"
#include "lib/io/gguf.h"
#include "lib/tokenizer/chat_templates.h"
#include "lib/tokenizer/gguf_splitting.h"
#include "lib/tokenizer/json_fields.h"
#include "lib/tokenizer/readers.h"
#include "lib/tokenizer/tokenizer.h"

/* ---- The tokens, with their merges or scores ---- */

#define NO_SCORE (-1e9F) /* below that of any merge */

typedef struct {
    oq_span text; /* empty for a row of the embedding that has no token */
    oq_sp_type type;
    float score;
} token;

typedef struct {
    oq_tokenizer_parts parts;
    oq_gguf_splitting splitting;
    token *tokens;
    size_t count;
    oq_buffer merges;      /* of oq_merge */
    oq_vocabulary written; /* llama.cpp aborts if two tokens have the same text */
    oq_buffer scratch;
} describer;

/* Added tokens that have no row, such as Gemma 3's for images, are left out. */
static oq_status gather_texts(describer *d, oq_error *err) {
    oq_span *texts = calloc(d->count + 1, sizeof *texts);
    if (!texts)
        return OQ_NO_MEMORY(err);
    size_t beyond = oq_vocabulary_list(&d->parts.vocabulary, texts, d->count);
    for (size_t id = 0; id < d->count; id++) {
        bool is_byte = d->splitting.model != OQ_GGML_GPT2 && oq_is_byte_token(texts[id]);
        d->tokens[id] = (token){texts[id], is_byte ? OQ_SP_BYTE : OQ_SP_NORMAL, NO_SCORE};
    }
    oq_vocabulary_list(&d->parts.added, texts, d->count);
    for (size_t id = 0; id < d->count; id++)
        if (texts[id].size)
            d->tokens[id].text = texts[id];
    free(texts);
    if (beyond)
        return OQ_FAIL(err, OQ_ERR_INPUT,
                       "%zu of its tokens are outside the model's vocabulary of %zu; use the tokenizer that belongs to "
                       "these weights",
                       beyond, d->count);
    return OQ_OK;
}

/* Where merges are listed, a token scores by the first that makes it. */
static oq_status gather_scores(describer *d, oq_error *err) {
    OQ_TRY(oq_bpe_list_merges(d->parts.bpe, &d->merges, err));
    const oq_merge *merges = (const oq_merge *)d->merges.data;
    for (size_t i = d->merges.size / sizeof *merges; i-- > 0;)
        d->tokens[merges[i].joined].score = -(float)merges[i].rank;
    for (size_t id = 0; id < d->count; id++)
        oq_bpe_get_score(d->parts.bpe, (int32_t)id, &d->tokens[id].score);
    return OQ_OK;
}

/* llama.cpp finds Gemma 4's thoughts and tool calls by these, in a text from which it has dropped control tokens. */
static bool is_parsed_in_replies(oq_span text) {
    static const char *const markers[] = {"<|channel>",       "<channel|>",       "<|tool_call>", "<tool_call|>",
                                          "<|tool_response>", "<tool_response|>", "<|\"|>"};
    bool found = false;
    for (size_t i = 0; i < OQ_COUNT(markers); i++)
        found |= oq_span_equal(text, oq_span_of(markers[i]));
    return found;
}

static oq_sp_type type_for_llama_cpp(const describer *d, const token *t, oq_sp_type stated) {
    oq_span text = t->text;
    if (is_parsed_in_replies(text))
        return OQ_SP_USER_DEFINED;
    if (stated != OQ_SP_USER_DEFINED)
        return stated;
    /* Files often fail to call these special, and llama.cpp would print them. */
    if (text.size > 4 && oq_span_starts_with(text, OQ_SPAN("<|")) && memcmp(text.data + text.size - 2, "|>", 2) == 0)
        return OQ_SP_CONTROL;
    /* Gemma lists its runs of marks as added tokens, but spaces reach them through merges. */
    bool merges_spaces = d->splitting.model != OQ_GGML_GPT2 && t->score != NO_SCORE &&
                         memmem(text.data, text.size, OQ_SPACE_MARK, strlen(OQ_SPACE_MARK));
    return merges_spaces ? OQ_SP_NORMAL : stated;
}

static void gather_types(describer *d) {
    const oq_typed_token *stated = (const oq_typed_token *)d->parts.types.data;
    for (size_t i = 0; i < d->parts.types.size / sizeof *stated; i++) {
        token *t = (size_t)stated[i].id < d->count ? &d->tokens[stated[i].id] : NULL;
        if (t && t->text.size && t->type != OQ_SP_BYTE)
            t->type = type_for_llama_cpp(d, t, stated[i].type);
    }
    int32_t unknown = oq_bpe_options_of(d->parts.bpe).unknown;
    if (d->splitting.model != OQ_GGML_GPT2 && unknown != OQ_NO_TOKEN)
        d->tokens[unknown].type = OQ_SP_UNKNOWN;
}

/* llama.cpp finds and prints a user-defined token as it is spelled, so its marks become spaces, unless merges
 * may name it. */
static oq_status spell(describer *d, const token *t, oq_span *text, oq_error *err) {
    *text = t->text;
    if (d->splitting.model != OQ_GGML_LLAMA || t->type != OQ_SP_USER_DEFINED)
        return OQ_OK;
    d->scratch.size = 0;
    for (size_t at = 0; at < t->text.size;) {
        bool is_mark = oq_span_starts_with(oq_span_slice(t->text, at, t->text.size), OQ_SPAN(OQ_SPACE_MARK));
        OQ_TRY(oq_buffer_append(&d->scratch, is_mark ? " " : t->text.data + at, 1, err));
        at += is_mark ? strlen(OQ_SPACE_MARK) : 1;
    }
    *text = (oq_span){d->scratch.data, d->scratch.size};
    return OQ_OK;
}

static bool can_be_written(const describer *d, oq_span text) {
    /* llama.cpp reads a token up to its first NUL. It renames one that is then empty, and mistakes any other. */
    return text.size && (!text.data[0] || !memchr(text.data, 0, text.size)) &&
           oq_vocabulary_find(&d->written, text) == OQ_NO_TOKEN;
}

static oq_status add_token(describer *d, size_t id, json_t *texts, oq_error *err) {
    char padding[64];
    oq_span text;
    OQ_TRY(spell(d, &d->tokens[id], &text, err));
    for (size_t number = id; !can_be_written(d, text); number += d->count) {
        snprintf(padding, sizeof padding, "[PAD%zu]", number);
        bool is_free = oq_vocabulary_find(&d->parts.vocabulary, oq_span_of(padding)) == OQ_NO_TOKEN &&
                       oq_vocabulary_find(&d->parts.added, oq_span_of(padding)) == OQ_NO_TOKEN;
        text = is_free ? oq_span_of(padding) : (oq_span){0};
        d->tokens[id].type = OQ_SP_UNUSED;
    }
    OQ_TRY(oq_vocabulary_add(&d->written, text, (int32_t)id, err));
    return json_array_append_new(texts, json_stringn_nocheck(text.data, text.size)) == 0 ? OQ_OK : OQ_NO_MEMORY(err);
}

/* NULL if memory ran out, which the first append then reports. */
static json_t *add_list(json_t *metadata, const char *key) {
    json_t *list = json_array();
    return json_object_set_new(metadata, key, list) == 0 ? list : NULL;
}

static oq_status add_tokens(describer *d, json_t *metadata, oq_error *err) {
    json_t *texts = add_list(metadata, OQ_GGML "tokens"), *types = add_list(metadata, OQ_GGML "token_type");
    OQ_TRY(oq_vocabulary_init(&d->written, d->count, err));
    for (size_t id = 0; id < d->count; id++) {
        OQ_TRY(add_token(d, id, texts, err));
        if (json_array_append_new(types, json_integer(d->tokens[id].type)) != 0)
            return OQ_NO_MEMORY(err);
    }
    return OQ_OK;
}

static oq_status add_merges(const describer *d, json_t *metadata, oq_error *err) {
    json_t *lines = add_list(metadata, OQ_GGML "merges");
    const oq_merge *merges = (const oq_merge *)d->merges.data;
    for (size_t i = 0; i < d->merges.size / sizeof *merges; i++) {
        oq_span left = d->tokens[merges[i].left].text, right = d->tokens[merges[i].right].text;
        oq_span joined = d->tokens[merges[i].joined].text;
        if (memchr(joined.data, ' ', joined.size) || memchr(joined.data, 0, joined.size))
            continue; /* no space is left to merge, and a NUL would end the line */
        if (json_array_append_new(
                lines, json_pack("s%+%+%", left.data, left.size, " ", (size_t)1, right.data, right.size)) != 0)
            return OQ_NO_MEMORY(err);
    }
    return lines ? OQ_OK : OQ_NO_MEMORY(err);
}

static oq_status add_scores(const describer *d, json_t *metadata, oq_error *err) {
    json_t *scores = add_list(metadata, OQ_GGML "scores");
    for (size_t id = 0; id < d->count; id++) {
        float score = d->tokens[id].score;
        if (json_array_append_new(scores, json_real(isinf(score) ? copysignf(FLT_MAX, score) : score)) != 0)
            return OQ_NO_MEMORY(err);
    }
    return OQ_OK;
}

static oq_status describe_vocabulary(describer *d, bool splits_lines, json_t *metadata, oq_error *err) {
    oq_status status = oq_name_splitting(&d->parts, d->count, splits_lines, &d->splitting, err);
    if (status != OQ_OK)
        return OQ_FAIL(err, status, "GGUF cannot hold this tokenizer: %s; choose another --format", err->message);
    d->tokens = calloc(d->count + 1, sizeof *d->tokens);
    json_t *kind = json_pack("{s:s, s:s, s:b}", OQ_GGML "model", oq_ggml_model_names[d->splitting.model], OQ_GGML "pre",
                             d->splitting.pre, OQ_GGML "add_space_prefix", d->splitting.space_prefix);
    if (json_object_update_new(metadata, kind) != 0 || !d->tokens)
        return OQ_NO_MEMORY(err);
    OQ_TRY(gather_texts(d, err));
    OQ_TRY(gather_scores(d, err));
    gather_types(d);
    OQ_TRY(add_tokens(d, metadata, err));
    return d->splitting.model == OQ_GGML_LLAMA ? add_scores(d, metadata, err) : add_merges(d, metadata, err);
}

/* ---- Which tokens begin a text, end a reply, pad and so on ---- */

typedef struct {
    const oq_tokenizer_parts *parts;
    size_t vocabulary;
    const json_t *config;
    json_t *settings, *special_tokens_map, *generation;
} sources;

static int32_t if_in_range(const sources *s, json_int_t id) {
    return id >= 0 && (size_t)id < s->vocabulary ? (int32_t)id : OQ_NO_TOKEN;
}

static int32_t either(int32_t first, int32_t second) {
    return first != OQ_NO_TOKEN ? first : second;
}

static int32_t spelled(const sources *s, oq_span text) {
    return if_in_range(
        s, either(oq_vocabulary_find(&s->parts->added, text), oq_vocabulary_find(&s->parts->vocabulary, text)));
}

/* A config gives one id or a list of them. */
static size_t count_ids(const json_t *ids) {
    return json_is_array(ids) ? json_array_size(ids) : 1;
}

static int32_t id_at(const sources *s, const json_t *ids, size_t index) {
    const json_t *id = json_is_array(ids) ? json_array_get(ids, index) : ids;
    return is_id(id) ? if_in_range(s, json_integer_value(id)) : OQ_NO_TOKEN;
}

static int32_t in_role(const sources *s, const char *name_key, const char *id_key) {
    const json_t *entry = field(s->special_tokens_map, name_key);
    entry = entry ? entry : field(s->settings, name_key);
    int32_t named = spelled(s, span_of(json_is_object(entry) ? field(entry, "content") : entry));
    return either(named, either(id_at(s, field(s->config, id_key), 0), id_at(s, field(s->generation, id_key), 0)));
}

/* llama.cpp stops at these whatever the file says, and takes the first four for the end of a turn. */
static const char *const known_stops[] = {"<|eot_id|>",    "<|im_end|>", "<|end|>",        "<end_of_turn>",
                                          "<|endoftext|>", "<|eom_id|>", "<|end_of_text|>"};
enum { ENDS_OF_TURN = 4 };

static bool is_known(const sources *s, int32_t id, size_t count) {
    bool found = false;
    for (size_t i = 0; id != OQ_NO_TOKEN && i < count; i++)
        found |= spelled(s, oq_span_of(known_stops[i])) == id;
    return found;
}

/* The last id at which the configs stop generating, other than these two. */
static int32_t other_stop(const sources *s, int32_t eos, int32_t taken, bool unknown_only) {
    const json_t *lists[] = {field(s->generation, "eos_token_id"), field(s->config, "eos_token_id")};
    for (size_t list = 0; list < OQ_COUNT(lists); list++)
        for (size_t i = count_ids(lists[list]); i-- > 0;) {
            int32_t id = id_at(s, lists[list], i);
            if (id != OQ_NO_TOKEN && id != eos && id != taken &&
                !(unknown_only && is_known(s, id, OQ_COUNT(known_stops))))
                return id;
        }
    return OQ_NO_TOKEN;
}

/* The EOT and the EOM are all the room there is, so stops that llama.cpp would not know come first. */
static int32_t end_of_turn(const sources *s, int32_t eos) {
    int32_t unknown = other_stop(s, eos, eos, true);
    if (other_stop(s, eos, unknown, true) != OQ_NO_TOKEN)
        return unknown;
    return is_known(s, eos, ENDS_OF_TURN) ? eos : other_stop(s, eos, eos, false);
}

static oq_status add_roles(const sources *s, json_t *metadata, oq_error *err) {
    int32_t added_bos = if_in_range(s, s->parts->bos);
    int32_t usual_eos = either(spelled(s, OQ_SPAN("<|endoftext|>")), spelled(s, OQ_SPAN("</s>")));
    int32_t eos = either(in_role(s, "eos_token", "eos_token_id"), usual_eos), eot = end_of_turn(s, eos);
    int32_t unknown = if_in_range(s, oq_bpe_options_of(s->parts->bpe).unknown);
    const struct {
        const char *key;
        int32_t id;
    } roles[] = {
        /* Without a BOS, llama.cpp would take an ordinary token for it. */
        {OQ_GGML "bos_token_id", either(added_bos, either(in_role(s, "bos_token", "bos_token_id"), eos))},
        {OQ_GGML "eos_token_id", eos},
        /* GGUF has one EOS, and llama.cpp stops at these two as well. */
        {OQ_GGML "eot_token_id", eot},
        {OQ_GGML "eom_token_id", either(other_stop(s, eos, eot, true), other_stop(s, eos, eot, false))},
        {OQ_GGML "unknown_token_id", either(unknown, in_role(s, "unk_token", "unk_token_id"))},
        {OQ_GGML "padding_token_id", in_role(s, "pad_token", "pad_token_id")},
        {OQ_GGML "seperator_token_id", in_role(s, "sep_token", "sep_token_id")}, /* GGUF's spelling */
        {OQ_GGML "mask_token_id", in_role(s, "mask_token", "mask_token_id")},
    };
    for (size_t i = 0; i < OQ_COUNT(roles); i++)
        if (roles[i].id != OQ_NO_TOKEN && json_object_set_new(metadata, roles[i].key, json_integer(roles[i].id)) != 0)
            return OQ_NO_MEMORY(err);
    /* An EOS after each prompt, which some configs keep from training, would end a reply before it began. */
    json_t *flags =
        json_pack("{s:b, s:b}", OQ_GGML "add_bos_token", added_bos != OQ_NO_TOKEN, OQ_GGML "add_eos_token", 0);
    return json_object_update_new(metadata, flags) == 0 ? OQ_OK : OQ_NO_MEMORY(err);
}

/* Markers that the model must never sample, such as those for images. */
static oq_status add_suppressed(const sources *s, json_t *metadata, oq_error *err) {
    const json_t *ids = field(s->generation, "suppress_tokens");
    json_t *list = NULL;
    for (size_t i = 0; i < json_array_size(ids); i++) {
        int32_t id = id_at(s, ids, i);
        if (id == OQ_NO_TOKEN)
            continue;
        list = list ? list : add_list(metadata, OQ_GGML "suppress_tokens");
        if (json_array_append_new(list, json_integer(id)) != 0)
            return OQ_NO_MEMORY(err);
    }
    return OQ_OK;
}

static oq_status read_sources(const char *directory, const char *generation_directory, sources *s, oq_error *err) {
    OQ_TRY(oq_json_read_if_present(directory, "tokenizer_config.json", &s->settings, err));
    if (!field(s->settings, "added_tokens_decoder")) /* which supersedes it, as in transformers */
        OQ_TRY(oq_json_read_if_present(directory, "special_tokens_map.json", &s->special_tokens_map, err));
    return oq_json_read_if_present(generation_directory, "generation_config.json", &s->generation, err);
}

/* Takes each from the tokenizer's side files, or else from `config` or generation_config.json. An id that is not below
 * `vocabulary` is passed over. */
static oq_status describe_special_tokens(const char *directory, const char *generation_directory, const json_t *config,
                                         const oq_tokenizer_parts *parts, size_t vocabulary, json_t *metadata,
                                         oq_error *err) {
    sources s = {.parts = parts, .vocabulary = vocabulary, .config = config};
    oq_status status = read_sources(directory, generation_directory, &s, err);
    if (status == OQ_OK)
        status = add_roles(&s, metadata, err);
    if (status == OQ_OK)
        status = add_suppressed(&s, metadata, err);
    json_decref(s.settings);
    json_decref(s.special_tokens_map);
    json_decref(s.generation);
    return status;
}

oq_status oq_describe_tokenizer(oq_tokenizer_source source, const char *generation_directory, const json_t *config,
                                size_t vocabulary, json_t *metadata, oq_error *err) {
    if (!oq_has_tokenizer_files(source.path))
        return json_object_set_new(metadata, OQ_GGML "model", json_string("no_vocab")) == 0 ? OQ_OK : OQ_NO_MEMORY(err);
    describer d = {.count = vocabulary};
    oq_path path;
    oq_status status = oq_read_tokenizer(source, &d.parts, &path, err);
    if (status == OQ_OK) {
        status = describe_vocabulary(&d, source.traits.splits_lines, metadata, err);
        if (status != OQ_OK)
            oq_add_context(err, "%s", path.text);
    }
    if (status == OQ_OK)
        status =
            describe_special_tokens(source.path, generation_directory, config, &d.parts, vocabulary, metadata, err);
    if (status == OQ_OK)
        status = oq_describe_chat_templates(source.path, metadata, err);
    oq_tokenizer_parts_free(&d.parts);
    free(d.tokens);
    oq_buffer_free(&d.merges);
    oq_vocabulary_free(&d.written);
    oq_buffer_free(&d.scratch);
    return status;
}
