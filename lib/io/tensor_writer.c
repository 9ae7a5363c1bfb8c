#include "lib/io/tensor_writer.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "lib/io/gguf.h"
#include "lib/io/safetensors.h"

#define INDEX_FILE "model.safetensors.index.json"

typedef struct oq_tensor_progress {
    size_t rows_left;
    bool *is_put; /* for each row, only while some are put and some are not */
} progress;

static size_t count_rows(oq_shape shape) {
    shape.rank -= shape.rank > 0;
    return oq_shape_count(shape);
}

static oq_status declare(oq_tensor_writer *writer, const char *stem, const char *ending, const char *dtype,
                         oq_shape shape, oq_error *err) {
    oq_file_plan *plan = &writer->plan;
    oq_path name;
    OQ_TRY(oq_path_format(&name, err, "%s%s", stem, ending));
    if (json_object_get(writer->places, name.text))
        return OQ_FAIL(err, OQ_ERR_INPUT, "two tensors would be written as %s", name.text);
    if (plan->n_tensors == writer->capacity) {
        oq_planned_tensor *grown = reallocarray(plan->tensors, 2 * writer->capacity + 64, sizeof *grown);
        if (!grown)
            return OQ_NO_MEMORY(err);
        plan->tensors = grown;
        writer->capacity = 2 * writer->capacity + 64;
    }
    if (!writer->places)
        writer->places = json_object();
    if (json_object_set_new(writer->places, name.text, json_integer((json_int_t)plan->n_tensors)) != 0)
        return OQ_NO_MEMORY(err);
    oq_planned_tensor *tensor = &plan->tensors[plan->n_tensors++];
    *tensor = (oq_planned_tensor){.name = strdup(name.text),
                                  .stem_length = strlen(stem),
                                  .shape = shape,
                                  .bytes = oq_row_bytes(dtype, oq_shape_count(shape))};
    snprintf(tensor->dtype, sizeof tensor->dtype, "%s", dtype);
    writer->data_bytes += tensor->bytes;
    return tensor->name ? OQ_OK : OQ_NO_MEMORY(err);
}

void oq_writer_declare(oq_tensor_writer *writer, const char *stem, const char *ending, const char *dtype,
                       oq_shape shape) {
    if (writer->declaration == OQ_OK)
        writer->declaration = declare(writer, stem, ending, dtype, shape, &writer->declaration_error);
}

static oq_status end_declarations(oq_tensor_writer *writer, oq_error *err) {
    if (writer->declaration != OQ_OK)
        return OQ_FAIL(err, writer->declaration, "%s", writer->declaration_error.message);
    writer->progress = calloc(writer->plan.n_tensors + 1, sizeof *writer->progress);
    if (!writer->progress)
        return OQ_NO_MEMORY(err);
    for (size_t i = 0; i < writer->plan.n_tensors; i++)
        writer->progress[i].rows_left = count_rows(writer->plan.tensors[i].shape);
    return OQ_OK;
}

static uint64_t total_bytes(const oq_file_plan *plan) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < plan->n_files; i++)
        bytes += plan->files[i].header_bytes + plan->files[i].data_bytes;
    return bytes;
}

oq_status oq_writer_lay_out(oq_tensor_writer *writer, uint64_t shard_bytes, uint64_t *file_bytes, oq_error *err) {
    OQ_TRY(end_declarations(writer, err));
    OQ_TRY(oq_plan_safetensors(&writer->plan, shard_bytes, writer->framework ? writer->framework : "pt", err));
    *file_bytes = total_bytes(&writer->plan);
    return OQ_OK;
}

oq_status oq_writer_lay_out_gguf(oq_tensor_writer *writer, const json_t *metadata, uint64_t *file_bytes,
                                 oq_error *err) {
    OQ_TRY(end_declarations(writer, err));
    OQ_TRY(oq_plan_gguf(&writer->plan, metadata, err));
    *file_bytes = total_bytes(&writer->plan);
    return OQ_OK;
}

