#include "lib/corpus/csv.h"

enum { MOST_FIELDS = 1 << 20 }; /* each takes memory, however empty */

static bool at_separator(const oq_csv *csv) {
    return csv->at < csv->text.size && (unsigned char)csv->text.data[csv->at] == csv->separator;
}

static bool at_cell_end(const oq_csv *csv) {
    return csv->at == csv->text.size || at_separator(csv) || csv->text.data[csv->at] == '\n' ||
           csv->text.data[csv->at] == '\r';
}

static void skip_padding(oq_csv *csv) {
    while (oq_span_has(csv->text, csv->at, ' ') && !at_separator(csv))
        csv->at++;
}

static oq_status read_quoted(oq_csv *csv, oq_csv_cell *cell, oq_error *err) {
    oq_span text = csv->text;
    size_t start = csv->at + 1, end = start, first_line = csv->line;
    while (end < text.size && (text.data[end] != '"' || oq_span_has(text, end + 1, '"')))
        end += text.data[end] == '"' ? 2 : 1;
    if (end == text.size)
        return OQ_FAIL(err, OQ_ERR_INPUT,
                       "line %zu opens a quote that is never closed; close it, or download the file again if it is cut "
                       "short",
                       first_line);
    *cell = (oq_csv_cell){oq_span_slice(text, start, end), true};
    csv->line += oq_count_lines(cell->text);
    csv->at = end + 1;
    skip_padding(csv);
    csv->stray_quote = !at_cell_end(csv);
    if (csv->stray_quote)
        return OQ_FAIL(err, OQ_ERR_INPUT,
                       "line %zu goes on after the end of a quote that line %zu opens; inside a quoted field, write \" "
                       "as \"\"",
                       csv->line, first_line);
    return OQ_OK;
}

static oq_status read_cell(oq_csv *csv, oq_csv_cell *cell, oq_error *err) {
    if (csv->padded)
        skip_padding(csv);
    if (!csv->literal_quotes && oq_span_has(csv->text, csv->at, '"'))
        return read_quoted(csv, cell, err);
    size_t start = csv->at;
    while (!at_cell_end(csv))
        csv->at++;
    *cell = (oq_csv_cell){oq_span_slice(csv->text, start, csv->at), false};
    return OQ_OK;
}

static oq_status read_row(oq_csv *csv, oq_csv_row *row, oq_error *err) {
    /* Files that were joined with cat keep their byte-order marks. */
    if (oq_span_starts_with(oq_span_slice(csv->text, csv->at, csv->text.size), OQ_SPAN(OQ_BYTE_ORDER_MARK)))
        csv->at += strlen(OQ_BYTE_ORDER_MARK);
    size_t start = csv->at;
    row->storage.size = row->count = 0;
    row->line = csv->line;
    for (bool more = true; more; csv->at += more) {
        if (row->count == MOST_FIELDS)
            return OQ_FAIL(err, OQ_ERR_INPUT, "line %zu has more than %d fields; check that the file is a table",
                           row->line, MOST_FIELDS);
        oq_csv_cell cell;
        OQ_TRY(read_cell(csv, &cell, err));
        OQ_TRY(oq_buffer_append(&row->storage, &cell, sizeof cell, err));
        row->count++;
        if (oq_skip_space(cell.text, 0) < cell.text.size) {
            row->filled++;
            row->reach = row->count;
        }
        more = at_separator(csv);
    }
    row->cells = (const oq_csv_cell *)row->storage.data;
    row->text = oq_span_slice(csv->text, start, csv->at);
    csv->line += oq_span_has(csv->text, csv->at, '\n');
    csv->at += csv->at < csv->text.size;
    return OQ_OK;
}

oq_status oq_csv_next_row(oq_csv *csv, oq_csv_row *row, oq_error *err) {
    row->filled = row->reach = 0;
    while (!row->filled && csv->at < csv->text.size)
        OQ_TRY(read_row(csv, row, err));
    if (!row->filled)
        row->count = 0;
    return OQ_OK;
}

oq_status oq_csv_unquote(oq_csv_cell cell, oq_buffer *text, oq_error *err) {
    text->size = 0;
    OQ_TRY(oq_buffer_reserve(text, cell.text.size + 1, err));
    for (size_t i = 0; i < cell.text.size; i += cell.quoted && cell.text.data[i] == '"' ? 2 : 1)
        text->data[text->size++] = cell.text.data[i];
    text->data[text->size] = '\0';
    return OQ_OK;
}
