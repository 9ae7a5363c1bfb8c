#include "lib/formats/export.h"

#include <stdlib.h>

#include "lib/hub/side_files.h"

static oq_scheme scheme_of(const oq_export *export, const oq_layer *layer) {
    oq_scheme scheme = export->scheme;
    scheme.grid.symmetric |= scheme.symmetric_experts && layer->is_expert;
    return scheme;
}

/* What is not quantized keeps the type it came in. */
static void declare_like(oq_export *export, const char *stem, const char *ending, const oq_tensor *tensor) {
    oq_float_type type;
    bool widen = export->format->all_float32 && oq_dtype_is_float(tensor->dtype, &type);
    oq_writer_declare(&export->writer, stem, ending, widen ? "F32" : tensor->dtype, tensor->shape);
}

static oq_status declare_layer(void *context, const oq_node *node, const oq_layer *layer, oq_error *err) {
    (void)err;
    oq_export *export = context;
    const oq_model *model = &export->source->model;
    uint64_t before = export->writer.data_bytes;
    if (oq_is_quantized(node, layer)) {
        oq_scheme scheme = scheme_of(export, layer);
        export->format->declare(&export->writer, &scheme, layer);
        export->linear_bytes += export->writer.data_bytes - before;
    } else {
        declare_like(export, layer->name, ".weight", oq_model_find(model, layer->name, ".weight"));
    }
    if (node->has_bias)
        declare_like(export, layer->name, ".bias", oq_model_find(model, layer->name, ".bias"));
    return OQ_OK;
}

/* The full name under which a tensor is carried over as it is. False for one that is not. */
static bool carried_name(const oq_checkpoint *source, const oq_tensor *tensor, const char **stem, const char **ending) {
    const oq_model *model = &source->model;
    const struct {
        const oq_tensor *tensor;
        const char *stem, *ending;
    } known[] = {
        {source->embedding, model->family->embedding, ".weight"},
        {source->head, model->family->head, ".weight"},
        {source->positions, model->family->positions, ".weight"},
        {source->final_gain, model->family->final_norm, ".weight"},
        {source->final_bias, model->family->final_norm, ".bias"},
        {source->projection_in, model->family->projection_in, ".weight"},
        {source->projection_out, model->family->projection_out, ".weight"},
    };
    for (size_t i = 0; i < OQ_COUNT(known); i++) {
        *stem = known[i].stem;
        *ending = known[i].ending;
        if (tensor == known[i].tensor)
            return true;
    }
    *stem = tensor->name;
    *ending = "";
    bool repeats_embedding = tensor == oq_model_find(model, model->family->head, ".weight");
    return !repeats_embedding && oq_model_place_of(model, tensor) == OQ_OUTSIDE_BLOCKS;
}

/* One that cannot be copied, such as a Git LFS pointer, is found before anything is written. */
static oq_status measure_side_files(oq_export *export, oq_error *err) {
    const char *directory = export->source->model.directory.text;
    OQ_TRY(oq_list_side_files(directory, &export->side_files, err));
    for (size_t i = 0; i < json_array_size(export->side_files); i++) {
        oq_path path;
        oq_mapped_file file;
        OQ_TRY(oq_path_join(&path, directory, json_string_value(json_array_get(export->side_files, i)), err));
        OQ_TRY(oq_map_file(path.text, &file, err));
        export->side_file_bytes += file.size;
        oq_unmap_file(&file);
    }
    return OQ_OK;
}

oq_status oq_export_plan(oq_export *export, const oq_checkpoint *source, const oq_format *format,
                         const oq_scheme *scheme, oq_error *err) {
    *export = (oq_export){.source = source, .format = format, .scheme = *scheme, .files = json_array()};
    const oq_tensor_set *set = &source->model.tensors;
    const char *stem, *ending;
    for (size_t i = 0; i < set->count; i++)
        if (carried_name(source, &set->tensors[i], &stem, &ending))
            declare_like(export, stem, ending, &set->tensors[i]);
    OQ_TRY(oq_model_each_layer(&source->model, declare_layer, export, err));
    OQ_TRY(measure_side_files(export, err));
    return oq_writer_lay_out(&export->writer, 0, &export->weight_file_bytes, err);
}

/* Records a file as ours, and gives its path. */
static oq_status add_file(oq_export *export, const char *directory, const char *name, oq_path *path, oq_error *err) {
    if (json_array_append_new(export->files, json_string(name)) != 0)
        return OQ_NO_MEMORY(err);
    const char *slash = strrchr(name, '/');
    if (slash) {
        OQ_TRY(oq_path_format(path, err, "%s/%.*s", directory, (int)(slash - name), name));
        OQ_TRY(oq_make_directories(path->text, err));
    }
    return oq_path_join(path, directory, name, err);
}

static oq_status write_json(oq_export *export, const char *directory, const char *name, const json_t *value,
                            oq_error *err) {
    oq_path path;
    OQ_TRY(add_file(export, directory, name, &path, err));
    return oq_json_write(path.text, value, err);
}

/* Everything else in the config stays as the source spelled it. */
static bool adjust_config(const oq_export *export, json_t *config) {
    const oq_checkpoint *source = export->source;
    int failed = 0;
    json_object_del(config, "auto_map"); /* it names code that is not copied */
    if (source->model.architecture.tied && source->head != source->embedding)
        failed |= json_object_set_new(config, "tie_word_embeddings", json_false());
    if (export->format->all_float32 && json_object_get(config, "torch_dtype"))
        failed |= json_object_set_new(config, "torch_dtype", json_string("float32"));
    if (export->format->all_float32 && json_object_get(config, "dtype"))
        failed |= json_object_set_new(config, "dtype", json_string("float32"));
    json_t *record = export->format->describe(&export->scheme, &source->model);
    failed |= !record || (json_object_size(record) && json_object_set(config, export->format->config_key, record) != 0);
    json_decref(record);
    return !failed;
}

