/* GPTQ: tensors are indexed by input first. Each output's codes are a bit stream down a column, and each group's zero
 * points one along a row. Version 1 stores each zero point less 1, so it cannot hold 0: we write it only for
 * symmetric grids, where more engines load it, and version 2 otherwise. */
#include <stdlib.h>

#include "lib/formats/bit_stream.h"
#include "lib/formats/format.h"
#include "lib/notify.h"

static oq_shape codes_shape(const oq_grid *grid, const oq_layer *layer) {
    return OQ_MATRIX(oq_stream_words(layer->columns, grid->bits), layer->rows);
}

static oq_shape steps_shape(const oq_grid *grid, const oq_layer *layer) {
    return OQ_MATRIX(oq_layer_groups(layer, grid->group_size), layer->rows);
}

static oq_shape zeros_shape(const oq_grid *grid, const oq_layer *layer) {
    return OQ_MATRIX(oq_layer_groups(layer, grid->group_size), oq_stream_words(layer->rows, grid->bits));
}

static bool holds_bits(int bits) {
    return (bits >= 2 && bits <= 4) || bits == 8;
}

static oq_status supports(const oq_scheme *scheme, const oq_layer *layer, oq_error *err) {
    size_t size = scheme->grid.group_size, bits = (size_t)scheme->grid.bits;
    if (scheme->activations.bits)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "it has no place for --abits");
    if (!holds_bits(scheme->grid.bits))
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "it takes --wbits 2, 3, 4 or 8, not %zu", bits);
    if (size && (size < 16 || size > 1024 || size & (size - 1)))
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED,
                       "it takes a --group-size that is a power of two from 16 to 1024, or channel, not %zu", size);
    if (layer->rows * bits % 32 || layer->columns * bits % 32)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED,
                       "with --wbits %zu, the %zu by %zu weights of %s do not fill whole 32-bit words", bits,
                       layer->rows, layer->columns, layer->name);
    return oq_require_whole_groups(layer, size, err);
}

static void declare(oq_tensor_writer *writer, const oq_scheme *scheme, const oq_layer *layer) {
    oq_writer_declare(writer, layer->name, ".qweight", "I32", codes_shape(&scheme->grid, layer));
    oq_writer_declare(writer, layer->name, ".qzeros", "I32", zeros_shape(&scheme->grid, layer));
    oq_writer_declare(writer, layer->name, ".scales", "F16", steps_shape(&scheme->grid, layer));
    oq_writer_declare(writer, layer->name, ".g_idx", "I32", OQ_VECTOR(layer->columns));
}

typedef struct {
    uint32_t *codes, *zeros, *group_index;
    float *steps;
} packed;

static oq_status pack(oq_tensor_writer *writer, const oq_grid *grid, const oq_quantized *quantized, packed out,
                      oq_error *err) {
    const oq_layer *layer = quantized->layer;
    size_t size = oq_layer_group_size(layer, grid->group_size), groups = oq_layer_groups(layer, size);
    size_t zero_words = oq_stream_words(layer->rows, grid->bits);
#pragma omp parallel for schedule(static)
    for (size_t row = 0; row < layer->rows; row++)
        for (size_t column = 0; column < layer->columns; column++)
            oq_stream_put(out.codes + row, layer->rows, column, grid->bits,
                          quantized->codes[row * layer->columns + column]);
    for (size_t i = 0; i < layer->rows * groups; i++) {
        size_t row = i / groups, group = i % groups;
        out.steps[group * layer->rows + row] = quantized->grids[i].step;
        oq_stream_put(out.zeros + group * zero_words, 1, row, grid->bits,
                      (uint32_t)quantized->grids[i].zero - grid->symmetric);
    }
    for (size_t column = 0; column < layer->columns; column++)
        out.group_index[column] = (uint32_t)(column / size);
    OQ_TRY(oq_writer_put(writer, layer->name, ".qweight", out.codes, err));
    OQ_TRY(oq_writer_put(writer, layer->name, ".qzeros", out.zeros, err));
    OQ_TRY(oq_writer_put_floats(writer, layer->name, ".scales", out.steps, OQ_F32, err));
    return oq_writer_put(writer, layer->name, ".g_idx", out.group_index, err);
}

static oq_status write_layer(oq_tensor_writer *writer, const oq_scheme *scheme, const oq_quantized *quantized,
                             oq_error *err) {
    const oq_grid *grid = &scheme->grid;
    packed out = {
        .codes = calloc(oq_shape_count(codes_shape(grid, quantized->layer)), sizeof(uint32_t)),
        .zeros = calloc(oq_shape_count(zeros_shape(grid, quantized->layer)), sizeof(uint32_t)),
        .group_index = calloc(quantized->layer->columns, sizeof(uint32_t)),
        .steps = calloc(oq_shape_count(steps_shape(grid, quantized->layer)), sizeof(float)),
    };
    bool allocated = out.codes && out.zeros && out.group_index && out.steps;
    oq_status status = allocated ? pack(writer, grid, quantized, out, err) : OQ_NO_MEMORY(err);
    free(out.codes);
    free(out.zeros);
    free(out.group_index);
    free(out.steps);
    return status;
}

