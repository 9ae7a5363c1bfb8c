/* Places tensors in a GGUF file, and makes its header. */
#include <stdio.h>
#include <stdlib.h>

#include "lib/io/file_plan.h"
#include "lib/io/ggml_types.h"
#include "lib/io/gguf.h"
#include "lib/io/gguf_layout.h"

enum { MAX_TENSOR_NAME = 63 }; /* the most that ggml loads */

static void put_unsigned(FILE *out, size_t size, uint64_t value) {
    fwrite(&value, size, 1, out);
}

static void put_string(FILE *out, const char *text, size_t size) {
    put_unsigned(out, 8, size);
    fwrite(text, 1, size, out);
}

static oq_gguf_value_type type_of(const json_t *value, oq_gguf_value_type integers) {
    return json_is_string(value)    ? OQ_GGUF_STRING
           : json_is_boolean(value) ? OQ_GGUF_BOOL
           : json_is_real(value)    ? OQ_GGUF_F32
                                    : integers;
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