/* Moves the one descriptor to `file`. Nothing is sure to be on the disk until oq_writer_finish. */
static oq_status switch_to(oq_tensor_writer *writer, const oq_planned_file *file, int flags, oq_error *err) {
    const oq_planned_file *before = writer->current;
    if (file == before)
        return OQ_OK;
    writer->current = NULL;
    if (before && close(writer->fd) != 0)
        return OQ_FAIL(err, OQ_ERR_IO, "cannot write %s: %s", writer->path.text, strerror(errno));
    OQ_TRY(oq_path_join(&writer->path, writer->directory.text, file->name, err));
    writer->fd = oq_open(writer->path.text, O_RDWR | flags);
    if (writer->fd < 0)
        return OQ_FAIL(err, OQ_ERR_IO, "cannot %s %s: %s", flags & O_CREAT ? "create" : "write", writer->path.text,
                       strerror(errno));
    writer->current = file;
    return OQ_OK;
}

static oq_status list_file(json_t *files, const char *name, oq_error *err) {
    return !files || json_array_append_new(files, json_string(name)) == 0 ? OQ_OK : OQ_NO_MEMORY(err);
}

oq_status oq_writer_create(oq_tensor_writer *writer, const char *directory, json_t *files, oq_error *err) {
    const oq_file_plan *plan = &writer->plan;
    OQ_TRY(oq_path_format(&writer->directory, err, "%s", directory));
    for (const oq_planned_file *file = plan->files; file < plan->files + plan->n_files; file++) {
        OQ_TRY(list_file(files, file->name, err));
        OQ_TRY(switch_to(writer, file, O_CREAT | O_TRUNC, err));
        OQ_TRY(oq_write_at(writer->fd, file->header, file->header_bytes, 0, writer->path.text, err));
    }
    if (plan->index) {
        oq_path path;
        OQ_TRY(list_file(files, INDEX_FILE, err));
        OQ_TRY(oq_path_join(&path, directory, INDEX_FILE, err));
        OQ_TRY(oq_json_write(path.text, plan->index, err));
    }
    writer->is_open = true;
    return OQ_OK;
}

static oq_status find(const oq_tensor_writer *writer, const char *stem, const char *ending,
                      const oq_planned_tensor **tensor, oq_error *err) {
    oq_path name;
    OQ_TRY(oq_path_format(&name, err, "%s%s", stem, ending));
    const json_t *place = json_object_get(writer->places, name.text);
    if (!place)
        return OQ_FAIL(err, OQ_ERR_IO, "tensor %s was never declared", name.text);
    *tensor = &writer->plan.tensors[json_integer_value(place)];
    return OQ_OK;
}

static oq_status claim(oq_tensor_writer *writer, const oq_planned_tensor *tensor, size_t first, size_t rows,
                       oq_error *err) {
    progress *p = &writer->progress[tensor - writer->plan.tensors];
    size_t all = count_rows(tensor->shape);
    if (first > all || rows > all - first)
        return OQ_FAIL(err, OQ_ERR_IO, "tensor %s has only %zu rows", tensor->name, all);
    if (writer->revises && !p->rows_left)
        return OQ_OK;
    if (rows > p->rows_left || (p->is_put && memchr(p->is_put + first, true, rows)))
        return OQ_FAIL(err, OQ_ERR_IO, "tensor %s was written twice", tensor->name);
    if (rows == p->rows_left) {
        free(p->is_put);
        *p = (progress){0};
        return OQ_OK;
    }
    if (!p->is_put)
        p->is_put = calloc(all + 1, sizeof *p->is_put);
    if (!p->is_put)
        return OQ_NO_MEMORY(err);
    memset(p->is_put + first, true, rows);
    p->rows_left -= rows;
    return OQ_OK;
}

static bool is_written(int fd, const char *data, size_t size, uint64_t offset) {
    char there[1 << 16];
    for (size_t done = 0, part; done < size; done += part) {
        part = size - done < sizeof there ? size - done : sizeof there;
        if (pread(fd, there, part, (off_t)(offset + done)) != (ssize_t)part || memcmp(there, data + done, part) != 0)
            return false;
    }
    return true;
}

static oq_status write_part(oq_tensor_writer *writer, const oq_planned_tensor *tensor, size_t start, const void *data,
                            size_t size, oq_error *err) {
    const oq_planned_file *file = &writer->plan.files[tensor->file];
    uint64_t offset = file->header_bytes + tensor->offset + start;
    OQ_TRY(switch_to(writer, file, 0, err));
    if (writer->revises && is_written(writer->fd, data, size, offset))
        return OQ_OK;
    OQ_TRY(oq_write_at(writer->fd, data, size, offset, writer->path.text, err));
    if (size >= (size_t)1 << 18) /* the disk starts now, so that little is left to wait for at the end */
        sync_file_range(writer->fd, (off_t)offset, (off_t)size, SYNC_FILE_RANGE_WRITE);
    return OQ_OK;
}

