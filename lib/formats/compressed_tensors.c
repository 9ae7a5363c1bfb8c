/* compressed-tensors. In pack-quantized, each row of codes is a bit stream, and so is each column of zero points. In
 * int-quantized, which W8A8 has, each is a signed byte. */
#include <stdlib.h>

#include "lib/formats/bit_stream.h"
#include "lib/formats/compressed_config.h"
#include "lib/notify.h"

static oq_shape codes_shape(const oq_grid *grid, const oq_layer *layer) {
    return OQ_MATRIX(layer->rows, oq_stream_words(layer->columns, grid->bits));
}

static oq_shape steps_shape(const oq_grid *grid, const oq_layer *layer) {
    return OQ_MATRIX(layer->rows, oq_layer_groups(layer, grid->group_size));
}

static oq_shape zeros_shape(const oq_grid *grid, const oq_layer *layer) {
    return OQ_MATRIX(oq_stream_words(layer->rows, grid->bits), oq_layer_groups(layer, grid->group_size));
}

static oq_status supports(const oq_scheme *scheme, const oq_layer *layer, oq_error *err) {
    if (scheme->activations.qkv)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "it has no place for --quantize-qkv");
    if (layer->transposed)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "it packs only Linear modules, and %s is a Conv1D", layer->name);
    return oq_require_whole_groups(layer, scheme->grid.group_size, err);
}

static void declare(oq_tensor_writer *writer, const oq_scheme *scheme, const oq_layer *layer) {
    if (oq_is_w8a8(scheme))
        oq_writer_declare(writer, layer->name, ".weight", "I8", oq_stored_shape(layer));
    else
        oq_writer_declare(writer, layer->name, ".weight_packed", "I32", codes_shape(&scheme->grid, layer));
    oq_writer_declare(writer, layer->name, ".weight_scale", oq_dtype_name(scheme->model_type),
                      steps_shape(&scheme->grid, layer));
    if (!oq_is_w8a8(scheme))
        oq_writer_declare(writer, layer->name, ".weight_shape", "I64", OQ_VECTOR(2));
    if (!scheme->grid.symmetric)
        oq_writer_declare(writer, layer->name, ".weight_zero_point", "I32", zeros_shape(&scheme->grid, layer));
}

static oq_status pack(oq_tensor_writer *writer, const oq_grid *grid, const oq_quantized *quantized, uint32_t *codes,
                      uint32_t *zeros, float *steps, oq_error *err) {
    const oq_layer *layer = quantized->layer;
    size_t groups = oq_layer_groups(layer, grid->group_size), words = oq_stream_words(layer->columns, grid->bits);
#pragma omp parallel for schedule(static)
    for (size_t row = 0; row < layer->rows; row++)
        for (size_t column = 0; column < layer->columns; column++)
            oq_stream_put(codes + row * words, 1, column, grid->bits, quantized->codes[row * layer->columns + column]);
    for (size_t i = 0; i < layer->rows * groups; i++) {
        steps[i] = quantized->grids[i].step;
        oq_stream_put(zeros + i % groups, groups, i / groups, grid->bits, (uint32_t)quantized->grids[i].zero);
    }
    int64_t shape[2] = {(int64_t)layer->rows, (int64_t)layer->columns};
    OQ_TRY(oq_writer_put(writer, layer->name, ".weight_packed", codes, err));
    OQ_TRY(oq_writer_put_floats(writer, layer->name, ".weight_scale", steps, OQ_F32, err));
    OQ_TRY(oq_writer_put(writer, layer->name, ".weight_shape", shape, err));
    return grid->symmetric ? OQ_OK : oq_writer_put(writer, layer->name, ".weight_zero_point", zeros, err);
}

static oq_status write_bytes(oq_tensor_writer *writer, const oq_quantized *quantized, int8_t *codes, float *steps,
                             oq_error *err) {
    const oq_layer *layer = quantized->layer;
    for (size_t i = 0; i < layer->rows * layer->columns; i++)
        codes[i] = (int8_t)(quantized->codes[i] - 128);
    for (size_t row = 0; row < layer->rows; row++)
        steps[row] = quantized->grids[row].step;
    OQ_TRY(oq_writer_put(writer, layer->name, ".weight", codes, err));
    return oq_writer_put_floats(writer, layer->name, ".weight_scale", steps, OQ_F32, err);
}

static oq_status write_layer(oq_tensor_writer *writer, const oq_scheme *scheme, const oq_quantized *quantized,
                             oq_error *err) {
    const oq_grid *grid = &scheme->grid;
    uint32_t *codes = calloc(oq_shape_count(codes_shape(grid, quantized->layer)), sizeof *codes);
    uint32_t *zeros = calloc(oq_shape_count(zeros_shape(grid, quantized->layer)), sizeof *zeros);
    float *steps = calloc(oq_shape_count(steps_shape(grid, quantized->layer)), sizeof *steps);
    oq_status status = !codes || !zeros || !steps ? OQ_NO_MEMORY(err)
                       : oq_is_w8a8(scheme)       ? write_bytes(writer, quantized, (int8_t *)codes, steps, err)
                                                  : pack(writer, grid, quantized, codes, zeros, steps, err);
    free(codes);
    free(zeros);
    free(steps);
    return status;
}

