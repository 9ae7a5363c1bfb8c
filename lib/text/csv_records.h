/* Reads the rows of a table as records. */
#ifndef OQ_TEXT_CSV_RECORDS_H
#define OQ_TEXT_CSV_RECORDS_H

#include "lib/text/records.h"

/* `usual_separator` is the one that the file's name suggests; the header has the last word. */
oq_status oq_read_csv_records(oq_span text, char usual_separator, oq_records *records, oq_error *err);

#endif
