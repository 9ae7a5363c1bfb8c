#include "lib/io/safetensors.h"

#include <stdlib.h>

#include "lib/io/bounds.h"

#define DAMAGED "; the file is damaged, so download it again"

static bool read_size(const json_t *value, size_t *size) {
    *size = (size_t)json_integer_value(value);
    return json_is_integer(value) && json_integer_value(value) >= 0;
}

/* Fills in the type and shape, and gives the number of bits that they call for. */
static bool read_layout(const json_t *entry, oq_tensor *tensor, size_t *bits) {
    const json_t *shape = json_object_get(entry, "shape");
    tensor->dtype = json_string_value(json_object_get(entry, "dtype"));
    tensor->shape.rank = json_array_size(shape);
    *bits = tensor->dtype ? oq_dtype_bits(tensor->dtype) : 0;
    if (!*bits || !json_is_array(shape) || tensor->shape.rank > OQ_MAX_RANK)
        return false;
    for (size_t i = 0; i < tensor->shape.rank; i++)
        if (!read_size(json_array_get(shape, i), &tensor->shape.sizes[i]) ||
            __builtin_mul_overflow(*bits, tensor->shape.sizes[i], bits))
            return false;
    return true;
}

static oq_status read_entry(const json_t *entry, const uint8_t *data, size_t size, oq_tensor *tensor, oq_error *err) {
    const json_t *range = json_object_get(entry, "data_offsets");
    size_t bits, start, end;
    if (strlen(tensor->name) > OQ_LONGEST_TENSOR_NAME)
        return OQ_FAIL(err, OQ_ERR_INPUT, "%s: a tensor has a name of more than %d bytes" DAMAGED, tensor->file,
                       OQ_LONGEST_TENSOR_NAME);
    if (!read_layout(entry, tensor, &bits))
        return OQ_FAIL(err, OQ_ERR_INPUT, "%s: tensor %s has no valid dtype and shape" DAMAGED, tensor->file,
                       tensor->name);
    if (!read_size(json_array_get(range, 0), &start) || !read_size(json_array_get(range, 1), &end) || end < start ||
        bits % 8 || end - start != bits / 8)
        return OQ_FAIL(err, OQ_ERR_INPUT, "%s: the data_offsets of tensor %s do not fit its shape %s" DAMAGED,
                       tensor->file, tensor->name, oq_shape_format(tensor->shape).text);
    if (end > size)
        return OQ_FAIL(err, OQ_ERR_INPUT, "%s is truncated: tensor %s ends %zu bytes past its end; download it again",
                       tensor->file, tensor->name, end - size);
    tensor->data = data + start;
    tensor->bytes = end - start;
    return OQ_OK;
}

static int by_position(const void *first, const void *second) {
    const oq_tensor *a = first, *b = second;
    return a->data != b->data ? (a->data > b->data) - (a->data < b->data)
                              : (a->bytes > b->bytes) - (a->bytes < b->bytes);
}

static oq_status check_tiling(const oq_shard *shard, oq_tensor *tensors, size_t count, const uint8_t *data,
                              oq_error *err) {
    qsort(tensors, count, sizeof *tensors, by_position);
    for (size_t i = 0; i < count; data += tensors[i++].bytes)
        if (tensors[i].data != data)
            return OQ_FAIL(err, OQ_ERR_INPUT, "%s: tensor %s overlaps another or follows a gap" DAMAGED, shard->path,
                           tensors[i].name);
    size_t spare = (size_t)(shard->mapping.data + shard->mapping.size - data);
    return spare ? OQ_FAIL(err, OQ_ERR_INPUT, "%s has %zu bytes after its last tensor" DAMAGED, shard->path, spare)
                 : OQ_OK;
}

static oq_status read_header(oq_shard *shard, size_t *data_offset, oq_error *err) {
    const oq_mapped_file *file = &shard->mapping;
    uint64_t length = 0;
    if (file->size < 10)
        return OQ_FAIL(err, OQ_ERR_INPUT, "%s is truncated: it has only %zu bytes; download it again", shard->path,
                       file->size);
    memcpy(&length, file->data, sizeof length);
    if (file->data[8] != '{')
        return OQ_FAIL(err, OQ_ERR_INPUT, "%s is not a safetensors file; download it again", shard->path);
    if (length > OQ_MOST_HEADER_BYTES)
        return OQ_FAIL(err, OQ_ERR_INPUT, "%s claims a header of %zu bytes, and the format allows %d" DAMAGED,
                       shard->path, (size_t)length, OQ_MOST_HEADER_BYTES);
    if (length > file->size - 8)
        return OQ_FAIL(err, OQ_ERR_INPUT, "%s is truncated within its header; download it again", shard->path);
    oq_path name;
    OQ_TRY(oq_path_format(&name, err, "the header of %s", shard->path));
    *data_offset = 8 + length;
    return oq_json_parse(file->data + 8, length, name.text, &shard->header, err);
}

oq_status oq_safetensors_read(oq_shard *shard, oq_error *err) {
    size_t offset;
    OQ_TRY(read_header(shard, &offset, err));
    shard->tensors = calloc(json_object_size(shard->header) + 1, sizeof *shard->tensors);
    if (!shard->tensors)
        return OQ_NO_MEMORY(err);
    const uint8_t *data = shard->mapping.data + offset;
    const char *name;
    json_t *entry;
    json_object_foreach(shard->header, name, entry) {
        if (strcmp(name, "__metadata__") == 0)
            continue;
        oq_tensor *tensor = &shard->tensors[shard->count++];
        *tensor = (oq_tensor){.name = name, .file = shard->path};
        OQ_TRY(read_entry(entry, data, shard->mapping.size - offset, tensor, err));
    }
    return check_tiling(shard, shard->tensors, shard->count, data, err);
}
