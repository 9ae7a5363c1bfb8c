#include "lib/io/gguf.h"

#include <float.h>
#include <stdio.h>
#include <stdlib.h>

#include "lib/io/bounds.h"
#include "lib/io/unicode.h"

#define OQ_GGUF_MAGIC "GGUF"

enum { OQ_GGUF_VERSION = 3, OQ_GGUF_ALIGNMENT = 32, OQ_GGUF_MAX_RANK = 4 };

/* The types of metadata values, as the file numbers them. */
typedef enum {
    OQ_GGUF_U8,
    OQ_GGUF_I8,
    OQ_GGUF_U16,
    OQ_GGUF_I16,
    OQ_GGUF_U32,
    OQ_GGUF_I32,
    OQ_GGUF_F32,
    OQ_GGUF_BOOL,
    OQ_GGUF_STRING,
    OQ_GGUF_ARRAY,
    OQ_GGUF_U64,
    OQ_GGUF_I64,
    OQ_GGUF_F64,
} oq_gguf_value_type;

/* ---- Reading ---- */

#define DAMAGED "; the file is damaged, so download it again"

/* A value takes far more room in memory than in the file, so a damaged count must not be believed. The largest
 * vocabularies come to about a million values. */
enum { MAX_VALUES = 1 << 23, MAX_NAME_BYTES = 65535, SMALLEST_TENSOR_ENTRY = 25 };

typedef struct {
    const char *path;
    const uint8_t *start, *at, *end;
    size_t values_left;
    oq_error *err;
} cursor;

static oq_status require_bytes(const cursor *c, uint64_t size) {
    if (size > (size_t)(c->end - c->at))
        return OQ_FAIL(c->err, OQ_ERR_INPUT, "%s is truncated or damaged within its header; download it again",
                       c->path);
    if (size > OQ_MOST_HEADER_BYTES - (size_t)(c->at - c->start))
        return OQ_FAIL(c->err, OQ_ERR_INPUT, "%s has a header of more than %d bytes" DAMAGED, c->path,
                       OQ_MOST_HEADER_BYTES);
    return OQ_OK;
}

static oq_status take(cursor *c, uint64_t size, const uint8_t **bytes) {
    OQ_TRY(require_bytes(c, size));
    *bytes = c->at;
    c->at += size;
    return OQ_OK;
}

static oq_status read_unsigned(cursor *c, size_t size, uint64_t *value) {
    const uint8_t *bytes;
    OQ_TRY(take(c, size, &bytes));
    *value = 0;
    memcpy(value, bytes, size);
    return OQ_OK;
}

static oq_status read_string(cursor *c, const char **text, uint64_t *size) {
    const uint8_t *bytes;
    OQ_TRY(read_unsigned(c, 8, size));
    OQ_TRY(take(c, *size, &bytes));
    *text = (const char *)bytes;
    return OQ_OK;
}

/* Adds the next string to `object` as a key, and gives the object's copy of it. */
static oq_status read_name(cursor *c, json_t *object, const char **name) {
    const char *text;
    uint64_t size;
    OQ_TRY(read_string(c, &text, &size));
    if (!size || size > MAX_NAME_BYTES || memchr(text, 0, size) || oq_valid_utf8_prefix(text, size) != size)
        return OQ_FAIL(c->err, OQ_ERR_INPUT, "%s has a key or a tensor whose name is not text" DAMAGED, c->path);
    char *key = strndup(text, size);
    bool repeated = key && json_object_get(object, key);
    bool added = key && json_object_set_new(object, key, json_null()) == 0;
    *name = added ? json_object_iter_key(json_object_iter_at(object, key)) : NULL;
    free(key);
    if (!*name)
        return OQ_NO_MEMORY(c->err);
    return repeated ? OQ_FAIL(c->err, OQ_ERR_INPUT, "%s names %s twice" DAMAGED, c->path, *name) : OQ_OK;
}

