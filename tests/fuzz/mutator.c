/* Changing bytes at random seldom leaves JSON valid, and so would test little but Jansson. Where a part of an input is
 * JSON, most mutations here change one of its values instead. */
#include <stdlib.h>

#include "tests/fuzz/fuzz.h"

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t max_size);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed);

static size_t random_below(size_t limit, unsigned *seed) {
    return (size_t)rand_r(seed) % limit;
}

/* A member of an array or an object. */
typedef struct {
    json_t *parent, *value;
    const char *key;
    size_t index;
} place;

static place random_place(json_t *parent, unsigned *seed) {
    place p = {.parent = parent, .index = random_below(json_array_size(parent) + json_object_size(parent), seed)};
    void *at = json_object_iter(parent);
    for (size_t i = 0; at && i < p.index; i++)
        at = json_object_iter_next(parent, at);
    p.key = json_object_iter_key(at);
    p.value = at ? json_object_iter_value(at) : json_array_get(parent, p.index);
    bool descends = json_array_size(p.value) + json_object_size(p.value) && random_below(5, seed);
    return descends ? random_place(p.value, seed) : p;
}

static json_t *mutate_text(const char *text) {
    char bytes[256];
    size_t size = strnlen(text, sizeof bytes - 1);
    memcpy(bytes, text, size);
    bytes[LLVMFuzzerMutate((uint8_t *)bytes, size, sizeof bytes - 1)] = '\0';
    return oq_json_text(bytes);
}

static json_t *mutate_value(const json_t *value, unsigned *seed) {
    static const char *const extremes[] = {
        "null", "true", "false", "\"\"", "\"\\u0000\"", "[]",    "{}",
        "0",    "-1",   "0.5",   "1e30", "1e-30",       "1e308", "9223372036854775807"};
    if (json_is_string(value) && random_below(8, seed))
        return mutate_text(json_string_value(value));
    if (json_is_number(value) && random_below(2, seed))
        return json_integer(((json_int_t)1 << random_below(random_below(2, seed) ? 8 : 63, seed)) -
                            (json_int_t)random_below(2, seed));
    return json_loads(extremes[random_below(OQ_COUNT(extremes), seed)], JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL);
}

static void mutate_tree(json_t *root, unsigned *seed) {
    enum { REMOVE, REPEAT, TRANSPLANT, KINDS = 6 };
    place p = random_place(root, seed);
    size_t kind = random_below(KINDS, seed);
    if (kind == REMOVE) {
        p.key ? json_object_del(p.parent, p.key) : json_array_remove(p.parent, p.index);
    } else if (kind == REPEAT && p.key) {
        json_t *key = mutate_text(p.key);
        json_object_set_new(p.parent, json_string_value(key), json_deep_copy(p.value));
        json_decref(key);
    } else if (kind == REPEAT) {
        json_array_append_new(p.parent, json_deep_copy(p.value));
    } else {
        json_t *value =
            kind == TRANSPLANT ? json_deep_copy(random_place(root, seed).value) : mutate_value(p.value, seed);
        p.key ? json_object_set_new(p.parent, p.key, value) : json_array_set_new(p.parent, p.index, value);
    }
}

static oq_span random_part(oq_span input, unsigned *seed) {
    oq_span chosen = fuzz_next_part(&input);
    for (size_t seen = 2; input.size; seen++) {
        oq_span part = fuzz_next_part(&input);
        chosen = random_below(seen, seed) ? chosen : part;
    }
    return chosen;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed) {
    oq_span part = random_part((oq_span){(const char *)data, size}, &seed);
    json_t *root = random_below(4, &seed) ? json_loadb(part.data, part.size, JSON_ALLOW_NUL, NULL) : NULL;
    char *text = NULL;
    if (json_array_size(root) + json_object_size(root)) {
        mutate_tree(root, &seed);
        text = json_dumps(root, JSON_COMPACT);
    }
    json_decref(root);
    size_t start = (size_t)((const uint8_t *)part.data - data), length = text ? strlen(text) : 0;
    bool fits = text && size - part.size + length <= max_size;
    if (fits) {
        memmove(data + start + length, data + start + part.size, size - start - part.size);
        memcpy(data + start, text, length); // NOLINT(bugprone-not-null-terminated-result): a part has no terminator
    }
    free(text);
    return fits ? size - part.size + length : LLVMFuzzerMutate(data, size, max_size);
}
