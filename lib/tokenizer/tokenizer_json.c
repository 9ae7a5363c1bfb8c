/* Reads tokenizer.json, the file of the `tokenizers` library. Its decoder, truncation and padding play no part. */
#include <stdlib.h>

#include "lib/tokenizer/gguf_splitting.h"
#include "lib/tokenizer/json_fields.h"
#include "lib/tokenizer/readers.h"
#include "lib/tokenizer/tokenizer_config.h"

static oq_status read_pattern(const json_t *object, oq_stage_settings *stage, oq_error *err) {
    const json_t *pattern = field(object, "pattern"), *regex = field(pattern, "Regex");
    stage->syntax = regex ? OQ_PATTERN_REGEX : OQ_PATTERN_LITERAL;
    stage->pattern = span_of(regex ? regex : field(pattern, "String"));
    stage->metered = regex && !oq_is_known_split(stage->pattern);
    return stage->pattern.data ? OQ_OK : refuse_field("pattern", "a String or a Regex", err);
}

static oq_status read_behavior(const json_t *object, oq_split_behavior *behavior, oq_error *err) {
    static const char *const names[] = {[OQ_SPLIT_ISOLATED] = "Isolated",
                                        [OQ_SPLIT_REMOVED] = "Removed",
                                        [OQ_SPLIT_MERGED_WITH_PREVIOUS] = "MergedWithPrevious",
                                        [OQ_SPLIT_MERGED_WITH_NEXT] = "MergedWithNext",
                                        [OQ_SPLIT_CONTIGUOUS] = "Contiguous"};
    const char *name = name_in(object, "behavior", "Isolated");
    for (size_t i = 0; i < OQ_COUNT(names); i++) {
        if (strcmp(name, names[i]) == 0) {
            *behavior = (oq_split_behavior)i;
            return OQ_OK;
        }
    }
    return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "the split behavior %.100s is not supported", name);
}

static oq_status read_nfc(const json_t *object, oq_tokenizer_parts *parts, oq_error *err) {
    (void)object;
    return oq_stages_add(&parts->normalizer, (oq_stage_settings){.kind = OQ_STAGE_NFC}, err);
}

static oq_status read_prepend(const json_t *object, oq_tokenizer_parts *parts, oq_error *err) {
    oq_stage_settings prepend = {.kind = OQ_STAGE_PREPEND};
    OQ_TRY(read_string(object, "prepend", &prepend.content, err));
    return oq_stages_add(&parts->normalizer, prepend, err);
}

static oq_status read_replace(const json_t *object, oq_tokenizer_parts *parts, oq_error *err) {
    oq_stage_settings replace = {.kind = OQ_STAGE_REPLACE};
    OQ_TRY(read_pattern(object, &replace, err));
    OQ_TRY(read_string(object, "content", &replace.content, err));
    return oq_stages_add(&parts->normalizer, replace, err);
}

static oq_status read_split(const json_t *object, oq_tokenizer_parts *parts, oq_error *err) {
    oq_stage_settings split = {.kind = OQ_STAGE_SPLIT, .invert = flag(object, "invert", false)};
    OQ_TRY(read_pattern(object, &split, err));
    OQ_TRY(read_behavior(object, &split.behavior, err));
    return oq_stages_add(&parts->pre_tokenizer, split, err);
}

static oq_status read_digits(const json_t *object, oq_tokenizer_parts *parts, oq_error *err) {
    oq_split_behavior behavior = flag(object, "individual_digits", false) ? OQ_SPLIT_ISOLATED : OQ_SPLIT_CONTIGUOUS;
    return oq_stages_add_regex_split(&parts->pre_tokenizer, OQ_SPAN(OQ_DIGIT_PATTERN), behavior, err);
}

static oq_status read_punctuation(const json_t *object, oq_tokenizer_parts *parts, oq_error *err) {
    oq_split_behavior behavior;
    OQ_TRY(read_behavior(object, &behavior, err));
    return oq_stages_add_regex_split(&parts->pre_tokenizer, OQ_SPAN(OQ_PUNCTUATION_PATTERN), behavior, err);
}

