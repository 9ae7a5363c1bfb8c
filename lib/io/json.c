#include "lib/io/json.h"

#include <ctype.h>
#include <errno.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <zlib.h>

#include "lib/io/files.h"
#include "lib/io/span.h"
#include "lib/io/unicode.h"

/* Jansson spends up to 230 bytes on a value that two bytes spell, and each level indents every line that is written. */
enum { DEEPEST_NESTING = 128, FREE_VALUES = 1 << 22, BYTES_PER_VALUE = 32 };

/* Copies one token that lies outside any string, perhaps changed, and returns its length. */
typedef size_t token_rewriter(const char *token, FILE *out);

static long escaped_unit(const char *at) {
    if (at[0] != '\\' || at[1] != 'u' || strspn(at + 2, "0123456789abcdefABCDEF") < 4)
        return -1;
    char digits[5] = {at[2], at[3], at[4], at[5], '\0'};
    return strtol(digits, NULL, 16);
}

/* Copies the string that opens at `start`, replacing lone surrogates, and returns its length. */
static size_t copy_string(const char *start, FILE *out) {
    const char *at = start + 1, *copied = start;
    for (at += strcspn(at, "\"\\"); *at == '\\' && at[1]; at += strcspn(at, "\"\\")) {
        long unit = escaped_unit(at);
        if (unit < 0xd800 || unit >= 0xe000) {
            at += 2;
        } else if (unit < 0xdc00 && (escaped_unit(at + 6) & ~0x3ffL) == 0xdc00) {
            at += 12;
        } else {
            fwrite(copied, 1, (size_t)(at - copied), out);
            fputs("\\ufffd", out);
            copied = at += 6;
        }
    }
    at += *at != '\0';
    fwrite(copied, 1, (size_t)(at - copied), out);
    return (size_t)(at - start);
}

/* Closes a stream from open_memstream, and returns its text unless a write failed. */
static char *close_text(FILE *out, char **text) {
    bool failed = ferror(out);
    if (fclose(out) == 0 && !failed)
        return *text;
    free(*text);
    return NULL;
}

static char *rewrite(const char *text, token_rewriter *rewrite_token) {
    char *result = NULL;
    size_t size;
    FILE *out = open_memstream(&result, &size);
    if (!out)
        return NULL;
    while (*text)
        text += *text == '"' ? copy_string(text, out) : rewrite_token(text, out);
    return close_text(out, &result);
}

static size_t number_length(const char *token) {
    return isdigit((unsigned char)*token) ? strspn(token, "0123456789.eE+-") : 0;
}

static size_t make_strict(const char *token, FILE *out) {
    if (strncmp(token, "NaN", 3) == 0)
        return fputs("null", out), 3;
    if (strncmp(token, "Infinity", 8) == 0)
        return fputs("1e308", out), 8;
    size_t length = number_length(token);
    if (!length)
        return fputc(*token, out), 1;
    fwrite(token, 1, length, out);
    errno = 0;
    if (strspn(token, "0123456789") == length && strtoll(token, NULL, 10) && errno == ERANGE)
        fputs(".0", out);
    return length;
}

/* Where the string that opens at `start` ends, or else its line. */
static const char *string_end(const char *start) {
    const char *at = start + 1;
    for (at += strcspn(at, "\"\\\n"); *at == '\\' && at[1]; at += strcspn(at, "\"\\\n"))
        at += 2;
    return at + (*at != '\0');
}

/* In keys, U+0000 and U+0001 become U+0001 followed by the digit 0 or 1. */
static char *escape_keys(const char *text) {
    char *result = NULL;
    size_t size;
    FILE *out = open_memstream(&result, &size);
    if (!out)
        return NULL;
    const char *copied = text;
    for (const char *at = strchr(text, '"'), *end; at; at = strchr(end, '"')) {
        end = string_end(at);
        if (end[strspn(end, " \t\r\n")] != ':')
            continue;
        for (; at < end; at += *at == '\\' ? 2 : 1) {
            long unit = escaped_unit(at);
            if (unit == 0 || unit == 1) {
                fwrite(copied, 1, (size_t)(at - copied), out);
                fprintf(out, "\\u0001%ld", unit);
                copied = at + 6;
            }
        }
    }
    fputs(copied, out);
    return close_text(out, &result);
}

