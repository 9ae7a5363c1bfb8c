#include "lib/io/safetensors.h"

#include <stdio.h>
#include <stdlib.h>

#include "lib/io/bounds.h"

/* ---- Reading ---- */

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

/* ---- Writing ---- */

/* Gives each tensor the place of the first with its stem, and that one the bytes of them all. */
static oq_status group_by_stem(const oq_file_plan *plan, size_t *leaders, uint64_t *bytes, oq_error *err) {
    json_t *seen = json_object();
    oq_status status = OQ_OK;
    for (size_t i = 0; status == OQ_OK && i < plan->n_tensors; i++) {
        char *stem = strndup(plan->tensors[i].name, plan->tensors[i].stem_length);
        const json_t *first = json_object_get(seen, stem);
        leaders[i] = first ? (size_t)json_integer_value(first) : i;
        bytes[leaders[i]] += plan->tensors[i].bytes;
        if (!first && json_object_set_new(seen, stem, json_integer((json_int_t)i)) != 0)
            status = OQ_NO_MEMORY(err);
        free(stem);
    }
    json_decref(seen);
    return status;
}

static oq_status assign_files(oq_file_plan *plan, uint64_t shard_bytes, oq_error *err) {
    size_t *leaders = calloc(plan->n_tensors + 1, sizeof *leaders), last = 0;
    uint64_t *bytes = calloc(plan->n_tensors + 1, sizeof *bytes), filled = 0;
    oq_status status = leaders && bytes ? group_by_stem(plan, leaders, bytes, err) : OQ_NO_MEMORY(err);
    for (size_t i = 0; status == OQ_OK && i < plan->n_tensors; i++) {
        if (shard_bytes && filled && bytes[i] && filled + bytes[i] > shard_bytes) {
            last++;
            filled = 0;
        }
        filled += bytes[i];
        plan->tensors[i].file = leaders[i] == i ? last : plan->tensors[leaders[i]].file;
    }
    free(leaders);
    free(bytes);
    OQ_TRY(status);
    plan->files = calloc(last + 1, sizeof *plan->files);
    plan->n_files = plan->files ? last + 1 : 0;
    return plan->files ? OQ_OK : OQ_NO_MEMORY(err);
}

/* Wider types go first, which leaves every tensor aligned. */
static void assign_offsets(oq_file_plan *plan) {
    for (size_t bits = 64; bits; bits--)
        for (oq_planned_tensor *tensor = plan->tensors; tensor < plan->tensors + plan->n_tensors; tensor++)
            if (oq_dtype_bits(tensor->dtype) == bits) {
                tensor->offset = plan->files[tensor->file].data_bytes;
                plan->files[tensor->file].data_bytes += tensor->bytes;
            }
}

static bool add_entry(json_t *header, const oq_planned_tensor *tensor) {
    json_t *sizes = json_array();
    bool complete = true;
    for (size_t i = 0; i < tensor->shape.rank; i++)
        complete &= json_array_append_new(sizes, json_integer((json_int_t)tensor->shape.sizes[i])) == 0;
    json_int_t start = (json_int_t)tensor->offset;
    json_t *entry = json_pack("{s:s, s:o, s:[I, I]}", "dtype", tensor->dtype, "shape", sizes, "data_offsets", start,
                              start + (json_int_t)tensor->bytes);
    return json_object_set_new(header, tensor->name, entry) == 0 && complete;
}

static oq_status make_header(oq_file_plan *plan, size_t which, const char *framework, oq_error *err) {
    oq_planned_file *file = &plan->files[which];
    json_t *header = json_pack("{s:{s:s}}", "__metadata__", "format", framework);
    bool complete = true;
    for (size_t i = 0; complete && i < plan->n_tensors; i++)
        complete = plan->tensors[i].file != which || add_entry(header, &plan->tensors[i]);
    uint64_t length = complete ? oq_align_offset(json_dumpb(header, NULL, 0, JSON_COMPACT), 8) : 0;
    file->header = length ? malloc(8 + length) : NULL;
    if (file->header) {
        memcpy(file->header, &length, 8);
        memset(file->header + 8, ' ', length);
        complete = json_dumpb(header, file->header + 8, length, JSON_COMPACT) != 0;
    }
    json_decref(header);
    file->header_bytes = 8 + length;
    return file->header && complete ? OQ_OK : OQ_NO_MEMORY(err);
}

static oq_status make_index(oq_file_plan *plan, oq_error *err) {
    uint64_t total = 0;
    for (size_t i = 0; i < plan->n_files; i++)
        total += plan->files[i].data_bytes;
    plan->index = json_pack("{s:{s:I}, s:{}}", "metadata", "total_size", (json_int_t)total, "weight_map");
    json_t *homes = json_object_get(plan->index, "weight_map");
    for (const oq_planned_tensor *tensor = plan->tensors; tensor < plan->tensors + plan->n_tensors; tensor++)
        if (json_object_set_new(homes, tensor->name, json_string(plan->files[tensor->file].name)) != 0)
            return OQ_NO_MEMORY(err);
    return OQ_OK;
}

oq_status oq_plan_safetensors(oq_file_plan *plan, uint64_t shard_bytes, const char *framework, oq_error *err) {
    for (const oq_planned_tensor *tensor = plan->tensors; tensor < plan->tensors + plan->n_tensors; tensor++)
        if (!oq_dtype_bits(tensor->dtype))
            return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "tensor %s is %s, which safetensors cannot hold", tensor->name,
                           tensor->dtype);
    OQ_TRY(assign_files(plan, shard_bytes, err));
    assign_offsets(plan);
    for (size_t i = 0; i < plan->n_files; i++) {
        oq_planned_file *file = &plan->files[i];
        if (plan->n_files == 1)
            snprintf(file->name, sizeof file->name, "model.safetensors");
        else
            snprintf(file->name, sizeof file->name, "model-%05zu-of-%05zu.safetensors", i + 1, plan->n_files);
        OQ_TRY(make_header(plan, i, framework, err));
    }
    return plan->n_files > 1 ? make_index(plan, err) : OQ_OK;
}
