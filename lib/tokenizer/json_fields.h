/* Fields of the JSON files that describe a tokenizer. Only their readers include this. All accept a NULL object. */
#ifndef OQ_TOKENIZER_JSON_FIELDS_H
#define OQ_TOKENIZER_JSON_FIELDS_H

#include <stdint.h>

#include "lib/io/json.h"
#include "lib/io/span.h"

/* NULL for a key that is absent or null. */
static inline json_t *field(const json_t *object, const char *key) {
    json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

static inline bool flag(const json_t *object, const char *key, bool fallback) {
    const json_t *value = field(object, key);
    return json_is_boolean(value) ? json_is_true(value) : fallback;
}

static inline const char *name_in(const json_t *object, const char *key, const char *fallback) {
    const char *name = json_string_value(field(object, key));
    return name ? name : fallback;
}

static inline oq_span span_of(const json_t *string) {
    return (oq_span){json_string_value(string), json_string_length(string)};
}

static inline bool is_id(const json_t *value) {
    return json_is_integer(value) && json_integer_value(value) >= 0 && json_integer_value(value) < INT32_MAX;
}

static inline oq_status refuse_field(const char *key, const char *wanted, oq_error *err) {
    return OQ_FAIL(err, OQ_ERR_INPUT, "\"%.100s\" must be %s", key, wanted);
}

static inline oq_status read_string(const json_t *object, const char *key, oq_span *text, oq_error *err) {
    *text = span_of(field(object, key));
    return text->data ? OQ_OK : refuse_field(key, "a string", err);
}

#endif
