#include "lib/corpus/table.h"

#include <ctype.h>
#include <strings.h>

#include "lib/corpus/csv.h"

/* ---- The separator and the header: those that give a column of text ---- */

typedef struct {
    oq_csv top, body; /* before the header and after it */
    oq_span text;
    json_t *columns; /* each name with its index, or with -1 if it is repeated; free it, also after a failure */
    size_t width, line;
    size_t titles;   /* rows above it */
    bool names_text; /* a column is the wanted one, or has a known name */
    bool all_words;  /* no name is more than a word, so this is hardly a row of prose */
    bool has_index;  /* the first column has no name */
} table_header;

enum { MOST_TITLES = 8, LONGEST_WORD = 40 };

static bool is_word(const char *name) {
    size_t length = 0;
    while (isalnum((unsigned char)name[length]) || name[length] == '_' || name[length] == '-')
        length++;
    return !name[length] && length <= LONGEST_WORD;
}

static oq_status add_column(table_header *header, size_t index, oq_buffer *name, oq_error *err) {
    while (name->size && isspace((unsigned char)name->data[name->size - 1]))
        name->data[--name->size] = '\0';
    const char *key = name->data + strspn(name->data, " \t");
    if (!*key || strncmp(key, "Unnamed: ", strlen("Unnamed: ")) == 0) { /* pandas' index, before and after rereading */
        header->has_index |= index == 0;
        return OQ_OK;
    }
    header->all_words &= is_word(key);
    json_t *place = json_integer(json_object_get(header->columns, key) ? -1 : (json_int_t)index);
    return json_object_set_new_nocheck(header->columns, key, place) == 0 ? OQ_OK : OQ_NO_MEMORY(err);
}

static oq_status take_as_header(const oq_csv_row *row, const char *wanted, table_header *header, oq_error *err) {
    json_object_clear(header->columns);
    header->text = row->text;
    header->width = row->count;
    header->line = row->line;
    header->all_words = true;
    header->has_index = false;
    oq_buffer name = {0};
    oq_status status = OQ_OK;
    for (size_t i = 0; i < row->count && status == OQ_OK; i++)
        if ((status = oq_csv_unquote(row->cells[i], &name, err)) == OQ_OK)
            status = add_column(header, i, &name, err);
    oq_buffer_free(&name);
    OQ_TRY(status);
    oq_fields fields;
    header->names_text = oq_choose_fields(header->columns, wanted, &fields, err) != OQ_OK || fields.count;
    return OQ_OK;
}

/* Not for a row's first cell, before which there may be nothing. */
static bool follows_space(oq_csv_cell cell) {
    return cell.text.data[cell.quoted ? -2 : -1] == ' ';
}

/* A title fills one cell, so the search ends at a row that fills more. */
static oq_status scan_rows(const char *wanted, size_t most_titles, oq_csv_row *row, table_header *header,
                           oq_error *err) {
    for (;; header->titles++) {
        OQ_TRY(oq_csv_next_row(&header->body, row, err));
        OQ_TRY(take_as_header(row, wanted, header, err));
        if (header->names_text || row->filled != 1 || header->titles == most_titles)
            break;
    }
    header->body.padded = row->count > 1 && follows_space(row->cells[1]);
    return OQ_OK;
}

static bool is_better(const table_header *one, const table_header *other) {
    if (one->names_text != other->names_text)
        return one->names_text;
    if (!one->width || !other->width) /* the text is nothing but separators */
        return other->width != 0;
    return one->titles != other->titles ? one->titles < other->titles : one->width > other->width;
}

/* Fails only if the text cannot be read with any of the separators. */
static oq_status try_separators(oq_csv top, const char *separators, const char *wanted, size_t most_titles,
                                table_header *best, oq_error *err) {
    oq_csv_row row = {0};
    oq_status status = OQ_OK;
    for (const char *separator = separators; *separator && status != OQ_ERR_MEMORY; separator++) {
        top.separator = (unsigned char)*separator;
        table_header header = {.top = top, .body = top, .columns = json_object()};
        header.body.padded = true;
        status = header.columns ? scan_rows(wanted, most_titles, &row, &header, err) : OQ_NO_MEMORY(err);
        if (status == OQ_OK && (!best->columns || is_better(&header, best))) {
            json_decref(best->columns);
            *best = header;
        } else {
            json_decref(header.columns);
        }
    }
    oq_buffer_free(&row.storage);
    return best->columns && status != OQ_ERR_MEMORY ? OQ_OK : status;
}

