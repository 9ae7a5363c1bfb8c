/* JSON files through Jansson, accepting what Python and Windows editors write. */
#ifndef OQ_IO_JSON_H
#define OQ_IO_JSON_H

#include <jansson.h>
#include <stdint.h>

#include "lib/status.h"

/* Parses one value. Beyond strict JSON it takes a byte-order mark (UTF-8 or UTF-16), NaN (read as null), Infinity,
 * integers over 64 bits (read as reals) and lone surrogates (read as U+FFFD). `name` is for the message. */
oq_status oq_json_parse(const void *data, size_t size, const char *name, json_t **value, oq_error *err);

/* For a run of values that Jansson is to read itself: checks their limits, and spells what oq_json_parse takes as
 * strict JSON, line for line. `text` must end in a NUL, and `strict` stops at its first. Free it. */
oq_status oq_json_make_strict(const char *text, size_t length, const char *name, char **strict, oq_error *err);

/* Reads a file that must hold an object. */
oq_status oq_json_read(const char *path, json_t **object, oq_error *err);

/* Leaves `object` alone if the directory has no such file. */
oq_status oq_json_read_if_present(const char *directory, const char *name, json_t **object, oq_error *err);

/* Like oq_json_read, for a vocabulary, whose keys may hold U+0000. Jansson's cannot, so they stay escaped. */
oq_status oq_json_read_escaping_keys(const char *path, json_t **object, oq_error *err);

/* Writes the bytes that such a key stands for, which are no more than its own, and returns their number. */
size_t oq_json_unescape_key(const char *key, char *bytes);

/* Indented text with a final newline, in which each real has the fewest digits that keep its value. Free it. */
char *oq_json_format(const json_t *value);
oq_status oq_json_write(const char *path, const json_t *value, oq_error *err);

/* As oq_replace_file. A NULL value means that memory ran out. */
oq_status oq_json_replace(const char *directory, const char *name, const json_t *value, oq_error *err);

/* NaN if the key is missing or does not hold a number. */
double oq_number_in(const json_t *object, const char *key);

/* Of its text, with the keys sorted. */
uint32_t oq_json_crc32(const json_t *value);

/* A JSON string from bytes that may not be UTF-8, such as a path; invalid bytes become U+FFFD. */
json_t *oq_json_text(const char *bytes);
json_t *oq_json_texts(const char *const *list, size_t count);

/* The value, unless building it has failed; it is then released. */
static inline json_t *oq_json_unless(bool failed, json_t *value) {
    json_decref(failed ? value : NULL);
    return failed ? NULL : value;
}

#endif