static json_t *real(double value) {
    return isnan(value) ? json_null() : json_real(isinf(value) ? copysign(FLT_MAX, value) : value);
}

static json_t *number(oq_gguf_value_type type, uint64_t bits) {
    double wide;
    switch (type) {
    case OQ_GGUF_I8:
        return json_integer((int8_t)bits);
    case OQ_GGUF_I16:
        return json_integer((int16_t)bits);
    case OQ_GGUF_I32:
        return json_integer((int32_t)bits);
    case OQ_GGUF_BOOL:
        return json_boolean(bits);
    case OQ_GGUF_F32:
        return real(oq_load_float(&bits, OQ_F32, 0));
    case OQ_GGUF_F64:
        memcpy(&wide, &bits, sizeof wide);
        return real(wide);
    default:
        return type == OQ_GGUF_U64 && bits > INT64_MAX ? real((double)bits) : json_integer((json_int_t)bits);
    }
}

static oq_status read_scalar(cursor *c, const char *key, uint64_t type, json_t **value) {
    static const uint8_t sizes[] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
    uint64_t bits;
    if (type == OQ_GGUF_STRING) {
        const char *text;
        OQ_TRY(read_string(c, &text, &bits));
        *value = json_stringn_nocheck(text, bits);
    } else if (type < OQ_COUNT(sizes) && sizes[type]) {
        OQ_TRY(read_unsigned(c, sizes[type], &bits));
        *value = number((oq_gguf_value_type)type, bits);
    } else { /* llama.cpp has no arrays of arrays either */
        return OQ_FAIL(c->err, OQ_ERR_INPUT, "%s: the value of %s has no valid type" DAMAGED, c->path, key);
    }
    return OQ_OK;
}

static oq_status read_array(cursor *c, const char *key, json_t *array) {
    uint64_t type, count;
    OQ_TRY(read_unsigned(c, 4, &type));
    OQ_TRY(read_unsigned(c, 8, &count));
    if (count > c->values_left)
        return OQ_FAIL(c->err, OQ_ERR_INPUT, "%s: %s claims %zu values, and omniq reads at most %d in all" DAMAGED,
                       c->path, key, (size_t)count, MAX_VALUES);
    c->values_left -= count;
    for (size_t i = 0; i < count; i++) {
        json_t *value;
        OQ_TRY(read_scalar(c, key, type, &value));
        if (json_array_append_new(array, value) != 0)
            return OQ_NO_MEMORY(c->err);
    }
    return OQ_OK;
}

static oq_status read_key(cursor *c, json_t *metadata) {
    const char *key;
    uint64_t type;
    json_t *value;
    OQ_TRY(read_name(c, metadata, &key));
    OQ_TRY(read_unsigned(c, 4, &type));
    if (type == OQ_GGUF_ARRAY)
        value = json_array();
    else
        OQ_TRY(read_scalar(c, key, type, &value));
    if (json_object_set_new(metadata, key, value) != 0)
        return OQ_NO_MEMORY(c->err);
    return type == OQ_GGUF_ARRAY ? read_array(c, key, value) : OQ_OK;
}

static oq_status read_preamble(cursor *c, uint64_t *n_tensors, uint64_t *n_keys) {
    uint64_t version;
    if (c->end - c->at < 4 || memcmp(c->at, OQ_GGUF_MAGIC, 4) != 0)
        return OQ_FAIL(c->err, OQ_ERR_INPUT, "%s is not a GGUF file; give a GGUF file or a model's directory", c->path);
    c->at += 4;
    OQ_TRY(read_unsigned(c, 4, &version));
    if (version && !(version & 0xffff))
        return OQ_FAIL(c->err, OQ_ERR_UNSUPPORTED, "%s is big-endian; use the model's little-endian file", c->path);
    if (version != 2 && version != OQ_GGUF_VERSION) /* 3 added only the big-endian variant */
        return OQ_FAIL(c->err, OQ_ERR_UNSUPPORTED, "%s is GGUF version %u, and omniq reads 2 and 3; convert it again",
                       c->path, (unsigned)version);
    OQ_TRY(read_unsigned(c, 8, n_tensors));
    OQ_TRY(read_unsigned(c, 8, n_keys));
    if (*n_tensors > OQ_MOST_TENSORS || *n_keys > OQ_MOST_TENSORS)
        return OQ_FAIL(c->err, OQ_ERR_INPUT,
                       "%s claims %zu tensors and %zu keys, and omniq reads at most %d of each" DAMAGED, c->path,
                       (size_t)*n_tensors, (size_t)*n_keys, OQ_MOST_TENSORS);
    return require_bytes(c, *n_tensors * SMALLEST_TENSOR_ENTRY);
}