static json_t *describe(const oq_scheme *scheme, const oq_model *model) {
    const oq_grid *grid = &scheme->grid;
    json_t *config =
        json_pack("{s:s, s:i, s:I, s:b, s:b, s:s}", "quant_method", "gptq", "bits", grid->bits, "group_size",
                  grid->group_size ? (json_int_t)grid->group_size : -1, "sym", grid->symmetric, "desc_act", false,
                  "checkpoint_format", grid->symmetric ? "gptq" : "gptq_v2");
    if (!json_object_size(model->ignored) ||
        json_object_set_new(config, "modules_in_block_to_quantize",
                            json_pack("[o]", oq_list_layers(model, OQ_QUANTIZED))) == 0)
        return config;
    json_decref(config);
    return NULL;
}

static void warn(const oq_scheme *scheme, const oq_model *model, const oq_progress *progress) {
    if (model->family == &oq_family_gpt2)
        oq_note(
            progress,
            "note: transformers 5.15 and later trip over any packed GPT-2 while loading it, unless you first run "
            "`transformers.GPT2PreTrainedModel._init_weights = lambda *_: None`; --format dense needs no such step");
    const char *missed = model->family == &oq_family_falcon  ? "a Falcon's layers"
                         : model->architecture.experts.count ? "experts"
                         : model->family->other_linears && json_object_size(model->ignored)
                             ? "this model's layers after --ignore"
                             : NULL;
    if (missed)
        oq_note(progress,
                "warning: transformers 5 does not find %s in gptq, and runs on random weights instead; for it, use "
                "--format compressed-tensors",
                missed);
    if (scheme->grid.bits == 4 && (scheme->grid.group_size < 32 || scheme->grid.group_size > 256))
        oq_note(progress, "note: on a CPU, transformers' default 4-bit GPTQ kernels fail or go wrong unless groups are "
                          "of 32 to 256; load with quantization_config=GPTQConfig(4, backend=\"torch\")");
}

static oq_status read_grid(const oq_model *model, oq_grid *grid, bool *version_1, oq_error *err) {
    oq_status status = OQ_OK;
    oq_config config = {oq_model_quantization(model), &status, err};
    const char *layout = oq_config_text(config, "checkpoint_format", oq_config_text(config, "format", "gptq"));
    bool whole_rows = json_integer_value(json_object_get(config.object, "group_size")) == -1;
    grid->bits = (int)oq_config_size(config, "bits", OQ_REQUIRED);
    grid->group_size = whole_rows ? 0 : oq_config_size(config, "group_size", 128);
    *version_1 = strcmp(layout, "gptq") == 0;
    if (!holds_bits(grid->bits) || (!*version_1 && strcmp(layout, "gptq_v2") != 0))
        oq_config_refuse(config, OQ_ERR_UNSUPPORTED,
                         "omniq reads 2, 3, 4 or 8 bits in the checkpoint_format gptq or gptq_v2, "
                         "not %d bits in %s",
                         grid->bits, layout);
    if (status != OQ_OK)
        oq_add_context(err, "%s: quantization_config", model->directory.text);
    return status;
}

static uint32_t read_zero(const oq_tensor *zeros, size_t group, size_t row, int bits, bool version_1) {
    size_t first = group * zeros->shape.sizes[1];
    uint32_t top = (1U << bits) - 1;
    if (!version_1 || bits == 3)
        return (oq_stream_get(zeros->data, first, 1, row, bits) + version_1) & top;
    /* Version 1 writers subtract from a whole word at once, so a zero point of 0 borrows from its neighbour. */
    size_t bit = row * (size_t)bits;
    return (oq_read_word(zeros->data, first + bit / 32) + UINT32_MAX / top) >> bit % 32 & top;
}

static oq_status read_layer(const oq_model *model, const oq_layer *layer, float *weights, oq_error *err) {
    oq_grid grid;
    bool version_1;
    const oq_tensor *codes, *steps, *zeros;
    const uint8_t *group_index;
    OQ_TRY(read_grid(model, &grid, &version_1, err));
    size_t size = oq_layer_group_size(layer, grid.group_size);
    OQ_TRY(oq_model_require(model, layer->name, ".qweight", "I32", codes_shape(&grid, layer), &codes, err));
    OQ_TRY(oq_model_require(model, layer->name, ".scales", NULL, steps_shape(&grid, layer), &steps, err));
    OQ_TRY(oq_model_require(model, layer->name, ".qzeros", "I32", zeros_shape(&grid, layer), &zeros, err));
    OQ_TRY(oq_read_group_index(model, layer, ".g_idx", oq_layer_groups(layer, size), &group_index, err));
    if (!weights)
        return OQ_OK;
    oq_float_type step_type = oq_tensor_type(steps);
#pragma omp parallel for schedule(static)
    for (size_t row = 0; row < layer->rows; row++) {
        oq_group_grid fit = {0, 0};
        for (size_t column = 0, current = SIZE_MAX; column < layer->columns; column++) {
            size_t group = group_index ? oq_read_word(group_index, column) : column / size;
            if (group != current) {
                fit.step = oq_load_float(steps->data, step_type, group * layer->rows + row);
                fit.zero = (float)read_zero(zeros, group, row, grid.bits, version_1);
                current = group;
            }
            uint32_t code = oq_stream_get(codes->data, row, layer->rows, column, grid.bits);
            weights[row * layer->columns + column] = ((float)code - fit.zero) * fit.step;
        }
    }
    return OQ_OK;
}

const oq_format oq_format_gptq = {
    .name = "gptq",
    .supports = supports,
    .declare = declare,
    .write = write_layer,
    .describe = describe,
    .config_key = "quantization_config",
    .config_copy = "quantize_config.json",
    .warn = warn,
    .endings = {".qweight", ".qzeros", ".scales", ".g_idx"},
    .read = read_layer,
};
