/* Finds a table's separator and header: those that give a column of text. */
#ifndef OQ_TEXT_CSV_HEADER_H
#define OQ_TEXT_CSV_HEADER_H

#include "lib/text/csv.h"
#include "lib/text/fields.h"

typedef struct {
    oq_csv top, body; /* before the header and after it */
    oq_span text;
    json_t *columns; /* each name with its index, or with -1 if it is repeated; free it, also after a failure */
    size_t width, line;
    size_t titles;   /* rows above it */
    bool names_text; /* a column is the wanted one, or has a known name */
    bool all_words;  /* no name is more than a word, so this is hardly a row of prose */
    bool has_index;  /* the first column has no name */
} oq_csv_header;

/* Without a row that names a column of text, the header is the first row, with the separator that splits it most.
 * `usual_separator` is for when none does. `wanted` is as for oq_choose_fields. */
oq_status oq_find_csv_header(oq_span text, char usual_separator, const char *wanted, oq_csv_header *header,
                             oq_error *err);

/* Whether the text starts with a header, and not with what could as well be prose. */
oq_status oq_starts_like_csv(oq_span text, const char *wanted, bool *alike, oq_error *err);

#endif
