/* A model directory's chat templates as GGUF metadata. They are copied, never run. */
#ifndef OQ_TEXT_CHAT_TEMPLATES_H
#define OQ_TEXT_CHAT_TEMPLATES_H

#include "lib/io/json.h"

/* As in transformers, .jinja files come before tokenizer_config.json. A processor's chat_template.json comes last. */
oq_status oq_describe_chat_templates(const char *directory, json_t *metadata, oq_error *err);

#endif