/* Steps over a first line such as `sep=;`, with which Excel is told the separator, and returns that or NUL. */
static char take_declared_separator(oq_csv *csv) {
    size_t at = oq_span_has(csv->text, 0, '"');
    oq_span rest = oq_span_slice(csv->text, at, csv->text.size);
    if (rest.size < 6 || strncasecmp(rest.data, "sep=", 4) != 0 ||
        (!ispunct((unsigned char)rest.data[4]) && rest.data[4] != '\t'))
        return '\0';
    const char *end = memchr(rest.data, '\n', rest.size);
    if (!end)
        return '\0';
    csv->at = (size_t)(end - csv->text.data) + 1;
    csv->line++;
    return rest.data[4];
}

/* Without a row that names a column of text, the header is the first row, with the separator that splits it most.
 * `usual_separator` is for when none does. `wanted` is as for oq_choose_fields. */
static oq_status find_csv_header(oq_span text, char usual_separator, const char *wanted, table_header *header,
                                 oq_error *err) {
    oq_csv top = {.text = text, .line = 1};
    const char declared[] = {take_declared_separator(&top), '\0'};
    const char *separators = *declared ? declared : usual_separator == '\t' ? "\t,;|" : ",;\t|";
    *header = (table_header){0};
    OQ_TRY(try_separators(top, separators, wanted, 0, header, err));
    if (!header->names_text) {
        table_header lower = {0};
        oq_status status = try_separators(top, separators, wanted, MOST_TITLES, &lower, err);
        /* Under the wrong separator every row passes for a title, and any line that says "text" for a header. */
        bool found = lower.names_text && (lower.width > 1 || header->width == 1);
        json_decref(found ? header->columns : lower.columns);
        if (found)
            *header = lower;
        if (status == OQ_ERR_MEMORY)
            return status;
    }
    /* One column does not show its separator, and whichever it was, the writer has left the others unquoted. */
    if (header->names_text && header->width == 1 && !*declared)
        header->body.separator = OQ_NO_SEPARATOR;
    return OQ_OK;
}

oq_status oq_starts_like_csv(oq_span text, const char *wanted, bool *alike, oq_error *err) {
    oq_csv top = {.text = text, .line = 1};
    *alike = take_declared_separator(&top) != '\0';
    if (*alike)
        return OQ_OK;
    table_header header = {0};
    oq_status status = try_separators(top, ",;\t|", wanted, 0, &header, err);
    if (status == OQ_OK && wanted && header.names_text)
        *alike = true;
    else if (status == OQ_OK && header.width == 1)
        *alike = json_object_get(header.columns, "text") != NULL; /* "Text" or "Content" may be a heading */
    else if (status == OQ_OK && header.names_text)
        *alike = header.all_words || !header.body.padded;
    else if (status == OQ_OK)
        *alike = header.all_words && !header.body.padded && json_object_size(header.columns) > 1 &&
                 isalpha((unsigned char)*json_object_iter_key(json_object_iter(header.columns)));
    json_decref(header.columns);
    return status == OQ_ERR_MEMORY ? status : OQ_OK;
}

/* ---- The rows below it ---- */

typedef struct {
    oq_records *records;
    table_header header;
    oq_fields columns; /* those that are read; their values are their indices */
    size_t reach;      /* how many cells a row needs to have all but the extra ones */
    bool headless, tabs;
    oq_csv_row row;
    oq_buffer cell;
} table;

/* As pandas, R and databases can write a missing value. */
static bool is_missing(oq_csv_cell cell) {
    return !cell.quoted && (oq_span_equal(cell.text, OQ_SPAN("NaN")) || oq_span_equal(cell.text, OQ_SPAN("nan")) ||
                            oq_span_equal(cell.text, OQ_SPAN("NA")) || oq_span_equal(cell.text, OQ_SPAN("NULL")) ||
                            oq_span_equal(cell.text, OQ_SPAN("\\N")));
}

static oq_status choose_columns(table *t, oq_error *err) {
    const table_header *header = &t->header;
    const char *wanted = t->records->field;
    OQ_TRY(oq_choose_fields(header->columns, wanted, &t->columns, err));
    if (!t->columns.count && !wanted && json_object_size(header->columns) == 1) {
        void *only = json_object_iter(header->columns);
        t->headless = !header->all_words && !header->has_index;
        /* Not under its own name, which may be a whole document and would be hashed for every row. */
        t->columns = (oq_fields){1, {"the only column"}, {json_object_iter_value(only)}, NULL};
    } else if (!t->columns.count && wanted) {
        return OQ_FAIL(err, OQ_ERR_INPUT, "there is no column '%s'; give --text-field one of %s", wanted,
                       oq_list_keys(header->columns).text);
    } else if (!t->columns.count) {
        return OQ_FAIL(err, OQ_ERR_INPUT,
                       "cannot tell which column holds the text; line %zu has %s; pick one with --text-field KEY, or "
                       "start the file with a header that calls it 'text'",
                       header->line, oq_list_keys(header->columns).text);
    }
    for (size_t i = 0; i < t->columns.count; i++) {
        json_int_t index = json_integer_value(t->columns.values[i]);
        if (index < 0)
            return OQ_FAIL(err, OQ_ERR_INPUT, "line %zu gives two columns of text the same name; rename one",
                           header->line);
        if (wanted || !oq_is_extra_field(t->columns.names[i]))
            t->reach = (size_t)index < t->reach ? t->reach : (size_t)index + 1;
    }
    return OQ_OK;
}

