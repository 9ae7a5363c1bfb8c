/* From token ids back to text. */
#ifndef OQ_TEXT_DECODE_H
#define OQ_TEXT_DECODE_H

#include "lib/text/tokenizer_parts.h"

/* Appends what oq_tokenizer_decode describes. It undoes the stages that encode, since only tokenizer.json has a
 * decoder of its own. */
oq_status oq_decode_ids(const oq_tokenizer_parts *parts, const int32_t *ids, size_t count, oq_buffer *text,
                        oq_error *err);

#endif
