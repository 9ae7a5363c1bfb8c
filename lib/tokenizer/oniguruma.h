/* Tokenizers' patterns are written for Oniguruma, whose dialect differs from PCRE2's in small, silent ways. */
#ifndef OQ_TOKENIZER_ONIGURUMA_H
#define OQ_TOKENIZER_ONIGURUMA_H

#include "lib/io/buffer.h"
#include "lib/io/span.h"

/* Fills the empty `out` with a pattern that matches the same under PCRE2_UTF, PCRE2_UCP and PCRE2_MULTILINE. Syntax
 * that is not known to carry over is refused by name. */
oq_status oq_translate_oniguruma(oq_span pattern, oq_buffer *out, oq_error *err);

#endif