static oq_status read_shape(cursor *c, oq_tensor *tensor) {
    uint64_t rank, size, bound = 8; /* no type has more bytes to an element */
    OQ_TRY(read_unsigned(c, 4, &rank));
    bool valid = rank <= OQ_GGUF_MAX_RANK;
    for (size_t i = rank; valid && i-- > 0;) {
        OQ_TRY(read_unsigned(c, 8, &size));
        tensor->shape.sizes[i] = size;
        valid = !__builtin_mul_overflow(bound, size ? size : 1, &bound);
    }
    if (!valid)
        return OQ_FAIL(c->err, OQ_ERR_INPUT, "%s: tensor %s has no valid shape" DAMAGED, c->path, tensor->name);
    tensor->shape.rank = rank;
    return OQ_OK;
}

static oq_status read_tensor(cursor *c, json_t *names, oq_tensor *tensor, uint64_t *offset) {
    uint64_t id;
    tensor->file = c->path;
    OQ_TRY(read_name(c, names, &tensor->name));
    OQ_TRY(read_shape(c, tensor));
    OQ_TRY(read_unsigned(c, 4, &id));
    const oq_ggml_type *type = oq_ggml_type_numbered((uint32_t)id);
    if (!type)
        return OQ_FAIL(c->err, OQ_ERR_UNSUPPORTED,
                       "%s: tensor %s has type %u, which omniq does not know; use another quantization of the model",
                       c->path, tensor->name, (unsigned)id);
    if (oq_shape_columns(tensor->shape) % type->block_elements)
        return OQ_FAIL(c->err, OQ_ERR_INPUT, "%s: the rows of tensor %s, of shape %s, are not whole %s blocks" DAMAGED,
                       c->path, tensor->name, oq_shape_format(tensor->shape).text, type->name);
    tensor->dtype = type->name;
    tensor->bytes = oq_row_bytes(type->name, oq_shape_count(tensor->shape));
    return read_unsigned(c, 8, offset);
}

/* As in llama.cpp, each tensor must follow the one before it. The padding after the last may be missing. */
static oq_status read_tensors(cursor *c, oq_shard *shard, size_t alignment) {
    json_t *names = json_object_get(shard->header, "tensors");
    size_t next = 0, size = shard->mapping.size;
    for (oq_tensor *tensor = shard->tensors; tensor < shard->tensors + shard->count; tensor++) {
        uint64_t offset;
        OQ_TRY(read_tensor(c, names, tensor, &offset));
        if (offset != next)
            return OQ_FAIL(c->err, OQ_ERR_INPUT, "%s: tensor %s overlaps another or follows a gap" DAMAGED, c->path,
                           tensor->name);
        next += oq_align_offset(tensor->bytes, alignment); /* if this wraps, the next loop finds the file too short */
    }
    next = oq_align_offset((size_t)(c->at - shard->mapping.data), alignment);
    for (oq_tensor *tensor = shard->tensors; tensor < shard->tensors + shard->count; tensor++) {
        if (next > size || tensor->bytes > size - next)
            return OQ_FAIL(c->err, OQ_ERR_INPUT, "%s is truncated: it ends before tensor %s does; download it again",
                           c->path, tensor->name);
        tensor->data = shard->mapping.data + next;
        next += oq_align_offset(tensor->bytes, alignment);
    }
    return OQ_OK;
}

