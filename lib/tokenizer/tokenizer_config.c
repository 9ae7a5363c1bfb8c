#include "lib/tokenizer/tokenizer_config.h"

#include <ctype.h>
#include <fnmatch.h>
#include <stdlib.h>

#include "lib/io/files.h"
#include "lib/tokenizer/json_fields.h"

#define SETTINGS "tokenizer_config.json"
#define SPECIAL_TOKENS "special_tokens_map.json"
#define ADDED_TOKENS "added_tokens.json"
#define EXTRA "extra_special_tokens"
#define ADDITIONAL "additional_special_tokens"

static oq_status blame(const char *directory, const char *name, oq_status status, oq_error *err) {
    if (status == OQ_OK)
        return OQ_OK;
    oq_path path;
    OQ_TRY(oq_path_join(&path, directory, name, err));
    return oq_blame_file(path.text, status, err);
}

static const oq_tokenizer_class *find_class(const oq_tokenizer_class *classes, size_t n_classes, const char *name) {
    for (const oq_tokenizer_class *class = classes; class < classes + n_classes; class ++) {
        size_t length = class->name ? strlen(class->name) : 0;
        if (!class->name ||
            (name && strncmp(name, class->name, length) == 0 && (!name[length] || strcmp(name + length, "Fast") == 0)))
            return class;
    }
    return NULL;
}

static oq_status choose_class(oq_tokenizer_source source, const char *vocabulary_file,
                              const oq_tokenizer_class *classes, size_t n_classes, oq_tokenizer_config *config,
                              oq_error *err) {
    json_t *model = NULL;
    OQ_TRY(oq_json_read_if_present(source.path, "config.json", &model, err));
    const char *name = name_in(config->settings, "tokenizer_class", name_in(model, "tokenizer_class", NULL));
    if (source.traits.overrules || !name)
        config->class = find_class(classes, n_classes, source.traits.class);
    if (!config->class)
        config->class = name ? find_class(classes, n_classes, name) : &classes[n_classes - 1];
    if (!config->class)
        oq_set_message(err,
                       "%s has no tokenizer.json, and %s is not supported with the tokenizer_class %.100s; write one "
                       "with transformers' AutoTokenizer.from_pretrained(DIR).save_pretrained(DIR)",
                       source.path, vocabulary_file, name);
    json_decref(model);
    return config->class ? OQ_OK : OQ_ERR_UNSUPPORTED;
}

static oq_status list_special_text(oq_span content, oq_buffer *entries, oq_error *err) {
    oq_token_entry entry = {.content = content, .token.id = OQ_NO_TOKEN, .special = true, .only_if_new = true};
    return oq_buffer_append(entries, &entry, sizeof entry, err);
}

static oq_status list_special(const char *key, const json_t *token, oq_buffer *entries, oq_error *err) {
    if (json_is_string(token))
        return list_special_text(span_of(token), entries, err);
    if (!json_is_string(field(token, "content")))
        return refuse_field(key, "made of strings, or of objects with a \"content\"", err);
    oq_token_entry entry;
    OQ_TRY(oq_read_token_entry(token, true, &entry, err));
    entry.only_if_new = true;
    return oq_buffer_append(entries, &entry, sizeof entry, err);
}

/* The order decides the ids of those that are new. special_tokens_map.json overrides tokenizer_config.json. */
static oq_status list_named_specials(const char *directory, oq_tokenizer_config *config, oq_buffer *entries,
                                     oq_error *err) {
    const oq_tokenizer_class *class = config->class;
    const char *const roles[][2] = {{"bos_token", class->bos},  {"eos_token", class->eos}, {"unk_token", class->unk},
                                    {"sep_token", NULL},        {"pad_token", class->pad}, {"cls_token", NULL},
                                    {"mask_token", class->mask}};
    bool add_bos = flag(config->settings, "add_bos_token", class->add_bos);
    for (size_t i = 0; i < OQ_COUNT(roles); i++) {
        const char *key = roles[i][0], *fallback = roles[i][1];
        const json_t *mapped = json_object_get(config->special_tokens_map, key);
        const json_t *token = mapped ? mapped : json_object_get(config->settings, key);
        if (!token && fallback)
            OQ_TRY(list_special_text(oq_span_of(fallback), entries, err));
        else if (token && !json_is_null(token))
            OQ_TRY(blame(directory, mapped ? SPECIAL_TOKENS : SETTINGS, list_special(key, token, entries, err), err));
        if (add_bos && strcmp(key, "bos_token") == 0) {
            config->bos = entries->size ? ((const oq_token_entry *)entries->data)->content : OQ_SPAN("");
            config->bos_unnamed = !token && !fallback;
        }
    }
    return OQ_OK;
}

