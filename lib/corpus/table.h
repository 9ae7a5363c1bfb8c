/* Reads the rows of a table as records. */
#ifndef OQ_CORPUS_TABLE_H
#define OQ_CORPUS_TABLE_H

#include "lib/corpus/records.h"

/* Whether the text starts with a header, and not with what could as well be prose. */
oq_status oq_starts_like_csv(oq_span text, const char *wanted, bool *alike, oq_error *err);

/* `usual_separator` is the one that the file's name suggests; the header has the last word. */
oq_status oq_read_csv_records(oq_span text, char usual_separator, oq_records *records, oq_error *err);

#endif
