#include "tools/columns.h"

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>
#include <utf8proc.h>

#define DIVIDER " | "
#define NARROWEST_COLUMN 28
#define WIDEST_COLUMN 80
#define TAB "    "

/* A character as it is shown. */
typedef struct {
    const char *bytes;
    size_t size, width;
    const char *next; /* in the text */
} glyph;

static glyph glyph_at(const char *text) {
    int32_t code;
    utf8proc_ssize_t size = utf8proc_iterate((const uint8_t *)text, (utf8proc_ssize_t)strnlen(text, 4), &code);
    const char *next = text + (size > 0 ? size : 1);
    if (code == '\t')
        return (glyph){TAB, strlen(TAB), strlen(TAB), next};
    /* Overrides of the writing direction would spill into the other column. */
    bool breaks_layout = (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
    if (size <= 0 || breaks_layout || utf8proc_category(code) == UTF8PROC_CATEGORY_CC)
        return (glyph){"\ufffd", strlen("\ufffd"), 1, next};
    return (glyph){text, (size_t)size, (size_t)utf8proc_charwidth(code), next};
}

static size_t line_break_size(const char *text) {
    return text[0] == '\n' ? 1 : text[0] == '\r' && text[1] == '\n' ? 2 : 0;
}

/* Where a line of at most `width` cells ends: between words if it can. */
static const char *find_line_end(const char *text, size_t width) {
    const char *at = text, *word_end = NULL;
    for (size_t used = 0; *at && !line_break_size(at);) {
        glyph g = glyph_at(at);
        if (*at == ' ' && at > text && at[-1] != ' ')
            word_end = at;
        used += g.width;
        if (used > width && at > text)
            return word_end ? word_end : at;
        at = g.next;
    }
    return at;
}

/* Prints the next line without a line break, moves `text` past it, and returns its width. */
static size_t print_line(const char **text, size_t width) {
    const char *end = find_line_end(*text, width);
    size_t used = 0;
    while (*text < end) {
        glyph g = glyph_at(*text);
        fwrite(g.bytes, 1, g.size, stdout);
        used += g.width;
        *text = g.next;
    }
    *text += strspn(*text, " ");
    *text += line_break_size(*text);
    return used;
}

static void print_wrapped(const char *text, size_t width) {
    do {
        print_line(&text, width);
        putchar('\n');
    } while (*text);
}

void print_passage(const char *text) {
    print_wrapped(text, SIZE_MAX);
}

static void print_rule(size_t width, const char *ending) {
    while (width--)
        putchar('-');
    fputs(ending, stdout);
}

static void print_rows(const char *left, const char *right, size_t width) {
    do {
        size_t used = print_line(&left, width);
        printf("%*s%s", (int)(width - used), "", DIVIDER);
        print_line(&right, width);
        putchar('\n');
    } while (*left || *right);
}

static size_t terminal_width(void) {
    const char *setting = getenv("COLUMNS");
    long columns = setting ? strtol(setting, NULL, 10) : 0;
    struct winsize size;
    if (columns > 0)
        return (size_t)columns;
    return ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col ? size.ws_col : 80;
}

static void print_with_heading(passage p, size_t width) {
    print_wrapped(p.heading, width);
    print_rule(width, "\n");
    print_wrapped(p.text, width);
}

void print_side_by_side(passage left, passage right) {
    size_t total = terminal_width();
    if (total < NARROWEST_COLUMN + strlen(DIVIDER) + NARROWEST_COLUMN) {
        print_with_heading(left, total);
        putchar('\n');
        print_with_heading(right, total);
        return;
    }
    size_t half = (total - strlen(DIVIDER)) / 2, width = half < WIDEST_COLUMN ? half : WIDEST_COLUMN;
    print_rows(left.heading, right.heading, width);
    print_rule(width, "-+-");
    print_rule(width, "\n");
    print_rows(left.text, right.text, width);
}