static bool is_standard_role(const char *key) {
    return fnmatch("@(bos|eos|unk|sep|pad|cls|mask)_token", key, FNM_EXTMATCH) == 0;
}

static oq_status list_group(json_t *file, const char *name, oq_buffer *entries, oq_error *err) {
    json_t *group = field(file, name), *token;
    const char *key;
    if (group && !json_is_object(group) && !json_is_array(group))
        return refuse_field(name, "a list", err);
    json_object_foreach(group, key, token) {
        OQ_TRY(list_special(name, token, entries, err));
    }
    for (size_t at = 0; at < json_array_size(group); at++)
        OQ_TRY(list_special(name, json_array_get(group, at), entries, err));
    return OQ_OK;
}

/* Those with a role of the model's own, such as image_token. */
static oq_status list_own_roles(json_t *file, const json_t *overruling, oq_buffer *entries, oq_error *err) {
    const char *key;
    json_t *token;
    json_object_foreach(file, key, token) {
        if (fnmatch("*_token", key, 0) == 0 && !is_standard_role(key) && !field(overruling, key) &&
            (json_is_string(token) || field(token, "content")))
            OQ_TRY(list_special(key, token, entries, err));
    }
    return json_is_array(field(file, EXTRA)) ? OQ_OK : list_group(file, EXTRA, entries, err);
}

/* Then those with none. transformers 5 renamed their list, and reads the old name only where it finds no other. */
static oq_status list_other_specials(const char *directory, const oq_tokenizer_config *config, oq_buffer *entries,
                                     oq_error *err) {
    json_t *settings = config->settings, *map = config->special_tokens_map;
    OQ_TRY(blame(directory, SPECIAL_TOKENS, list_own_roles(map, settings, entries, err), err));
    OQ_TRY(blame(directory, SETTINGS, list_own_roles(settings, NULL, entries, err), err));
    const json_t *extra = field(settings, EXTRA);
    bool has_old = json_object_get(settings, ADDITIONAL) && !(json_object_size(extra) && field(map, ADDITIONAL));
    const char *own = json_array_size(extra) ? EXTRA : has_old ? ADDITIONAL : json_is_array(extra) ? EXTRA : NULL;
    const char *mapped = json_is_array(field(map, EXTRA)) ? EXTRA : own ? NULL : ADDITIONAL;
    if (own)
        OQ_TRY(blame(directory, SETTINGS, list_group(settings, own, entries, err), err));
    return mapped ? blame(directory, SPECIAL_TOKENS, list_group(map, mapped, entries, err), err) : OQ_OK;
}

static oq_status list_decoder(json_t *decoder, oq_buffer *entries, oq_error *err) {
    if (!json_is_object(decoder))
        return refuse_field("added_tokens_decoder", "an object that maps ids to tokens", err);
    const char *key;
    json_t *token;
    json_object_foreach(decoder, key, token) {
        char *end;
        long long id = strtoll(key, &end, 10);
        if (!isdigit((uint8_t)*key) || *end || id >= INT32_MAX)
            return OQ_FAIL(err, OQ_ERR_INPUT, "\"%.100s\" in \"added_tokens_decoder\" is no valid id", key);
        oq_token_entry entry;
        OQ_TRY(oq_read_token_entry(token, flag(token, "special", false), &entry, err));
        entry.token.id = (int32_t)id;
        OQ_TRY(oq_buffer_append(entries, &entry, sizeof entry, err));
    }
    return OQ_OK;
}

