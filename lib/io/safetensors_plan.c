/* Divides tensors among safetensors files, and makes their headers and their index. */
#include <stdio.h>
#include <stdlib.h>

#include "lib/io/file_plan.h"
#include "lib/io/files.h"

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
