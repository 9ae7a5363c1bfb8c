/* Splits delimited text into rows and cells. Quotes are those of RFC 4180.
 *
 * libcsv cannot do this: it does not say whether a cell was quoted, which tells "NaN" from a missing value, and it
 * either refuses 5" disks or lets "a" b swallow the rows after it. */
#ifndef OQ_CORPUS_CSV_H
#define OQ_CORPUS_CSV_H

#include "lib/io/buffer.h"
#include "lib/io/span.h"

enum { OQ_NO_SEPARATOR = -1 };

/* A place in the text, and how to read on. A copy goes back to that place. */
typedef struct {
    oq_span text;
    size_t at, line;
    int separator;
    bool padded;         /* spaces at the start of a cell are not part of it */
    bool literal_quotes; /* quotes are characters like any other */
    bool stray_quote;    /* set by a failure that literal_quotes would avoid */
} oq_csv;

typedef struct {
    oq_span text; /* without the quotes around it, but with those inside still doubled */
    bool quoted;
} oq_csv_cell;

typedef struct {
    oq_buffer storage; /* free it after the last row */
    const oq_csv_cell *cells;
    size_t count, line;
    size_t filled, reach; /* how many cells are not blank, and how many there are up to the last of those */
    oq_span text;
} oq_csv_row;

/* Reads the next row that is not blank. At the end of the text its `count` is 0. A failure names the line. */
oq_status oq_csv_next_row(oq_csv *csv, oq_csv_row *row, oq_error *err);

/* Replaces what is in `text` with what the cell stands for, and a NUL that `size` does not count. */
oq_status oq_csv_unquote(oq_csv_cell cell, oq_buffer *text, oq_error *err);

#endif