static oq_status add_row(table *t, oq_error *err) {
    oq_fields cells = t->columns;
    oq_status status = OQ_OK;
    for (cells.count = 0; cells.count < t->columns.count && status == OQ_OK; cells.count++) {
        size_t index = (size_t)json_integer_value(t->columns.values[cells.count]);
        oq_csv_cell cell = index < t->row.count ? t->row.cells[index] : (oq_csv_cell){.text = OQ_SPAN("NA")};
        status = oq_csv_unquote(cell, &t->cell, err);
        json_t *value =
            status != OQ_OK || is_missing(cell) ? json_null() : json_stringn_nocheck(t->cell.data, t->cell.size);
        cells.values[cells.count] = value;
        if (!value)
            status = OQ_NO_MEMORY(err);
    }
    if (status == OQ_OK)
        status = oq_records_add_fields(t->records, &cells, err);
    for (size_t i = 0; i < cells.count; i++)
        json_decref(cells.values[i]);
    if (status != OQ_OK)
        oq_add_context(err, "line %zu", t->row.line);
    return status;
}

/* Writers drop empty cells from the end of a row, or end every row with a separator. Any other width means that a
 * separator or a line end in the text was not quoted. */
static oq_status read_rows(table *t, oq_csv *csv, oq_error *err) {
    const oq_csv_row *row = &t->row;
    size_t width = t->header.width, widest = 0, narrowest = csv->literal_quotes ? width : t->reach;
    for (;;) {
        OQ_TRY(oq_csv_next_row(csv, &t->row, err));
        if (!row->count)
            return OQ_OK;
        if (!t->headless && oq_span_equal(row->text, t->header.text)) /* from files that were joined */
            continue;
        if (!widest)
            widest = row->count > width ? row->count : width;
        if (row->count < narrowest || row->count > widest || row->reach > width)
            return OQ_FAIL(err, OQ_ERR_INPUT,
                           "line %zu has %zu field%s, but line %zu has %zu; put quotes around text that holds the "
                           "separator or a line end",
                           row->line, row->count, row->count == 1 ? "" : "s", t->header.line, width);
        OQ_TRY(add_row(t, err));
    }
}

/* Tab-separated files are written both with CSV's quoting and with none. */
static oq_status read_body(table *t, oq_error *err) {
    oq_csv start = t->headless ? t->header.top : t->header.body, csv = start;
    oq_status status = read_rows(t, &csv, err);
    if (status == OQ_OK || !csv.stray_quote || !t->tabs)
        return status;
    oq_records_clear(t->records);
    start.literal_quotes = true;
    oq_error second;
    if (read_rows(t, &start, &second) != OQ_OK)
        return status;
    OQ_REMARK_ON(t->records->progress, t->records->name,
                 ": taking quotes as part of the text, since line %zu does not use them as CSV does", csv.line);
    return OQ_OK;
}

static oq_status read_table(table *t, oq_span text, char usual_separator, oq_error *err) {
    oq_records *records = t->records;
    const table_header *header = &t->header;
    OQ_TRY(find_csv_header(text, usual_separator, records->field, &t->header, err));
    if (!header->width)
        return OQ_OK;
    t->tabs = (header->width > 1 ? header->body.separator : usual_separator) == '\t';
    OQ_TRY(choose_columns(t, err));
    OQ_TRY(read_body(t, err));
    if (header->titles)
        OQ_REMARK_ON(records->progress, records->name, ": skipping what stands above the header on line %zu",
                     header->line);
    if (header->names_text)
        return oq_records_offer(records, header->columns, err);
    if (t->headless)
        OQ_REMARK_ON(records->progress, records->name,
                     ": reading its only column, and taking what is on line %zu as text", header->line);
    else
        OQ_REMARK_ON(records->progress, records->name,
                     ": reading its only column, and taking %s on line %zu as the header",
                     oq_list_keys(header->columns).text, header->line);
    return OQ_OK;
}

oq_status oq_read_csv_records(oq_span text, char usual_separator, oq_records *records, oq_error *err) {
    table t = {.records = records};
    oq_status status = read_table(&t, text, usual_separator, err);
    json_decref(t.header.columns);
    oq_buffer_free(&t.row.storage);
    oq_buffer_free(&t.cell);
    if (status != OQ_OK)
        oq_add_context(err, "%s", records->name);
    return status;
}