oq_status oq_writer_put(oq_tensor_writer *writer, const char *stem, const char *ending, const void *data,
                        oq_error *err) {
    const oq_planned_tensor *tensor;
    OQ_TRY(find(writer, stem, ending, &tensor, err));
    OQ_TRY(claim(writer, tensor, 0, count_rows(tensor->shape), err));
    return write_part(writer, tensor, 0, data, tensor->bytes, err);
}

oq_status oq_writer_put_rows(oq_tensor_writer *writer, const char *stem, const char *ending, size_t first_row,
                             size_t rows, const void *data, oq_error *err) {
    const oq_planned_tensor *tensor;
    OQ_TRY(find(writer, stem, ending, &tensor, err));
    OQ_TRY(claim(writer, tensor, first_row, rows, err));
    size_t row_bytes = oq_row_bytes(tensor->dtype, oq_shape_columns(tensor->shape));
    return write_part(writer, tensor, first_row * row_bytes, data, rows * row_bytes, err);
}

oq_status oq_writer_put_floats(oq_tensor_writer *writer, const char *stem, const char *ending, const void *data,
                               oq_float_type type, oq_error *err) {
    const oq_planned_tensor *tensor;
    oq_float_type declared;
    OQ_TRY(find(writer, stem, ending, &tensor, err));
    if (!oq_dtype_is_float(tensor->dtype, &declared))
        return OQ_FAIL(err, OQ_ERR_IO, "tensor %s is %s, and cannot be written from floats", tensor->name,
                       tensor->dtype);
    OQ_TRY(claim(writer, tensor, 0, count_rows(tensor->shape), err));
    size_t size = oq_float_size(declared), total = tensor->bytes / size, limit = (size_t)1 << 18;
    uint8_t *chunk = malloc(limit * size);
    oq_status status = chunk ? OQ_OK : OQ_NO_MEMORY(err);
    for (size_t done = 0; status == OQ_OK && done < total; done += limit) {
        size_t count = total - done < limit ? total - done : limit;
        oq_convert_floats(chunk, declared, (const char *)data + done * oq_float_size(type), type, count);
        oq_tensor part = {.dtype = tensor->dtype, .shape = OQ_VECTOR(count), .data = chunk};
        if (oq_tensor_first_non_finite(&part) < count)
            status = OQ_FAIL(err, OQ_ERR_NUMERIC, "tensor %s has a value that is not finite in %s", tensor->name,
                             tensor->dtype);
        else
            status = write_part(writer, tensor, done * size, chunk, count * size, err);
    }
    free(chunk);
    return status;
}

oq_status oq_writer_finish(oq_tensor_writer *writer, oq_error *err) {
    const oq_file_plan *plan = &writer->plan;
    for (size_t i = 0; i < plan->n_tensors; i++)
        if (writer->progress[i].rows_left)
            return OQ_FAIL(err, OQ_ERR_IO, "tensor %s was never written%s", plan->tensors[i].name,
                           writer->progress[i].is_put ? " in full" : "");
    writer->is_open = false;
    for (const oq_planned_file *file = plan->files; file < plan->files + plan->n_files; file++) {
        OQ_TRY(switch_to(writer, file, 0, err));
        off_t size = (off_t)(file->header_bytes + file->data_bytes);
        if (TEMP_FAILURE_RETRY(ftruncate(writer->fd, size)) != 0) /* adds the last padding */
            return OQ_FAIL(err, OQ_ERR_IO, "cannot write %s: %s", writer->path.text, strerror(errno));
        writer->current = NULL;
        OQ_TRY(oq_close_written(writer->fd, writer->path.text, err));
    }
    return OQ_OK;
}

void oq_writer_free(oq_tensor_writer *writer) {
    oq_file_plan *plan = &writer->plan;
    if (writer->current)
        close(writer->fd);
    for (size_t i = 0; i < plan->n_tensors; i++) {
        free(plan->tensors[i].name);
        if (writer->progress)
            free(writer->progress[i].is_put);
    }
    for (size_t i = 0; i < plan->n_files; i++)
        free(plan->files[i].header);
    free(plan->tensors);
    free(plan->files);
    free(writer->progress);
    json_decref(plan->index);
    json_decref(writer->places);
    *writer = (oq_tensor_writer){0};
}