static oq_status list_added_token(const char *content, const json_t *id, const oq_vocabulary *specials,
                                  oq_buffer *entries, oq_error *err) {
    if (!is_id(id))
        return OQ_FAIL(err, OQ_ERR_INPUT, "the token \"%.100s\" has no valid id", content);
    oq_token_entry entry = {.content = oq_span_of(content), .token.id = (int32_t)json_integer_value(id)};
    entry.special = oq_vocabulary_find(specials, entry.content) != OQ_NO_TOKEN;
    entry.normalized = !entry.special;
    return oq_buffer_append(entries, &entry, sizeof entry, err);
}

static oq_status list_added_tokens(json_t *tokens, const oq_buffer *specials, oq_buffer *entries, oq_error *err) {
    size_t n_specials = specials->size / sizeof(oq_token_entry);
    oq_vocabulary names;
    oq_status status = oq_vocabulary_init(&names, n_specials, err);
    for (size_t i = 0; i < n_specials && status == OQ_OK; i++)
        status = oq_vocabulary_add(&names, ((const oq_token_entry *)specials->data)[i].content, 0, err);
    for (void *at = json_object_iter(tokens); at && status == OQ_OK; at = json_object_iter_next(tokens, at))
        status = list_added_token(json_object_iter_key(at), json_object_iter_value(at), &names, entries, err);
    oq_vocabulary_free(&names);
    return status;
}

int oq_compare_entry_ids(const void *a, const void *b) {
    int32_t left = ((const oq_token_entry *)a)->token.id, right = ((const oq_token_entry *)b)->token.id;
    return (left > right) - (left < right);
}

/* As in transformers, an added_tokens_decoder supersedes the two older files. */
static oq_status list_entries(const char *directory, oq_tokenizer_config *config, oq_buffer *specials, oq_error *err) {
    json_t *decoder = field(config->settings, "added_tokens_decoder");
    oq_buffer *entries = &config->entries;
    if (!decoder) {
        OQ_TRY(oq_json_read_if_present(directory, SPECIAL_TOKENS, &config->special_tokens_map, err));
        OQ_TRY(oq_json_read_if_present(directory, ADDED_TOKENS, &config->added_tokens, err));
    }
    OQ_TRY(list_named_specials(directory, config, specials, err));
    OQ_TRY(list_other_specials(directory, config, specials, err));
    if (decoder)
        OQ_TRY(blame(directory, SETTINGS, list_decoder(decoder, entries, err), err));
    else
        OQ_TRY(blame(directory, ADDED_TOKENS, list_added_tokens(config->added_tokens, specials, entries, err), err));
    if (entries->size)
        qsort(entries->data, entries->size / sizeof(oq_token_entry), sizeof(oq_token_entry), oq_compare_entry_ids);
    return oq_buffer_append(entries, specials->data, specials->size, err);
}

oq_status oq_tokenizer_config_read(oq_tokenizer_source source, const char *vocabulary_file,
                                   const oq_tokenizer_class *classes, size_t n_classes, oq_tokenizer_config *config,
                                   oq_error *err) {
    *config = (oq_tokenizer_config){0};
    OQ_TRY(oq_json_read_if_present(source.path, SETTINGS, &config->settings, err));
    if (json_array_size(field(config->settings, "fast_tokenizer_files")))
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED,
                       "%s: fast_tokenizer_files in " SETTINGS " gives each release of transformers a tokenizer of its "
                       "own; copy the one that you mean to tokenizer.json, and remove the key",
                       source.path);
    OQ_TRY(choose_class(source, vocabulary_file, classes, n_classes, config, err));
    oq_buffer specials = {0};
    oq_status status = list_entries(source.path, config, &specials, err);
    oq_buffer_free(&specials);
    return status;
}

void oq_tokenizer_config_free(oq_tokenizer_config *config) {
    json_decref(config->settings);
    json_decref(config->special_tokens_map);
    json_decref(config->added_tokens);
    oq_buffer_free(&config->entries);
    *config = (oq_tokenizer_config){0};
}
