/* Takes records that are chats through the model's template, by way of the caller's reader. Each is encoded on its own,
 * so its ids are those that the model would be given. */
#ifndef OQ_CORPUS_CHATS_H
#define OQ_CORPUS_CHATS_H

#include "lib/corpus/fields.h"
#include "lib/io/buffer.h"
#include "lib/tokenizer/chat_templates.h"
#include "lib/tokenizer/tokenizer.h"

/* Set the first four, and leave the rest zero. */
typedef struct {
    oq_tokenizer_source model;
    const oq_reader *reader; /* may be NULL */
    bool drops_roles, is_scored;

    oq_chat_templates templates; /* these two are read at the first chat */
    oq_tokenizer *tokenizer;
    oq_buffer ids;  /* of the chats of all files, as int32_t */
    bool saw_roles; /* in any record, rendered or not */
} oq_chats;

void oq_chats_free(oq_chats *chats);

/* The fields of a record that go to the template beside its turns. It ends in NULL. */
extern const char *const oq_chat_extras[];

/* Appends to `ids` if the fields are turns with roles, and there is a template and a reader to run it. Otherwise
 * `is_rendered` is false. `record` has the extras, and may be NULL. */
oq_status oq_render_chat(oq_chats *chats, const oq_fields *fields, const json_t *record, const oq_progress *progress,
                         oq_buffer *ids, bool *is_rendered, oq_error *err);

/* For a note on records whose roles were dropped. */
const char *oq_why_roles_are_dropped(const oq_chats *chats);

#endif
