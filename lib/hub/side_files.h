/* The files that travel with a model's weights: tokenizer, chat templates, generation settings and licence. */
#ifndef OQ_HUB_SIDE_FILES_H
#define OQ_HUB_SIDE_FILES_H

#include <jansson.h>
#include <stdbool.h>

#include "lib/status.h"

/* `name` is relative to the model directory. Neither config.json nor README.md counts. */
bool oq_is_side_file(const char *name);

/* LICENSE, LICENSE-MODEL, Notice.txt and USE_POLICY.md, but not license_key.txt or customer_notice_draft.docx. */
bool oq_is_legal_name(const char *name);

/* A sorted array of the relative paths of the side files that exist. Some may lie in a subdirectory. A link must
 * lead to a file of its own kind, or into a store like the hub's cache. If it does not, or dangles, a licence is left
 * out and any other file is refused. */
oq_status oq_list_side_files(const char *model_directory, json_t **names, oq_error *err);

/* Refuses what the list would, and tells the user of what it leaves out. A GGUF file has no side files, and passes. */
oq_status oq_check_side_files(const char *model, const oq_progress *progress, oq_error *err);

/* Nobody may read the copy who could not read the original, and a config loses its local paths and
 * credentials. */
oq_status oq_copy_side_file(const char *from, const char *to, oq_error *err);

/* The model card is fetched for its licence, but an output gets one of its own. */
#define OQ_CARD_NAME "README.md"

#endif