oq_status oq_gguf_read(oq_shard *shard, oq_error *err) {
    if (!shard->mapping.size)
        return OQ_FAIL(err, OQ_ERR_INPUT, "%s is empty; download it again", shard->path);
    const uint8_t *data = shard->mapping.data;
    cursor c = {shard->path, data, data, data + shard->mapping.size, MAX_VALUES, err};
    uint64_t n_tensors, n_keys;
    OQ_TRY(read_preamble(&c, &n_tensors, &n_keys));
    shard->header = json_pack("{s:{}, s:{}}", "metadata", "tensors");
    shard->tensors = calloc(n_tensors + 1, sizeof *shard->tensors);
    if (!shard->header || !shard->tensors)
        return OQ_NO_MEMORY(err);
    shard->count = n_tensors;
    json_t *metadata = json_object_get(shard->header, "metadata");
    for (size_t i = 0; i < n_keys; i++)
        OQ_TRY(read_key(&c, metadata));

    json_int_t parts = json_integer_value(json_object_get(metadata, "split.count"));
    if (parts > 1)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED,
                       "%s is one of the %lld parts of a split GGUF; join them with `llama-gguf-split --merge`",
                       shard->path, parts);
    const json_t *stated = json_object_get(metadata, "general.alignment");
    json_int_t alignment = stated ? json_integer_value(stated) : OQ_GGUF_ALIGNMENT;
    if (alignment < 1 || alignment > UINT32_MAX || (alignment & (alignment - 1)))
        return OQ_FAIL(err, OQ_ERR_INPUT, "%s: general.alignment is not a power of two" DAMAGED, shard->path);
    return read_tensors(&c, shard, (size_t)alignment);
}

const json_t *oq_gguf_metadata(const oq_shard *shard) {
    return json_object_get(shard->header, "metadata");
}

bool oq_find_gguf(const char *model, oq_path *file) {
    oq_error ignored;
    if (oq_is_file(model))
        return oq_path_format(file, &ignored, "%s", model) == OQ_OK;
    return oq_directory_has(model, OQ_GGUF_FILE) && !oq_directory_has(model, "config.json") &&
           oq_path_join(file, model, OQ_GGUF_FILE, &ignored) == OQ_OK;
}

/* ---- Writing ---- */

enum { MAX_TENSOR_NAME = 63 }; /* the most that ggml loads */

static void put_unsigned(FILE *out, size_t size, uint64_t value) {
    fwrite(&value, size, 1, out);
}

static void put_string(FILE *out, const char *text, size_t size) {
    put_unsigned(out, 8, size);
    fwrite(text, 1, size, out);
}

static oq_gguf_value_type type_of(const json_t *value, oq_gguf_value_type integers) {
    if (json_is_string(value))
        return OQ_GGUF_STRING;
    if (json_is_boolean(value))
        return OQ_GGUF_BOOL;
    return json_is_real(value) ? OQ_GGUF_F32 : integers;
}

/* False if the value is not one of that type. */
static bool put_scalar(FILE *out, oq_gguf_value_type type, const json_t *value) {
    json_int_t integer = json_integer_value(value);
    float real = (float)json_number_value(value);
    switch (type) {
    case OQ_GGUF_STRING:
        if (json_is_string(value))
            put_string(out, json_string_value(value), json_string_length(value));
        return json_is_string(value);
    case OQ_GGUF_BOOL:
        put_unsigned(out, 1, json_is_true(value));
        return json_is_boolean(value);
    case OQ_GGUF_F32:
        put_unsigned(out, 4, oq_float_bits(real));
        return json_is_number(value) && isfinite(real);
    default:
        put_unsigned(out, 4, (uint64_t)integer);
        return json_is_integer(value) &&
               integer == (type == OQ_GGUF_U32 ? (json_int_t)(uint32_t)integer : (int32_t)integer);
    }
}

