#include "lib/sweep/show/markup.h"

#include <math.h>
#include <utf8proc.h>

#define REPLACEMENT 0xfffd

static const oq_figure dash = {"\u2013"};

/* Takes the first character off the text. */
static int32_t take_character(oq_span *text) {
    int32_t code;
    utf8proc_ssize_t size = utf8proc_iterate((const uint8_t *)text->data, (utf8proc_ssize_t)text->size, &code);
    *text = oq_span_slice(*text, size > 0 ? (size_t)size : 1, text->size);
    if (size <= 0 || code == 0xfffe || code == 0xffff)
        return REPLACEMENT;
    bool is_control = utf8proc_category(code) == UTF8PROC_CATEGORY_CC && code != '\t' && code != '\n';
    /* An override of the writing direction would turn round the figures that follow it. */
    bool turns_text = (code >= 0x202a && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
    return is_control || turns_text ? REPLACEMENT : code;
}

/* Beyond Latin letters the glyph may come from any font, so it gets room to spare. */
static size_t columns_of(int32_t code) {
    return code < 0x250 ? 1 : 2;
}

static void print_character(FILE *out, int32_t code) {
    uint8_t bytes[4];
    if (code == '&' || code == '<' || code == '>' || code == '"' || code == '\'')
        fprintf(out, "&#%d;", (int)code);
    else
        fwrite(bytes, 1, (size_t)utf8proc_encode_char(code, bytes), out);
}

void oq_print_escaped(FILE *out, oq_span text) {
    while (text.size)
        print_character(out, take_character(&text));
}

size_t oq_count_columns(oq_span text) {
    size_t columns = 0;
    while (text.size)
        columns += columns_of(take_character(&text));
    return columns;
}

void oq_print_shortened(FILE *out, oq_span text, size_t columns) {
    size_t total = oq_count_columns(text), kept = total <= columns ? total : (columns - 1) / 2;
    bool cut = false;
    for (size_t before = 0, after; text.size; before = after) {
        int32_t code = take_character(&text);
        after = before + columns_of(code);
        if (after <= kept || total - before <= kept) {
            print_character(out, code);
        } else if (!cut) {
            fputs("\u2026", out);
            cut = true;
        }
    }
}

oq_figure oq_decimals(double value, int decimals, const char *unit) {
    oq_figure figure = dash;
    if (!isnan(value))
        snprintf(figure.text, sizeof figure.text, "%.*f%s", decimals, value, unit);
    return figure;
}

oq_figure oq_significant(double value, int digits) {
    if (isnan(value) || value == 0)
        return oq_decimals(value, 0, "");
    int exponent = (int)floor(log10(fabs(value)));
    if (exponent >= -4 && exponent < 6)
        return oq_decimals(value, exponent < digits ? digits - 1 - exponent : 0, "");
    oq_figure figure;
    snprintf(figure.text, sizeof figure.text, "%.2e", value);
    return figure;
}

oq_size_unit oq_unit_for(double bytes) {
    return bytes >= 1e9   ? (oq_size_unit){1e9, "GB"}
           : bytes >= 1e6 ? (oq_size_unit){1e6, "MB"}
                          : (oq_size_unit){1e3, "kB"};
}

oq_figure oq_size_figure(double bytes) {
    oq_size_unit unit = oq_unit_for(bytes);
    oq_figure figure = dash;
    if (!isnan(bytes))
        snprintf(figure.text, sizeof figure.text, "%.*f\u00a0%s", bytes >= 1e9 ? 2 : 1, bytes / unit.bytes, unit.name);
    return figure;
}

oq_figure oq_time_figure(double seconds) {
    if (seconds >= 6000)
        return oq_decimals(seconds / 3600, 1, "\u00a0h");
    if (seconds >= 100)
        return oq_decimals(seconds / 60, 1, "\u00a0min");
    return oq_decimals(seconds, seconds < 10, "\u00a0s");
}

oq_figure oq_count_figure(double count) {
    oq_figure digits = oq_decimals(fmin(fmax(count, 0), 1e18), 0, ""), figure = {""};
    char *end = figure.text;
    for (const char *digit = digits.text; *digit; digit++) {
        if (digit > digits.text && strlen(digit) % 3 == 0)
            *end++ = ',';
        *end++ = *digit;
    }
    return isnan(count) ? dash : figure;
}
