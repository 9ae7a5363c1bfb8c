/* After the magic come two version bytes, the header's length, the header (a Python dictionary) and the elements. */
#include "lib/corpus/npy.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>

#define SAVE_AGAIN "write it again with numpy.save"

typedef struct {
    size_t windows, length, element_size;
    bool big_endian, fortran_order;
    oq_span elements;
} array;

static uint64_t read_unsigned(const char *bytes, size_t size, bool big_endian) {
    uint64_t value = 0;
    for (size_t i = 0; i < size; i++)
        value = value << 8 | (uint8_t)bytes[big_endian ? i : size - 1 - i];
    return value;
}

static oq_status refuse_header(const char *name, oq_error *err) {
    return OQ_FAIL(err, OQ_ERR_INPUT, "%s has a damaged or truncated .npy header; " SAVE_AGAIN, name);
}

/* What follows `'key':`, or NULL. */
static const char *find_value(const char *header, const char *key) {
    const char *at = strstr(header, key);
    if (!at)
        return NULL;
    at += strlen(key);
    at += strspn(at, "'\" ");
    return *at == ':' ? at + 1 + strspn(at + 1, " ") : NULL;
}

static oq_status parse_type(const char *value, const char *name, array *a, oq_error *err) {
    const char *type = value + (*value == '\'' || *value == '"');
    size_t size = type == value ? 0 : strcspn(type, "'\"");
    if (size != 3 || !strchr("<>", type[0]) || type[1] != 'i' || !strchr("48", type[2]))
        return OQ_FAIL(err, OQ_ERR_INPUT,
                       "%s has the dtype %.*s, but token ids must be int32 or int64; convert them with "
                       "astype('int32')",
                       name, size && size < 16 ? (int)size : 16, size ? type : "of a record");
    a->big_endian = type[0] == '>';
    a->element_size = (size_t)(type[2] - '0');
    return OQ_OK;
}

static oq_status parse_shape(const char *value, const char *name, array *a, oq_error *err) {
    if (*value != '(')
        return refuse_header(name, err);
    size_t rank = 0;
    const char *at = value + 1 + strspn(value + 1, " ");
    for (char *end; isdigit((unsigned char)*at); at = end + strspn(end, "L, "))
        *(rank++ ? &a->length : &a->windows) = strtoul(at, &end, 10);
    if (*at != ')')
        return refuse_header(name, err);
    if (rank != 2)
        return OQ_FAIL(err, OQ_ERR_INPUT,
                       "%s has the shape %.*s, but [windows, length] is needed; use reshape(-1, length)", name,
                       oq_quoted_size((oq_span){value, (size_t)(at + 1 - value)}), value);
    if (!a->windows || !a->length)
        return OQ_FAIL(err, OQ_ERR_INPUT, "%s is empty, with the shape (%zu, %zu); save at least one window", name,
                       a->windows, a->length);
    return OQ_OK;
}

static oq_status parse_dictionary(const char *header, const char *name, array *a, oq_error *err) {
    const char *type = find_value(header, "descr"), *shape = find_value(header, "shape");
    const char *order = find_value(header, "fortran_order");
    OQ_TRY(type ? parse_type(type, name, a, err) : refuse_header(name, err));
    if (!shape || !order || (strncmp(order, "True", 4) != 0 && strncmp(order, "False", 5) != 0))
        return refuse_header(name, err);
    a->fortran_order = *order == 'T';
    return parse_shape(shape, name, a, err);
}

static oq_status parse_header(oq_span file, const char *name, array *a, oq_error *err) {
    enum { VERSION_AT = 6, LENGTH_AT = 8, LONGEST_PREAMBLE = 12, LONGEST_HEADER = 65535 };
    if (file.size < LONGEST_PREAMBLE)
        return refuse_header(name, err);
    unsigned version = (uint8_t)file.data[VERSION_AT];
    if (version < 1 || version > 3)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "%s is a .npy of version %u, not 1 to 3; " SAVE_AGAIN, name, version);
    size_t start = LENGTH_AT + (version == 1 ? 2 : 4);
    size_t size = (size_t)read_unsigned(file.data + LENGTH_AT, start - LENGTH_AT, false);
    if (size > LONGEST_HEADER)
        return OQ_FAIL(err, OQ_ERR_INPUT, "%s claims a header of %zu bytes, and omniq reads at most %d; " SAVE_AGAIN,
                       name, size, LONGEST_HEADER);
    if (size > file.size - start)
        return refuse_header(name, err);
    a->elements = oq_span_slice(file, start + size, file.size);
    char *header = strndup(file.data + start, size);
    if (!header)
        return OQ_NO_MEMORY(err);
    oq_status status = parse_dictionary(header, name, a, err);
    free(header);
    return status;
}

static oq_status check_size(const array *a, const char *name, oq_error *err) {
    if (a->elements.size / a->element_size / a->length < a->windows)
        return OQ_FAIL(err, OQ_ERR_INPUT, "%s is truncated: %zu bytes cannot hold %zu windows of %zu ids; " SAVE_AGAIN,
                       name, a->elements.size, a->windows, a->length);
    if (a->elements.size != a->windows * a->length * a->element_size)
        return OQ_FAIL(err, OQ_ERR_INPUT, "%s has more data after its array; save one array to a file", name);
    return OQ_OK;
}

static int64_t element(const array *a, size_t window, size_t position) {
    size_t index = a->fortran_order ? position * a->windows + window : window * a->length + position;
    uint64_t bits = read_unsigned(a->elements.data + index * a->element_size, a->element_size, a->big_endian);
    return a->element_size == 4 ? (int32_t)bits : (int64_t)bits;
}

oq_status oq_npy_read_windows(oq_span file, const char *name, size_t vocabulary, oq_buffer *ids, size_t *window_length,
                              oq_error *err) {
    array a = {0};
    OQ_TRY(parse_header(file, name, &a, err));
    OQ_TRY(check_size(&a, name, err));
    OQ_TRY(oq_buffer_reserve(ids, a.windows * a.length * sizeof(int32_t), err));
    for (size_t window = 0; window < a.windows; window++) {
        for (size_t position = 0; position < a.length; position++) {
            int64_t id = element(&a, window, position);
            if (id < 0)
                return OQ_FAIL(err, OQ_ERR_INPUT,
                               "%s has the id %" PRId64 " at [%zu, %zu], which marks padding or a masked label; save "
                               "input_ids, not labels, in windows that are filled with real tokens",
                               name, id, window, position);
            if (id > INT32_MAX || (size_t)id >= vocabulary)
                return OQ_FAIL(err, OQ_ERR_INPUT,
                               "%s has the id %" PRId64 " at [%zu, %zu], outside the model's vocabulary of %zu; use "
                               "this model's tokenizer, without padding",
                               name, id, window, position, vocabulary);
            OQ_TRY(oq_buffer_append(ids, &(int32_t){(int32_t)id}, sizeof(int32_t), err));
        }
    }
    *window_length = a.length;
    return OQ_OK;
}
