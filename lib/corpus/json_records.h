/* Finds the records in JSON: values one after another, on a line each or not, or a list, or an object around one. */
#ifndef OQ_CORPUS_JSON_RECORDS_H
#define OQ_CORPUS_JSON_RECORDS_H

#include "lib/corpus/records.h"

/* Whether text starts as JSON records do and prose does not. It need not be valid, so that damage is reported. */
bool oq_starts_like_json(oq_span text);

/* Whether each line is one quoted string, as jq prints a field. */
bool oq_is_quoted_lines(oq_span text);

/* A NUL must follow the text. */
oq_status oq_read_json_records(oq_span text, oq_records *records, oq_error *err);

#endif
