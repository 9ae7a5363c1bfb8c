/* A string or a regular expression, and the search for its matches, through Oniguruma. */
#ifndef OQ_TOKENIZER_PATTERN_H
#define OQ_TOKENIZER_PATTERN_H

#include <stdint.h>

#include "lib/io/span.h"
#include "lib/status.h"

typedef struct oq_pattern oq_pattern;

typedef enum {
    OQ_PATTERN_LITERAL,
    OQ_PATTERN_REGEX,  /* in Oniguruma's own dialect, as in the `tokenizers` library */
    OQ_PATTERN_PYTHON, /* in that of Python's `re` */
} oq_pattern_syntax;

/* Free the pattern, also after a failure. */
oq_status oq_pattern_compile(oq_span source, oq_pattern_syntax syntax, oq_pattern **pattern, oq_error *err);

/* The same for an OQ_PATTERN_REGEX that may be hostile. It is slower, but its work is bounded. */
oq_status oq_pattern_compile_metered(oq_span source, oq_pattern **pattern, oq_error *err);
void oq_pattern_free(oq_pattern *pattern);

/* As Python's re.match. The pattern must not be metered. */
bool oq_pattern_matches_start(const oq_pattern *pattern, const char *text);

/* The work that metered patterns may do for a text. Zeroed, it allows a little, for short texts. */
typedef struct {
    uint64_t text_bytes, steps;
} oq_meter;

/* Zero it before the first search. */
typedef struct {
    size_t start, end;
    bool found;
} oq_match;

/* Moves `match` to the next one in `text`, which must be valid UTF-8. When there is none, `found` is false and both
 * offsets are the end of the text. An empty match directly after another match is passed over. */
oq_status oq_pattern_next(oq_pattern *pattern, oq_span text, oq_meter *meter, oq_match *match, oq_error *err);

#endif