static oq_status write_configs(oq_export *export, const char *directory, oq_error *err) {
    json_t *config = json_deep_copy(export->source->model.config);
    oq_status status = config && adjust_config(export, config)
                           ? write_json(export, directory, "config.json", config, err)
                           : OQ_NO_MEMORY(err);
    if (status == OQ_OK && export->format->config_copy)
        status = write_json(export, directory, export->format->config_copy,
                            json_object_get(config, export->format->config_key), err);
    json_decref(config);
    return status;
}

static oq_status copy_side_file(oq_export *export, const char *directory, const char *name, oq_error *err) {
    oq_path from, to;
    OQ_TRY(oq_path_join(&from, export->source->model.directory.text, name, err));
    OQ_TRY(add_file(export, directory, name, &to, err));
    return oq_copy_file(from.text, to.text, err);
}

oq_status oq_export_begin(oq_export *export, const char *directory, oq_error *err) {
    OQ_TRY(write_configs(export, directory, err));
    for (size_t i = 0; i < json_array_size(export->side_files); i++)
        OQ_TRY(copy_side_file(export, directory, json_string_value(json_array_get(export->side_files, i)), err));
    OQ_TRY(oq_writer_create(&export->writer, directory, export->files, err));
    const oq_tensor_set *set = &export->source->model.tensors;
    for (size_t i = 0; i < set->count; i++) {
        const oq_tensor *tensor = &set->tensors[i];
        const char *stem, *ending;
        oq_float_type type;
        if (!carried_name(export->source, tensor, &stem, &ending) || tensor == export->source->final_gain)
            continue;
        if (oq_dtype_is_float(tensor->dtype, &type))
            OQ_TRY(oq_writer_put_floats(&export->writer, stem, ending, tensor->data, type, err));
        else
            OQ_TRY(oq_writer_put(&export->writer, stem, ending, tensor->data, err));
        oq_release_pages(tensor->data, tensor->bytes);
    }
    return OQ_OK;
}

/* A copy with the rows in the checkpoint's order. Free it. */
static void *in_stored_order(const oq_layer *layer, const void *rows, size_t row_bytes) {
    void *copy = malloc(layer->rows * row_bytes);
    if (copy)
        oq_reorder_rows(layer, true, rows, row_bytes, copy);
    return copy;
}

oq_status oq_export_linear(oq_export *export, const oq_quantized *quantized, oq_error *err) {
    const oq_layer *layer = quantized->layer;
    oq_scheme scheme = scheme_of(export, layer);
    if (!layer->interleaved.heads)
        return export->format->write(&export->writer, &scheme, quantized, err);
    uint8_t *codes = in_stored_order(layer, quantized->codes, layer->columns);
    oq_group_grid *grids =
        in_stored_order(layer, quantized->grids, oq_layer_groups(layer, scheme.grid.group_size) * sizeof *grids);
    oq_status status = codes && grids
                           ? export->format->write(&export->writer, &scheme, &(oq_quantized){layer, codes, grids}, err)
                           : OQ_NO_MEMORY(err);
    free(codes);
    free(grids);
    return status;
}

/* Takes `values`, which is NULL if memory ran out. */
static oq_status put_and_free(oq_export *export, const char *stem, const char *ending, void *values, oq_float_type type,
                              oq_error *err) {
    oq_status status =
        values ? oq_writer_put_floats(&export->writer, stem, ending, values, type, err) : OQ_NO_MEMORY(err);
    free(values);
    return status;
}

oq_status oq_export_float_linear(oq_export *export, const oq_layer *layer, const void *weights, oq_float_type type,
                                 oq_error *err) {
    void *stored = in_stored_order(layer, weights, layer->columns * oq_float_size(type));
    if (stored && layer->transposed)
        oq_transpose_floats(stored, type, weights, type, layer->rows, layer->columns);
    return put_and_free(export, layer->name, ".weight", stored, type, err);
}

oq_status oq_export_bias(oq_export *export, const oq_layer *layer, const float *bias, oq_error *err) {
    return put_and_free(export, layer->name, ".bias", in_stored_order(layer, bias, sizeof *bias), OQ_F32, err);
}

oq_status oq_export_gain(oq_export *export, const char *norm, const float *gain, size_t count, oq_error *err) {
    float *stored = calloc(count, sizeof *stored);
    for (size_t i = 0; stored && i < count; i++)
        stored[i] = gain[i] - export->source->model.architecture.norm.gain_offset;
    return put_and_free(export, norm, ".weight", stored, OQ_F32, err);
}

oq_status oq_export_finish(oq_export *export, const float *final_gain, oq_error *err) {
    const oq_tensor *own = export->source->final_gain;
    const char *norm = export->source->model.family->final_norm;
    if (own)
        OQ_TRY(final_gain
                   ? oq_export_gain(export, norm, final_gain, own->shape.sizes[0], err)
                   : oq_writer_put_floats(&export->writer, norm, ".weight", own->data, oq_tensor_type(own), err));
    return oq_writer_finish(&export->writer, err);
}

void oq_export_free(oq_export *export) {
    oq_writer_free(&export->writer);
    json_decref(export->side_files);
    json_decref(export->files);
    *export = (oq_export){0};
}
