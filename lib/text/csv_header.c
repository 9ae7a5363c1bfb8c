#include "lib/text/csv_header.h"

#include <ctype.h>
#include <strings.h>

enum { MOST_TITLES = 8, LONGEST_WORD = 40 };

static bool is_word(const char *name) {
    size_t length = 0;
    while (isalnum((unsigned char)name[length]) || name[length] == '_' || name[length] == '-')
        length++;
    return !name[length] && length <= LONGEST_WORD;
}

static oq_status add_column(oq_csv_header *header, size_t index, oq_buffer *name, oq_error *err) {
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

static oq_status take_as_header(const oq_csv_row *row, const char *wanted, oq_csv_header *header, oq_error *err) {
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
static oq_status scan_rows(const char *wanted, size_t most_titles, oq_csv_row *row, oq_csv_header *header,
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

static bool is_better(const oq_csv_header *one, const oq_csv_header *other) {
    if (one->names_text != other->names_text)
        return one->names_text;
    if (!one->width || !other->width) /* the text is nothing but separators */
        return other->width != 0;
    return one->titles != other->titles ? one->titles < other->titles : one->width > other->width;
}

/* Fails only if the text cannot be read with any of the separators. */
static oq_status try_separators(oq_csv top, const char *separators, const char *wanted, size_t most_titles,
                                oq_csv_header *best, oq_error *err) {
    oq_csv_row row = {0};
    oq_status status = OQ_OK;
    for (const char *separator = separators; *separator && status != OQ_ERR_MEMORY; separator++) {
        top.separator = (unsigned char)*separator;
        oq_csv_header header = {.top = top, .body = top, .columns = json_object()};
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

oq_status oq_find_csv_header(oq_span text, char usual_separator, const char *wanted, oq_csv_header *header,
                             oq_error *err) {
    oq_csv top = {.text = text, .line = 1};
    const char declared[] = {take_declared_separator(&top), '\0'};
    const char *separators = *declared ? declared : usual_separator == '\t' ? "\t,;|" : ",;\t|";
    *header = (oq_csv_header){0};
    OQ_TRY(try_separators(top, separators, wanted, 0, header, err));
    if (!header->names_text) {
        oq_csv_header lower = {0};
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
    oq_csv_header header = {0};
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