static bool put_value(FILE *out, const json_t *value) {
    if (!json_is_array(value)) {
        put_unsigned(out, 4, type_of(value, OQ_GGUF_U32));
        return put_scalar(out, type_of(value, OQ_GGUF_U32), value);
    }
    size_t count = json_array_size(value);
    /* The one array that is ever empty is a tokenizer's merges. */
    oq_gguf_value_type type = count ? OQ_GGUF_I32 : OQ_GGUF_STRING;
    for (size_t i = 0; i < count && type == OQ_GGUF_I32; i++)
        type = type_of(json_array_get(value, i), OQ_GGUF_I32);
    put_unsigned(out, 4, OQ_GGUF_ARRAY);
    put_unsigned(out, 4, type);
    put_unsigned(out, 8, count);
    for (size_t i = 0; i < count; i++)
        if (!put_scalar(out, type, json_array_get(value, i)))
            return false;
    return true;
}

static oq_status put_tensor(FILE *out, const oq_planned_tensor *tensor, oq_error *err) {
    const oq_ggml_type *type = oq_ggml_type_named(tensor->dtype);
    if (!type || tensor->shape.rank > OQ_GGUF_MAX_RANK || oq_shape_columns(tensor->shape) % type->block_elements)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "tensor %s is %s of shape %s, which GGUF cannot hold", tensor->name,
                       tensor->dtype, oq_shape_format(tensor->shape).text);
    if (strlen(tensor->name) > MAX_TENSOR_NAME)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "the name of tensor %s is too long for GGUF", tensor->name);
    put_string(out, tensor->name, strlen(tensor->name));
    put_unsigned(out, 4, tensor->shape.rank);
    for (size_t i = tensor->shape.rank; i-- > 0;)
        put_unsigned(out, 8, tensor->shape.sizes[i]);
    put_unsigned(out, 4, type->id);
    put_unsigned(out, 8, tensor->offset);
    return OQ_OK;
}

static oq_status put_header(FILE *out, oq_file_plan *plan, const json_t *metadata, oq_error *err) {
    if (json_object_get(metadata, "general.alignment"))
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "general.alignment cannot be set: it is always %d", OQ_GGUF_ALIGNMENT);
    fputs(OQ_GGUF_MAGIC, out);
    put_unsigned(out, 4, OQ_GGUF_VERSION);
    put_unsigned(out, 8, plan->n_tensors);
    put_unsigned(out, 8, json_object_size(metadata));
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)metadata, key, value) {
        put_string(out, key, strlen(key));
        if (!put_value(out, value))
            return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "GGUF cannot hold the value of %s; check the model's config", key);
    }
    for (oq_planned_tensor *tensor = plan->tensors; tensor < plan->tensors + plan->n_tensors; tensor++) {
        tensor->offset = plan->files->data_bytes;
        plan->files->data_bytes += oq_align_offset(tensor->bytes, OQ_GGUF_ALIGNMENT);
        OQ_TRY(put_tensor(out, tensor, err));
    }
    static const char zeros[OQ_GGUF_ALIGNMENT];
    size_t size = (size_t)ftell(out);
    fwrite(zeros, 1, oq_align_offset(size, OQ_GGUF_ALIGNMENT) - size, out);
    return ferror(out) ? OQ_NO_MEMORY(err) : OQ_OK;
}

oq_status oq_plan_gguf(oq_file_plan *plan, const json_t *metadata, oq_error *err) {
    plan->files = malloc(sizeof *plan->files);
    if (!plan->files)
        return OQ_NO_MEMORY(err);
    plan->n_files = 1;
    *plan->files = (oq_planned_file){.name = OQ_GGUF_FILE};
    FILE *out = open_memstream(&plan->files->header, &plan->files->header_bytes);
    if (!out)
        return OQ_NO_MEMORY(err);
    oq_status status = put_header(out, plan, metadata, err);
    return fclose(out) != 0 && status == OQ_OK ? OQ_NO_MEMORY(err) : status;
}