static oq_status read_byte_level(const json_t *object, oq_tokenizer_parts *parts, oq_error *err) {
    return oq_stages_add_byte_level(&parts->pre_tokenizer, flag(object, "add_prefix_space", true),
                                    flag(object, "use_regex", true), err);
}

static oq_status read_metaspace(const json_t *object, oq_tokenizer_parts *parts, oq_error *err) {
    oq_span mark;
    OQ_TRY(read_string(object, "replacement", &mark, err));
    const char *scheme = flag(object, "add_prefix_space", true) ? name_in(object, "prepend_scheme", "always") : "never";
    bool first = strcmp(scheme, "first") == 0, never = strcmp(scheme, "never") == 0;
    if (!first && !never && strcmp(scheme, "always") != 0)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "the prepend_scheme %.100s is not supported", scheme);
    oq_stage_settings replace = {.kind = OQ_STAGE_REPLACE, .pattern = OQ_SPAN(" "), .content = mark};
    oq_stage_settings prepend = {.kind = OQ_STAGE_PREPEND, .content = mark, .if_absent = true, .first_only = first};
    oq_stage_settings split = {.kind = OQ_STAGE_SPLIT, .pattern = mark, .behavior = OQ_SPLIT_MERGED_WITH_NEXT};
    OQ_TRY(oq_stages_add(&parts->pre_tokenizer, replace, err));
    if (!never)
        OQ_TRY(oq_stages_add(&parts->pre_tokenizer, prepend, err));
    return flag(object, "split", true) ? oq_stages_add(&parts->pre_tokenizer, split, err) : OQ_OK;
}

/* Only what comes before the text matters: a window is cut from the middle of one, so it never gets an EOS. */
static oq_status read_template(const json_t *object, oq_tokenizer_parts *parts, oq_error *err) {
    const json_t *items = field(object, "single");
    for (size_t i = 0; !field(json_array_get(items, i), "Sequence"); i++) {
        const char *name = name_in(field(json_array_get(items, i), "SpecialToken"), "id", NULL);
        const json_t *ids = name ? field(field(field(object, "special_tokens"), name), "ids") : NULL;
        if (!is_id(json_array_get(ids, 0)))
            return refuse_field("single", "a template with the text and known special tokens", err);
        if (json_array_size(ids) > 1 || parts->bos != OQ_NO_TOKEN)
            return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "a template with several tokens before the text is not supported");
        parts->bos = (int32_t)json_integer_value(json_array_get(ids, 0));
    }
    return OQ_OK;
}

typedef struct {
    const char *type;
    oq_status (*read)(const json_t *object, oq_tokenizer_parts *parts, oq_error *err); /* NULL if it changes no ids */
} component;

typedef struct {
    const char *key, *sequence_key;
    component components[6]; /* up to the first without a type */
} section;

static const section sections[] = {
    {"normalizer", "normalizers", {{"NFC", read_nfc}, {"Prepend", read_prepend}, {"Replace", read_replace}}},
    {"pre_tokenizer",
     "pretokenizers",
     {{"ByteLevel", read_byte_level},
      {"Split", read_split},
      {"Digits", read_digits},
      {"Punctuation", read_punctuation},
      {"Metaspace", read_metaspace}}},
    {"post_processor", "processors", {{"TemplateProcessing", read_template}, {"ByteLevel", NULL}}},
};

static oq_status read_component(const section *within, const json_t *object, oq_tokenizer_parts *parts, oq_error *err) {
    const char *type = name_in(object, "type", NULL);
    if (!type)
        return refuse_field(within->key, "an object with a \"type\"", err);
    for (const component *known = within->components; known->type; known++)
        if (strcmp(type, known->type) == 0)
            return known->read ? known->read(object, parts, err) : OQ_OK;
    if (strcmp(type, "Sequence") != 0)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "the %s %.100s is not supported", within->key, type);
    const json_t *members = field(object, within->sequence_key);
    if (!json_is_array(members))
        return refuse_field(within->sequence_key, "a list", err);
    for (size_t i = 0; i < json_array_size(members); i++)
        OQ_TRY(read_component(within, json_array_get(members, i), parts, err));
    return OQ_OK;
}