static oq_status note_float_expert(void *found, const oq_node *node, const oq_layer *layer, oq_error *err) {
    (void)err;
    *(bool *)found |= layer->is_expert && !oq_is_quantized(node, layer);
    return OQ_OK;
}

static void warn(const oq_scheme *scheme, const oq_model *model, const oq_progress *progress) {
    if (scheme->activations.bits && !oq_is_w8a8(scheme))
        oq_note(progress,
                "note: no engine is known to run this W%dA%d scheme in integers; transformers loads it, and only "
                "simulates it. "
                "vLLM runs --wbits 8 --abits 8 with whole rows",
                scheme->grid.bits, scheme->activations.bits);
    if (scheme->activations.bits && !oq_is_w8a8(scheme) && model->family == &oq_family_falcon)
        oq_note(progress, "note: transformers trips over this Falcon while loading it, unless you first run "
                          "`del transformers.FalconPreTrainedModel._init_weights`");
    bool float_experts = false;
    oq_error unused;
    if (!model->architecture.experts.count ||
        oq_model_each_layer(model, note_float_expert, &float_experts, &unused) != OQ_OK)
        return;
    if (float_experts || oq_is_w8a8(scheme))
        oq_note(progress,
                "note: transformers 5 cannot load %s experts from compressed-tensors; it does load --format dense",
                float_experts ? "ignored" : "W8A8");
    else if (scheme->activations.bits)
        oq_note(progress, "note: transformers 5 leaves the experts' activations in float");
}

/* A layer's tensors, in either layout. */
typedef struct {
    oq_grid grid;
    size_t groups;
    bool in_bytes;
    const oq_tensor *codes, *steps, *zeros;
    const uint8_t *group_index;
} stored;

static oq_status find_tensors(const oq_model *model, const oq_layer *layer, stored *s, oq_error *err) {
    OQ_TRY(oq_compressed_read_grid(model, layer, &s->grid, err));
    s->groups = oq_layer_groups(layer, s->grid.group_size);
    s->in_bytes = !oq_model_find(model, layer->name, ".weight_packed") && oq_model_find(model, layer->name, ".weight");
    oq_shape steps = steps_shape(&s->grid, layer);
    OQ_TRY(s->in_bytes ? oq_model_require(model, layer->name, ".weight", "I8", oq_stored_shape(layer), &s->codes, err)
                       : oq_model_require(model, layer->name, ".weight_packed", "I32", codes_shape(&s->grid, layer),
                                          &s->codes, err));
    OQ_TRY(oq_model_require(model, layer->name, ".weight_scale", NULL, steps, &s->steps, err));
    if (!s->grid.symmetric)
        OQ_TRY(oq_model_require(model, layer->name, ".weight_zero_point", s->in_bytes ? "I8" : "I32",
                                s->in_bytes ? steps : zeros_shape(&s->grid, layer), &s->zeros, err));
    return oq_read_group_index(model, layer, ".weight_g_idx", s->groups, &s->group_index, err);
}

static float zero_at(const stored *s, size_t row, size_t group) {
    if (s->in_bytes)
        return s->zeros ? (float)(int8_t)s->zeros->data[row * s->groups + group] : 0;
    return (float)(s->zeros ? oq_stream_get(s->zeros->data, group, s->groups, row, s->grid.bits)
                            : 1U << (s->grid.bits - 1));
}

static float code_at(const stored *s, size_t row, size_t column) {
    size_t first = row * s->codes->shape.sizes[1];
    return s->in_bytes ? (float)(int8_t)s->codes->data[first + column]
                       : (float)oq_stream_get(s->codes->data, first, 1, column, s->grid.bits);
}

static oq_status read_layer(const oq_model *model, const oq_layer *layer, float *weights, oq_error *err) {
    stored s = {0};
    OQ_TRY(find_tensors(model, layer, &s, err));
    if (!weights)
        return OQ_OK;
    size_t size = oq_layer_group_size(layer, s.grid.group_size);
    oq_float_type step_type = oq_tensor_type(s.steps);
#pragma omp parallel for schedule(static)
    for (size_t row = 0; row < layer->rows; row++) {
        oq_group_grid fit = {0, 0};
        for (size_t column = 0, left = 0; column < layer->columns; column++, left--) {
            if (s.group_index || !left) {
                size_t group = s.group_index ? oq_read_word(s.group_index, column) : column / size;
                fit = (oq_group_grid){oq_load_float(s.steps->data, step_type, row * s.groups + group),
                                      zero_at(&s, row, group)};
                left = size;
            }
            weights[row * layer->columns + column] = (code_at(&s, row, column) - fit.zero) * fit.step;
        }
    }
    return OQ_OK;
}

const oq_format oq_format_compressed_tensors = {
    .name = "compressed-tensors",
    .symmetric_experts = true,
    .supports = supports,
    .declare = declare,
    .write = write_layer,
    .describe = oq_compressed_describe,
    .config_key = "quantization_config",
    .warn = warn,
    .endings = {".weight_scale", ".weight_packed", ".weight", ".weight_zero_point", ".weight_shape", ".weight_g_idx"},
    .read = read_layer,
    .read_activations = oq_compressed_read_activations,
};