size_t oq_json_unescape_key(const char *key, char *bytes) {
    size_t size = 0;
    for (; *key; key++) {
        bool escaped = *key == 1 && key[1];
        key += escaped;
        bytes[size++] = (char)(escaped ? *key - '0' : *key);
    }
    return size;
}

/* Checks each of the values in `text`. Goes by brackets and commas alone, before anything is built. */
static oq_status check_extent(const char *text, size_t length, const char *name, oq_error *err) {
    size_t depth = 0, values = 0;
    for (const char *start = text, *at = text, *next; at < text + length; at = next) {
        next = *at == '"' ? string_end(at) : at + 1;
        bool opens = *at == '[' || *at == '{';
        depth += opens;
        depth -= depth && (*at == ']' || *at == '}');
        values += opens || *at == ',';
        bool breaks_off = next == text + length || (*at == '"' && next[-1] == '\n');
        if (depth && depth <= DEEPEST_NESTING && !breaks_off)
            continue;
        size_t size = (size_t)(next - start), most_values = FREE_VALUES + size / BYTES_PER_VALUE;
        oq_span before = {text, (size_t)(start - text)};
        if (depth > DEEPEST_NESTING)
            return OQ_FAIL(err, OQ_ERR_INPUT,
                           "%s nests lists and objects more than %d deep, from line %zu on; check that it is the right "
                           "file",
                           name, DEEPEST_NESTING, oq_count_lines(before) + 1);
        if (values > most_values || size > INT_MAX) /* Jansson's offsets are ints */
            return OQ_FAIL(err, OQ_ERR_INPUT,
                           "%s has more than 2 GiB or %zu values in one piece of JSON, from line %zu on; if they are "
                           "records, save them as JSON Lines",
                           name, most_values, oq_count_lines(before) + 1);
        start = next;
        depth = values = 0;
    }
    return OQ_OK;
}

oq_status oq_json_make_strict(const char *text, size_t length, const char *name, char **strict, oq_error *err) {
    OQ_TRY(check_extent(text, length, name, err));
    *strict = rewrite(text, make_strict);
    return *strict ? OQ_OK : OQ_NO_MEMORY(err);
}

static oq_status parse(const void *data, size_t size, const char *name, bool escaping_keys, json_t **value,
                       oq_error *err) {
    char *text;
    size_t length;
    OQ_TRY(oq_decode_text(data, size, name, &text, &length, err));
    oq_status status = check_extent(text, length, name, err);
    if (status != OQ_OK) {
        free(text);
        return status;
    }
    if (escaping_keys && strlen(text) == length && (strstr(text, "\\u0000") || strstr(text, "\\u0001"))) {
        char *escaped = escape_keys(text);
        free(text);
        if (!escaped)
            return OQ_NO_MEMORY(err);
        text = escaped;
        length = strlen(text);
    }
    json_error_t problem;
    *value = json_loadb(text, length, JSON_DECODE_ANY | JSON_ALLOW_NUL, &problem);
    char *strict = *value || strlen(text) != length ? NULL : rewrite(text, make_strict);
    if (strict)
        *value = json_loads(strict, JSON_DECODE_ANY | JSON_ALLOW_NUL, &problem);
    free(strict);
    free(text);
    if (!*value)
        return OQ_FAIL(err, OQ_ERR_INPUT, "%s is not valid JSON (line %d: %s); repair it or download it again", name,
                       problem.line, problem.text);
    return OQ_OK;
}

oq_status oq_json_parse(const void *data, size_t size, const char *name, json_t **value, oq_error *err) {
    return parse(data, size, name, false, value, err);
}

static oq_status read_object(const char *path, bool escaping_keys, json_t **object, oq_error *err) {
    oq_mapped_file file;
    *object = NULL;
    OQ_TRY(oq_map_description(path, &file, err));
    oq_status status = parse(file.data, file.size, path, escaping_keys, object, err);
    oq_unmap_file(&file);
    if (status == OQ_OK && !json_is_object(*object)) {
        json_decref(*object);
        *object = NULL;
        return OQ_FAIL(err, OQ_ERR_INPUT, "%s must hold a JSON object", path);
    }
    return status;
}

