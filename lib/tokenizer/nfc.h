/* Unicode normalization form C. */
#ifndef OQ_TOKENIZER_NFC_H
#define OQ_TOKENIZER_NFC_H

#include "lib/io/buffer.h"
#include "lib/io/span.h"

/* Appends the composed form of `text`, which must be valid UTF-8. */
oq_status oq_append_nfc(oq_buffer *out, oq_span text, oq_error *err);

#endif
