/* The files that travel with a model's weights: tokenizer, chat templates, generation settings and licence. */
#ifndef OQ_HUB_SIDE_FILES_H
#define OQ_HUB_SIDE_FILES_H

#include <jansson.h>
#include <stdbool.h>

#include "lib/status.h"

/* `name` is relative to the model directory. Neither config.json nor README.md counts. */
bool oq_is_side_file(const char *name);

/* A sorted array of the relative paths of the side files that exist. Some may lie in a subdirectory. */
oq_status oq_list_side_files(const char *model_directory, json_t **names, oq_error *err);

/* The model card is fetched for its licence, but an output gets one of its own. */
#define OQ_CARD_NAME "README.md"

#endif