static oq_status check_model(const json_t *model, oq_error *err) {
    static const char *const affixes[] = {"continuing_subword_prefix", "end_of_word_suffix"};
    if (!json_is_object(model))
        return refuse_field("model", "an object", err);
    const char *type = name_in(model, "type", field(model, "merges") ? "BPE" : "without merges"); /* as in old files */
    if (strcmp(type, "BPE") != 0)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "the tokenizer model %.100s is not supported, only BPE", type);
    if (json_number_value(field(model, "dropout")) != 0)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "BPE with dropout is not supported");
    for (size_t i = 0; i < OQ_COUNT(affixes); i++)
        if (json_string_length(field(model, affixes[i])))
            return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "BPE with %s is not supported", affixes[i]);
    return OQ_OK;
}

static oq_status read_merge(const json_t *merge, oq_bpe *bpe, oq_error *err) {
    oq_span left = span_of(json_array_get(merge, 0)), right = span_of(json_array_get(merge, 1)), line = span_of(merge);
    if (left.data && right.data && json_array_size(merge) == 2)
        return oq_bpe_add_merge(bpe, left, right, err);
    if (!line.data || !oq_is_merge_line(line))
        return refuse_field("merges", "a list of \"a b\" strings or [\"a\", \"b\"] pairs", err);
    return oq_add_merge_line(bpe, line, err);
}

static oq_status read_model(const json_t *model, oq_tokenizer_parts *parts, oq_error *err) {
    OQ_TRY(check_model(model, err));
    if (!json_object_size(field(model, "vocab")))
        return refuse_field("vocab", "an object that maps tokens to ids", err);
    OQ_TRY(oq_read_vocabulary(field(model, "vocab"), &parts->vocabulary, err));
    const json_t *merges = field(model, "merges");
    if (!json_is_array(merges))
        return refuse_field("merges", "a list", err);
    oq_bpe_options options = {.ignore_merges = flag(model, "ignore_merges", false),
                              .byte_fallback = flag(model, "byte_fallback", false),
                              .unknown = oq_vocabulary_find(&parts->vocabulary, span_of(field(model, "unk_token"))),
                              .fuse_unknown = flag(model, "fuse_unk", false)};
    OQ_TRY(oq_bpe_create(&parts->vocabulary, json_array_size(merges), options, &parts->bpe, err));
    for (size_t i = 0; i < json_array_size(merges); i++)
        OQ_TRY(read_merge(json_array_get(merges, i), parts->bpe, err));
    return OQ_OK;
}

#define END_OF_TEXT "<|endoftext|>"

/* The classes that name special tokens of their own build a tokenizer afresh from the vocabulary. The rest load the
 * file. */
static const oq_tokenizer_class classes[] = {
    {"Qwen3_5Tokenizer", .eos = END_OF_TEXT, .unk = END_OF_TEXT, .pad = END_OF_TEXT},
    {"Qwen2Tokenizer", .eos = END_OF_TEXT, .unk = END_OF_TEXT, .pad = END_OF_TEXT},
    {"GemmaTokenizer", .bos = "<bos>", .eos = "<eos>", .unk = "<unk>", .pad = "<pad>", .mask = "<mask>"},
    {"GPT2Tokenizer", .bos = END_OF_TEXT, .eos = END_OF_TEXT, .unk = END_OF_TEXT},
    {"LlamaTokenizer", .bos = "<s>", .eos = "</s>", .unk = "<unk>"},
    {0},
};

static oq_status list_own_tokens(const json_t *list, oq_buffer *entries, oq_error *err) {
    if (list && !json_is_array(list))
        return refuse_field("added_tokens", "a list", err);
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *object = json_array_get(list, i), *id = field(object, "id");
        oq_token_entry entry;
        OQ_TRY(oq_read_token_entry(object, flag(object, "special", false), &entry, err));
        entry.token.id = is_id(id) ? (int32_t)json_integer_value(id) : OQ_NO_TOKEN;
        OQ_TRY(oq_buffer_append(entries, &entry, sizeof entry, err));
    }
    return OQ_OK;
}

