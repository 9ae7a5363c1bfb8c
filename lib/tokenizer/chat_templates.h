/* Finds a model's chat templates. The library copies them or hands them to an oq_reader, and never runs one. */
#ifndef OQ_TOKENIZER_CHAT_TEMPLATES_H
#define OQ_TOKENIZER_CHAT_TEMPLATES_H

#include "lib/io/json.h"

/* Adds those of a directory to `metadata`, under GGUF's keys. */
oq_status oq_describe_chat_templates(const char *directory, json_t *metadata, oq_error *err);

typedef struct {
    json_t *templates;      /* under GGUF's keys */
    json_t *special_tokens; /* by the names that templates use, such as bos_token */
} oq_chat_templates;

/* `model` is a directory or a GGUF file. Free them, also after a failure. */
oq_status oq_chat_templates_read(const char *model, oq_chat_templates *found, oq_error *err);
void oq_chat_templates_free(oq_chat_templates *found);

/* NULL if the model has none. */
const char *oq_chat_template(const oq_chat_templates *found, bool has_tools);

#endif
