/* A stretch of UTF-8 text that belongs to someone else. It may hold NULs and need not end in one. */
#ifndef OQ_IO_SPAN_H
#define OQ_IO_SPAN_H

#include <stdbool.h>
#include <string.h>

typedef struct {
    const char *data;
    size_t size;
} oq_span;

#define OQ_BYTE_ORDER_MARK "\xef\xbb\xbf"
#define OQ_SPAN(literal) ((oq_span){(literal), sizeof(literal) - 1})

static inline oq_span oq_span_of(const char *string) {
    return (oq_span){string, strlen(string)};
}

static inline oq_span oq_span_slice(oq_span text, size_t start, size_t end) {
    return (oq_span){text.data + start, end - start};
}

static inline bool oq_span_starts_with(oq_span text, oq_span prefix) {
    return text.size >= prefix.size && (!prefix.size || memcmp(text.data, prefix.data, prefix.size) == 0);
}

static inline bool oq_span_equal(oq_span a, oq_span b) {
    return a.size == b.size && oq_span_starts_with(a, b);
}

static inline bool oq_span_has(oq_span text, size_t at, char wanted) {
    return at < text.size && text.data[at] == wanted;
}

/* Where the ASCII white space that starts at `at` ends. */
static inline size_t oq_skip_space(oq_span text, size_t at) {
    while (at < text.size && (text.data[at] == ' ' || (text.data[at] >= '\t' && text.data[at] <= '\r')))
        at++;
    return at;
}

/* How many lines end in the text. */
static inline size_t oq_count_lines(oq_span text) {
    size_t count = 0;
    for (size_t i = 0; i < text.size; i++)
        count += text.data[i] == '\n';
    return count;
}

/* Where the character that starts at `at` ends. */
static inline size_t oq_next_character(oq_span text, size_t at) {
    do
        at++;
    while (at < text.size && (text.data[at] & 0xc0) == 0x80);
    return at;
}

/* Where the character that ends at `at` starts. Needs at > 0. */
static inline size_t oq_previous_character(oq_span text, size_t at) {
    do
        at--;
    while (at > 0 && (text.data[at] & 0xc0) == 0x80);
    return at;
}

/* The precision with which "%.*s" quotes a span in a message: all of it, or as many whole characters as fit. */
static inline int oq_quoted_size(oq_span text) {
    return (int)(text.size <= 200 ? text.size : oq_previous_character(text, 201));
}

#endif
