#include "lib/corpus/chats.h"

#include <stdlib.h>

const char *const oq_chat_extras[] = {"tools", "documents", "chat_template_kwargs", NULL};

void oq_chats_free(oq_chats *chats) {
    oq_chat_templates_free(&chats->templates);
    oq_tokenizer_close(chats->tokenizer);
    oq_buffer_free(&chats->ids);
}

static bool can_render(const oq_chats *chats) {
    return chats->reader && chats->reader->render && !chats->drops_roles;
}

static bool are_turns(const json_t *list) {
    for (size_t i = 0; i < json_array_size(list); i++)
        if (!oq_is_chat_turn(json_array_get(list, i)))
            return false;
    return json_is_array(list);
}

/* A table has no lists, so a cell may spell one. */
static json_t *turns_in(const char *name, json_t *value) {
    json_t *list = NULL;
    oq_error is_text;
    if (json_is_array(value))
        list = json_incref(value);
    else if (json_is_string(value) && oq_is_chat_field(name) &&
             oq_json_parse(json_string_value(value), json_string_length(value), name, &list, &is_text) != OQ_OK)
        return NULL;
    return oq_json_unless(!are_turns(list), list);
}

/* Joins a system prompt and lists of turns, such as a prompt and its completion. Any other text makes it no chat. */
static oq_status gather_turns(const oq_fields *fields, json_t *messages, bool *is_chat, oq_error *err) {
    size_t listed = 0;
    bool has_other_text = fields->rest != NULL;
    for (size_t i = 0; i < fields->count && !has_other_text; i++) {
        json_t *value = fields->values[i], *turns = turns_in(fields->names[i], value);
        int failed = 0;
        if (turns)
            failed = json_array_extend(messages, turns);
        else if (json_string_length(value) && oq_is_system_field(fields->names[i]))
            failed = json_array_append_new(messages, json_pack("{s:s, s:O}", "role", "system", "content", value));
        else
            has_other_text = oq_is_filled(value);
        listed += json_array_size(turns);
        json_decref(turns);
        if (failed)
            return OQ_NO_MEMORY(err);
    }
    *is_chat = listed && !has_other_text;
    return OQ_OK;
}

static char *describe(const oq_chats *chats, json_t *messages, const json_t *record) {
    json_t *chat = json_pack("{s:O, s:O}", "messages", messages, "special_tokens", chats->templates.special_tokens);
    int failed = 0;
    for (const char *const *key = oq_chat_extras; *key; key++)
        if (oq_is_filled(json_object_get(record, *key)))
            failed |= json_object_set(chat, *key, json_object_get(record, *key));
    char *text = failed ? NULL : json_dumps(chat, JSON_COMPACT);
    json_decref(chat);
    return text;
}

static oq_status encode(oq_chats *chats, const char *text, size_t size, oq_buffer *ids, oq_error *err) {
    int32_t *own;
    size_t count;
    if (!chats->tokenizer)
        OQ_TRY(oq_tokenizer_open(chats->model, &chats->tokenizer, err));
    OQ_TRY(oq_tokenizer_encode(chats->tokenizer, text, size, &own, &count, err));
    oq_status status = count ? oq_buffer_append(ids, own, count * sizeof *own, err)
                             : OQ_FAIL(err, OQ_ERR_INPUT,
                                       "the model's chat template makes no tokens of this chat; to read chats without "
                                       "their roles, give --no-chat-template");
    free(own);
    return status;
}

static oq_status render(oq_chats *chats, json_t *messages, const json_t *record, const oq_progress *progress,
                        oq_buffer *ids, bool *is_rendered, oq_error *err) {
    if (!chats->templates.templates)
        OQ_TRY(oq_chat_templates_read(chats->model.path, &chats->templates, err));
    const char *source = oq_chat_template(&chats->templates, oq_is_filled(json_object_get(record, "tools"))), *text;
    if (!source)
        return OQ_OK;
    size_t size;
    char *chat = describe(chats, messages, record);
    oq_status status = chat ? chats->reader->render(chats->reader->context, source, chat, progress, &text, &size, err)
                            : OQ_NO_MEMORY(err);
    free(chat);
    OQ_TRY(status);
    *is_rendered = chats->saw_roles = true;
    return encode(chats, text, size, ids, err);
}

oq_status oq_render_chat(oq_chats *chats, const oq_fields *fields, const json_t *record, const oq_progress *progress,
                         oq_buffer *ids, bool *is_rendered, oq_error *err) {
    *is_rendered = false;
    if (!can_render(chats))
        return OQ_OK;
    bool is_chat = false;
    json_t *messages = json_array();
    oq_status status = gather_turns(fields, messages, &is_chat, err);
    if (status == OQ_OK && is_chat)
        status = render(chats, messages, record, progress, ids, is_rendered, err);
    json_decref(messages);
    return status;
}

#define USE_PIP(verb)                                                                                                  \
    "; the omniq-" verb " that pip installs (python -m omniq " verb ") applies the model's chat template"

const char *oq_why_roles_are_dropped(const oq_chats *chats) {
    if (chats->drops_roles)
        return ", as --no-chat-template asks";
    if (!can_render(chats))
        return chats->is_scored ? USE_PIP("eval") : USE_PIP("calibrate");
    if (chats->templates.templates && !oq_chat_template(&chats->templates, false))
        return ", since the model has no chat template";
    return ", since only whole lists of turns that each have a role go through the chat template";
}