oq_status oq_json_read(const char *path, json_t **object, oq_error *err) {
    return read_object(path, false, object, err);
}

oq_status oq_json_read_if_present(const char *directory, const char *name, json_t **object, oq_error *err) {
    oq_path path;
    OQ_TRY(oq_path_join(&path, directory, name, err));
    return oq_is_file(path.text) ? oq_json_read(path.text, object, err) : OQ_OK;
}

oq_status oq_json_read_escaping_keys(const char *path, json_t **object, oq_error *err) {
    return read_object(path, true, object, err);
}

/* Jansson prints 17 digits, which turns a config's 1e-05 into 1.0000000000000001e-5. */
static size_t shorten_real(const char *token, FILE *out) {
    size_t length = number_length(token);
    if (!length)
        return fputc(*token, out), 1;
    json_t *number = json_loadb(token, length, JSON_DECODE_ANY, NULL);
    char shorter[32];
    bool shortened = false;
    for (size_t digits = 15; json_is_real(number) && digits <= 16 && !shortened; digits++) {
        size_t size = json_dumpb(number, shorter, sizeof shorter, JSON_ENCODE_ANY | JSON_REAL_PRECISION(digits));
        json_t *read_back = json_loadb(shorter, size, JSON_DECODE_ANY, NULL);
        shortened = json_equal(number, read_back) && fwrite(shorter, 1, size, out);
        json_decref(read_back);
    }
    if (!shortened)
        fwrite(token, 1, length, out);
    json_decref(number);
    return length;
}

char *oq_json_format(const json_t *value) {
    char *exact = json_dumps(value, JSON_INDENT(2) | JSON_ENCODE_ANY);
    char *shortened = exact ? rewrite(exact, shorten_real) : NULL;
    char *text = NULL;
    if (shortened && asprintf(&text, "%s\n", shortened) < 0)
        text = NULL;
    free(exact);
    free(shortened);
    return text;
}

oq_status oq_json_write(const char *path, const json_t *value, oq_error *err) {
    char *text = oq_json_format(value);
    if (!text)
        return OQ_NO_MEMORY(err);
    oq_status status = oq_write_file(path, text, strlen(text), err);
    free(text);
    return status;
}

json_t *oq_json_text(const char *bytes) {
    size_t left = strlen(bytes);
    char *text = malloc(3 * left + 1), *end = text;
    if (!text)
        return NULL;
    while (left) {
        size_t valid = oq_valid_utf8_prefix(bytes, left), used = valid ? valid : 1;
        end = valid ? mempcpy(end, bytes, valid) : mempcpy(end, "\xef\xbf\xbd", 3);
        bytes += used;
        left -= used;
    }
    json_t *value = json_stringn(text, (size_t)(end - text));
    free(text);
    return value;
}

oq_status oq_json_replace(const char *directory, const char *name, const json_t *value, oq_error *err) {
    char *text = value ? oq_json_format(value) : NULL;
    oq_status status = text ? oq_replace_file(directory, name, text, strlen(text), err) : OQ_NO_MEMORY(err);
    free(text);
    return status;
}

double oq_number_in(const json_t *object, const char *key) {
    const json_t *value = json_object_get(object, key);
    return json_is_number(value) ? json_number_value(value) : NAN;
}

static int add_to_crc32(const char *text, size_t size, void *crc) {
    *(uint32_t *)crc = (uint32_t)crc32_z(*(uint32_t *)crc, (const Bytef *)text, size);
    return 0;
}

uint32_t oq_json_crc32(const json_t *value) {
    uint32_t crc = 0;
    json_dump_callback(value, add_to_crc32, &crc, JSON_SORT_KEYS | JSON_COMPACT | JSON_ENCODE_ANY);
    return crc;
}

json_t *oq_json_texts(const char *const *list, size_t count) {
    json_t *array = json_array();
    for (size_t i = 0; i < count; i++)
        json_array_append_new(array, oq_json_text(list[i]));
    return array;
}