/* added_tokens.json gives way where this file has the token or its id. */
static oq_status list_older_tokens(const oq_buffer *older, oq_buffer *entries, oq_error *err) {
    size_t n_own = entries->size / sizeof(oq_token_entry);
    oq_token_entry *by_id = calloc(n_own + 1, sizeof *by_id);
    if (!by_id)
        return OQ_NO_MEMORY(err);
    for (size_t i = 0; i < n_own; i++)
        by_id[i] = ((const oq_token_entry *)entries->data)[i];
    qsort(by_id, n_own, sizeof *by_id, oq_compare_entry_ids);
    oq_status status = OQ_OK;
    for (size_t i = 0; status == OQ_OK && i < older->size / sizeof *by_id; i++) {
        oq_token_entry entry = ((const oq_token_entry *)older->data)[i];
        entry.only_if_new = true;
        if (entry.token.id == OQ_NO_TOKEN || !bsearch(&entry, by_id, n_own, sizeof *by_id, oq_compare_entry_ids))
            status = oq_buffer_append(entries, &entry, sizeof entry, err);
    }
    free(by_id);
    return status;
}

/* Fine-tuned models often list their chat markers only in the files beside this one. */
static oq_status list_tokens(const json_t *root, const oq_tokenizer_config *config, oq_buffer *entries, oq_error *err) {
    OQ_TRY(list_own_tokens(field(root, "added_tokens"), entries, err));
    if (!field(config->settings, "added_tokens_decoder"))
        return list_older_tokens(&config->entries, entries, err);
    if (config->class->name)
        entries->size = 0;
    return oq_buffer_append(entries, config->entries.data, config->entries.size, err);
}

static oq_status read_root(const json_t *root, const oq_tokenizer_config *config, oq_tokenizer_parts *parts,
                           oq_error *err) {
    OQ_TRY(read_model(field(root, "model"), parts, err));
    for (size_t i = 0; i < OQ_COUNT(sections); i++)
        if (field(root, sections[i].key))
            OQ_TRY(read_component(&sections[i], field(root, sections[i].key), parts, err));
    oq_buffer entries = {0};
    oq_status status = list_tokens(root, config, &entries, err);
    if (status == OQ_OK)
        status = oq_add_token_entries(&entries, parts->vocabulary.count, (oq_span){0}, parts, err);
    oq_buffer_free(&entries);
    return status;
}

static bool is_byte_level(const json_t *stage) {
    const json_t *members = field(stage, "pretokenizers");
    bool found = strcmp(name_in(stage, "type", ""), "ByteLevel") == 0;
    for (size_t i = 0; i < json_array_size(members); i++)
        found |= is_byte_level(json_array_get(members, i));
    return found;
}

oq_status oq_read_tokenizer_json(oq_tokenizer_source source, oq_tokenizer_parts *parts, oq_error *err) {
    oq_path path;
    json_t *root;
    OQ_TRY(oq_path_join(&path, source.path, "tokenizer.json", err));
    OQ_TRY(oq_json_read_escaping_keys(path.text, &root, err));
    oq_tokenizer_class possible[OQ_COUNT(classes)];
    memcpy(possible, classes, sizeof classes);
    if (is_byte_level(field(root, "pre_tokenizer"))) /* which Llama's class is not used for */
        possible[OQ_COUNT(classes) - 2] = (oq_tokenizer_class){0};
    oq_tokenizer_config config;
    oq_status status = oq_tokenizer_config_read(source, "tokenizer.json", possible, OQ_COUNT(possible), &config, err);
    if (status == OQ_OK)
        status = oq_blame_file(path.text, read_root(root, &config, parts, err), err);
    oq_tokenizer_config_free(&config);
    json_decref(root);
    return status;
}
