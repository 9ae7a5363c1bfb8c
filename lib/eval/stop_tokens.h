/* The tokens with which a model ends its text. */
#ifndef OQ_EVAL_STOP_TOKENS_H
#define OQ_EVAL_STOP_TOKENS_H

#include "lib/formats/checkpoint.h"

/* Gives a JSON array of ids, which may be empty. Release it after a failure too. */
oq_status oq_read_stop_tokens(const oq_checkpoint *checkpoint, json_t **ids, oq_error *err);

bool oq_is_stop_token(const json_t *ids, int32_t token);

#endif
