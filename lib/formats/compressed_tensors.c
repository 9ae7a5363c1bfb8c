/* compressed-tensors. In pack-quantized, each row of codes is a bit stream, and so is each column of zero points. In
 * int-quantized, which W8A8 has, each is a signed byte. FP4 and FP8 are in compressed_floats.c.
 *
 * A Conv1D's weight is [inputs, outputs], and transformers decodes into it as it is. So a group is there a block of one
 * column, under the block strategy, whose zero points are signed bytes. */
#include <stdio.h>
#include <stdlib.h>

#include "kernels/sizes.h"
#include "lib/formats/bit_stream.h"
#include "lib/formats/compressed_floats.h"
#include "lib/formats/engines/rules.h"
#include "lib/formats/format.h"
#include "lib/formats/static_scales.h"
#include "lib/models/patterns.h"
#include "lib/models/task.h"
#include "lib/notify.h"

/* ---- Its quantization_config ---- */

static const char *layout_name(const oq_scheme *scheme) {
    if (oq_is_table(scheme->grid.kind))
        return oq_float_layout_name(&scheme->grid);
    return oq_is_w8a8(scheme) ? "int-quantized" : "pack-quantized";
}

static bool has_conv1d(const oq_scheme *scheme) {
    return scheme->model->family->has_conv1d;
}

/* One block size serves all layers, so for whole rows it is as high as any, and the others are padded. */
static json_t *describe_weights(const oq_scheme *scheme, const oq_grid *grid) {
    if (oq_is_table(grid->kind))
        return oq_describe_float_weights(grid);
    const oq_architecture *a = &scheme->model->architecture;
    json_int_t size = (json_int_t)grid->group_size, most = (json_int_t)larger(a->width, a->mlp_width);
    bool blocks = has_conv1d(scheme);
    const char *for_linears = size ? "group" : "channel";
    return json_pack("{s:i, s:s, s:b, s:s, s:o, s:o*, s:b}", "num_bits", grid->bits, "type", "int", "symmetric",
                     grid->symmetric, "strategy", blocks ? "block" : for_linears, "group_size",
                     size && !blocks ? json_integer(size) : json_null(), "block_structure",
                     blocks ? json_pack("[I, i]", size ? size : most, 1) : NULL, "dynamic", false);
}

static json_t *describe_group(const oq_scheme *scheme, const oq_grid *grid, json_t *targets) {
    oq_activation_grid tokens = scheme->activations;
    json_t *weights = describe_weights(scheme, grid);
    json_t *inputs = oq_is_table(tokens.kind) ? oq_describe_float_inputs(tokens)
                     : tokens.bits ? json_pack("{s:i, s:s, s:b, s:s, s:b}", "num_bits", tokens.bits, "type", "int",
                                               "symmetric", tokens.symmetric, "strategy", "token", "dynamic", true)
                                   : json_null();
    return json_pack("{s:o, s:s, s:o, s:o, s:n}", "targets", targets, "format", layout_name(scheme), "weights", weights,
                     "input_activations", inputs, "output_activations");
}

static json_t *name_for_engines(const oq_family *family, const char *name) {
    return family->wrapper ? json_sprintf("re:.*[.]%s$", oq_reliable_name(family, name)) : json_string(name);
}

/* Fused experts have no names of their own, so a pattern takes all that engines make up for them. */
static json_t *name_in_ignore(const oq_family *family, const char *name, bool *is_covered) {
    const char *own = oq_reliable_name(family, name), *experts = strstr(own, ".experts");
    bool is_fused = experts && family->experts_stored != OQ_FUSED_OR_NOT;
    *is_covered = is_fused && experts[strlen(".experts")];
    if (*is_covered)
        return NULL;
    return is_fused ? json_sprintf("re:(.*[.])?%s([.]|$)", own) : name_for_engines(family, name);
}

static int add_layers(json_t *list, const oq_model *model, oq_treatment treatment) {
    json_t *names = oq_list_layers(model, treatment);
    int failed = !names || oq_add_joined_names(model, names);
    for (size_t i = 0; i < json_array_size(names); i++) {
        bool is_covered;
        json_t *name = name_in_ignore(model->family, json_string_value(json_array_get(names, i)), &is_covered);
        failed |= !is_covered && json_array_append_new(list, name);
    }
    json_decref(names);
    return failed;
}

static int add_drafts(json_t *list, const oq_model *model) {
    json_t *drafts = oq_list_drafts(model);
    int failed = !drafts;
    for (size_t i = 0; i < json_array_size(drafts); i++)
        failed |=
            json_array_append_new(list, json_sprintf("re:(.*[.])?%s[.]", json_string_value(json_array_get(drafts, i))));
    json_decref(drafts);
    return failed;
}

static json_t *list_float_linears(const oq_scheme *scheme) {
    const oq_model *model = scheme->model;
    const oq_family *family = model->family;
    json_t *list = oq_list_carried_linears(model);
    int failed = add_layers(list, model, OQ_KEPT_FLOAT) | add_layers(list, model, OQ_IGNORED);
    for (size_t i = 0; family->wrapper && i < OQ_COUNT(family->wrapper->towers) && family->wrapper->towers[i]; i++)
        failed |= json_array_append_new(list, json_sprintf("re:.*%s", family->wrapper->towers[i]));
    failed |= add_drafts(list, model);
    if (!oq_scheme_outer(scheme, OQ_HEAD).grid.bits)
        failed |= json_array_insert_new(list, 0, json_string(family->wrapper ? "re:.*lm_head" : family->names.head));
    failed |= oq_add_projections(model, list);
    return oq_json_unless(failed, list);
}

#define EXPERTS "re:.*[.]experts[.].*"

typedef struct {
    const oq_scheme *scheme;
    json_t *targets[9]; /* by width; the experts' are at 0 */
    oq_grid grids[9];
} sorting;

static oq_status sort_layer(void *context, const oq_node *node, const oq_layer *layer, oq_error *err) {
    sorting *s = context;
    int slot = layer->is_expert ? 0 : layer->grid.bits;
    if (!s->targets[slot])
        s->targets[slot] = layer->is_expert ? json_pack("[s]", EXPERTS) : json_array();
    s->grids[slot] = layer->grid;
    if (layer->is_expert)
        return OQ_OK;
    const char *dot = strrchr(layer->name, '.');
    json_t *name = node ? name_for_engines(s->scheme->model->family, layer->name)
                        : json_sprintf("re:(.*[.])?%s$", dot ? dot + 1 : layer->name);
    return json_array_append_new(s->targets[slot], name) == 0 ? OQ_OK : OQ_NO_MEMORY(err);
}

/* Every layer is named, since vLLM would take a group for all Linear modules first for those that it joins. */
static json_t *describe_mixed_groups(const oq_scheme *scheme) {
    sorting s = {.scheme = scheme};
    oq_error no_memory;
    json_t *groups = json_object();
    int failed = oq_each_quantized(scheme, sort_layer, &s, &no_memory) != OQ_OK;
    for (size_t slot = OQ_COUNT(s.targets); slot--;) {
        char name[32];
        snprintf(name, sizeof name, "group_%zu", json_object_size(groups));
        failed |= oq_add_joined_names(scheme->model, s.targets[slot]);
        if (s.targets[slot])
            failed |= json_object_set_new(groups, name, describe_group(scheme, &s.grids[slot], s.targets[slot]));
    }
    return oq_json_unless(failed, groups);
}

static json_t *describe_groups(const oq_scheme *scheme) {
    if (oq_is_mixed(scheme))
        return describe_mixed_groups(scheme);
    oq_grid symmetric = scheme->grid;
    symmetric.symmetric = true;
    return json_pack("{s:o, s:o*}", "group_0",
                     describe_group(scheme, &scheme->grid, json_pack("[s]", has_conv1d(scheme) ? "Conv1D" : "Linear")),
                     "group_1",
                     scheme->symmetric_experts ? describe_group(scheme, &symmetric, json_pack("[s]", EXPERTS)) : NULL);
}

/* The library decodes FP4 to bf16 whatever the model's type, and transformers could then not multiply by it. */
static bool needs_bf16(const oq_scheme *scheme) {
    return oq_levels_of(scheme->grid.kind) == OQ_FP4_LEVELS;
}

static int declare_bf16(json_t *config) {
    static const char *const keys[] = {"dtype", "torch_dtype"};
    json_t *nested = json_object_get(config, "text_config");
    int failed = json_object_get(config, keys[1]) ? 0 : json_object_set_new(config, keys[0], json_string("bfloat16"));
    for (size_t i = 0; i < 2 * OQ_COUNT(keys); i++)
        if (json_object_get(i % 2 ? nested : config, keys[i / 2]))
            failed |= json_object_set_new(i % 2 ? nested : config, keys[i / 2], json_string("bfloat16"));
    return failed;
}

static bool describe(const oq_scheme *scheme, json_t *config) {
    oq_survey survey = oq_survey_output(&oq_format_compressed_tensors, scheme);
    oq_error reason;
    json_t *dequantize =
        oq_needs_dequantize(scheme) && oq_transformers_reads(&survey, &reason) == OQ_OK ? json_true() : NULL;
    /* transformers would draw these experts at random, or misread them, and run. It refuses a status that it does not
     * know, and shows it. vLLM does not read the status. */
    bool misreads =
        survey.expert_widths && oq_is_table(scheme->grid.kind) && oq_transformers_reads(&survey, &reason) != OQ_OK;
    const char *status = oq_needs_our_loader(&survey)             ? "packed experts, for vLLM or omniq.load"
                         : oq_misses_experts(&survey) || misreads ? "packed experts, only for vLLM"
                                                                  : "compressed";
    json_t *all = json_pack("{s:s, s:s, s:s, s:o, s:o, s:o*, s:o*}", "quant_method", "compressed-tensors", "format",
                            layout_name(scheme), "quantization_status", status, "ignore", list_float_linears(scheme),
                            "config_groups", describe_groups(scheme), "kv_cache_scheme",
                            scheme->kv_cache ? oq_describe_kv_cache() : NULL, "dequantize", dequantize);
    return json_object_set_new(config, "quantization_config", all) == 0 &&
           !(needs_bf16(scheme) && declare_bf16(config));
}

typedef enum { NO_MATCH, BY_CLASS, BY_REGEX, BY_NAME } match;

static match match_target(oq_config config, const char *target, const char *name) {
    if (!target)
        return NO_MATCH;
    if (strcmp(target, name) == 0)
        return BY_NAME;
    if (strncmp(target, "re:", 3) != 0)
        return strcmp(target, "Linear") == 0 ? BY_CLASS : NO_MATCH;
    oq_name_pattern pattern = {0};
    if (*config.status == OQ_OK)
        *config.status = oq_name_pattern_compile(&pattern, target, config.err);
    bool matches = *config.status == OQ_OK && oq_name_matches(&pattern, name);
    oq_name_pattern_free(&pattern);
    return matches ? BY_REGEX : NO_MATCH;
}

static oq_config find_group(oq_config config, const char *name) {
    json_t *groups = json_object_get(config.object, "config_groups"), *group, *found = NULL;
    const char *key;
    match closest = NO_MATCH;
    json_object_foreach(groups, key, group) {
        const json_t *targets = json_object_get(group, "targets");
        for (size_t i = 0; i < json_array_size(targets); i++) {
            match own = match_target(config, json_string_value(json_array_get(targets, i)), name);
            found = own > closest || json_object_size(groups) == 1 ? group : found;
            closest = own > closest ? own : closest;
        }
    }
    if (!found)
        oq_config_refuse(config, OQ_ERR_INPUT, "%s is quantized, but no config group has it among its targets", name);
    return oq_config_within(config, found);
}

static size_t read_block_height(oq_config weights, const oq_layer *layer) {
    json_int_t height = 0, width = 0;
    if (json_unpack(json_object_get(weights.object, "block_structure"), "[II!]", &height, &width) != 0 || height < 1 ||
        width != 1)
        oq_config_refuse(weights, OQ_ERR_UNSUPPORTED, "for a Conv1D omniq reads a block_structure of [N, 1]");
    return (size_t)height > layer->columns ? 0 : (size_t)height;
}

/* From the config group whose targets fit the layer most closely. */
static oq_status read_grid(const oq_model *model, const oq_layer *layer, oq_grid *grid, oq_error *err) {
    oq_status status = OQ_OK;
    oq_config config = find_group((oq_config){oq_model_quantization(model), &status, err}, layer->name);
    oq_config weights = oq_config_within(config, json_object_get(config.object, "weights"));
    if (strcmp(oq_config_text(weights, "type", "int"), "float") == 0) {
        *grid = oq_read_float_weights(weights);
        return oq_in_quantization_config(model, status, err);
    }
    const char *strategy =
        oq_config_text(weights, "strategy", oq_config_has(weights, "group_size") ? "group" : "channel");
    bool grouped = strcmp(strategy, "group") == 0;
    if (strcmp(oq_config_text(weights, "type", "int"), "int") != 0 ||
        (layer->transposed ? strcmp(strategy, "block") != 0 : !grouped && strcmp(strategy, "channel") != 0))
        oq_config_refuse(
            config, OQ_ERR_UNSUPPORTED,
            "omniq reads weights of the type int, with the strategy group or channel, or block for a Conv1D");
    grid->bits = (int)oq_config_size(weights, "num_bits", OQ_REQUIRED);
    if (layer->transposed)
        grid->group_size = read_block_height(weights, layer);
    else
        grid->group_size = grouped ? oq_config_size(weights, "group_size", OQ_REQUIRED) : 0;
    grid->symmetric = oq_config_flag(weights, "symmetric", true);
    if (grid->bits > 8)
        oq_config_refuse(config, OQ_ERR_UNSUPPORTED, "num_bits is %d; omniq reads up to 8", grid->bits);
    return oq_in_quantization_config(model, status, err);
}

static oq_activation_grid read_inputs(oq_config group) {
    if (oq_config_has(group, "output_activations"))
        oq_config_refuse(group, OQ_ERR_UNSUPPORTED, "omniq does not apply output_activations");
    if (!oq_config_has(group, "input_activations"))
        return (oq_activation_grid){0};
    oq_config inputs = oq_config_within(group, json_object_get(group.object, "input_activations"));
    if (strcmp(oq_config_text(inputs, "type", "int"), "float") == 0)
        return oq_read_float_inputs(inputs);
    oq_activation_grid grid = {.bits = (int)oq_config_size(inputs, "num_bits", 8),
                               .symmetric = oq_config_flag(inputs, "symmetric", true)};
    if (grid.bits < 2 || grid.bits > 8 || strcmp(oq_config_text(inputs, "type", "int"), "int") != 0 ||
        strcmp(oq_config_text(inputs, "strategy", ""), "token") != 0 ||
        !json_is_true(json_object_get(inputs.object, "dynamic")))
        oq_config_refuse(
            group, OQ_ERR_UNSUPPORTED,
            "omniq applies input_activations of the type int, with 2 to 8 bits, dynamic and with the strategy token");
    return grid;
}

static bool same_inputs(oq_activation_grid a, oq_activation_grid b) {
    return a.bits == b.bits && a.symmetric == b.symmetric && a.kind == b.kind && a.group_size == b.group_size &&
           a.is_static == b.is_static;
}

/* Also refuses what the config has beyond weights, inputs and the cache. */
static oq_status read_activations(oq_model *model, oq_error *err) {
    oq_status status = OQ_OK;
    oq_config config = {json_object_get(model->config, "quantization_config"), &status, err};
    json_t *groups = json_object_get(config.object, "config_groups"), *group;
    const char *key;
    if (json_object_size(json_object_get(config.object, "transform_config")))
        oq_config_refuse(config, OQ_ERR_UNSUPPORTED, "omniq does not apply a transform_config");
    model->activations = read_inputs(oq_config_within(config, json_object_iter_value(json_object_iter(groups))));
    json_object_foreach(groups, key, group) {
        oq_activation_grid own = read_inputs(oq_config_within(config, group));
        if (!same_inputs(own, model->activations))
            oq_config_refuse(config, OQ_ERR_UNSUPPORTED,
                             "omniq applies the same input_activations to all groups, and %s has others", key);
    }
    model->activations.kv_cache = oq_config_has(config, "kv_cache_scheme");
    if (model->activations.kv_cache)
        oq_check_kv_cache(oq_config_within(config, json_object_get(config.object, "kv_cache_scheme")));
    if (model->activations.kv_cache && status == OQ_OK)
        status = oq_supports_kv_cache(model, err);
    return oq_in_quantization_config(model, status, err);
}

/* ---- Its tensors ---- */

static oq_shape codes_shape(const oq_layer *layer) {
    return layer->transposed ? OQ_MATRIX(layer->columns, oq_stream_words(layer->rows, layer->grid.bits))
                             : OQ_MATRIX(layer->rows, oq_stream_words(layer->columns, layer->grid.bits));
}

static oq_shape scales_shape(const oq_layer *layer) {
    return layer->transposed ? OQ_MATRIX(oq_layer_groups(layer), layer->rows)
                             : OQ_MATRIX(layer->rows, oq_layer_groups(layer));
}

static oq_shape zeros_shape(const oq_layer *layer) {
    return layer->transposed ? scales_shape(layer)
                             : OQ_MATRIX(oq_stream_words(layer->rows, layer->grid.bits), oq_layer_groups(layer));
}

static oq_status supports_model(const oq_scheme *scheme, oq_error *err) {
    return scheme->kv_cache ? oq_supports_kv_cache(scheme->model, err) : OQ_OK;
}

static void warn(const oq_scheme *scheme, const oq_progress *progress) {
    if (needs_bf16(scheme) && scheme->model_type != OQ_BF16)
        oq_note(progress, "note: the output's config asks for bf16, the one type in which transformers runs FP4");
    if (scheme->grid.kind == OQ_MXFP4_GRID && !scheme->activations.bits)
        oq_note(progress, "note: on a card with FP4 arithmetic, vLLM may round MXFP4's activations all the same; "
                          "--scheme MXFP4 calibrates for that");
}

static oq_status supports(const oq_scheme *scheme, const oq_layer *layer, oq_error *err) {
    if (scheme->activations.qkv)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "it has no place for --quantize-qkv");
    if (oq_is_table(scheme->grid.kind))
        return oq_supports_floats(scheme, layer, err);
    OQ_TRY(oq_require_plain_weights(&(oq_scheme){.grid = scheme->grid}, err));
    if (layer->transposed && scheme->activations.bits)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "it has --abits only for Linear modules, and %s is a Conv1D",
                       layer->name);
    if (!layer->transposed && has_conv1d(scheme))
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "its engines take no packed head beside Conv1D layers");
    return oq_require_whole_groups(layer, scheme->grid.group_size, err);
}

static void declare(oq_tensor_writer *writer, const oq_scheme *scheme, const oq_layer *layer) {
    if (oq_is_table(layer->grid.kind)) {
        oq_declare_floats(writer, scheme, layer);
        return;
    }
    if (oq_is_w8a8(scheme))
        oq_writer_declare(writer, layer->name, ".weight", "I8", oq_stored_shape(layer));
    else
        oq_writer_declare(writer, layer->name, ".weight_packed", "I32", codes_shape(layer));
    oq_writer_declare(writer, layer->name, ".weight_scale", oq_dtype_name(scheme->model_type), scales_shape(layer));
    if (!oq_is_w8a8(scheme))
        oq_writer_declare(writer, layer->name, ".weight_shape", "I64", OQ_VECTOR(2));
    if (!layer->grid.symmetric)
        oq_writer_declare(writer, layer->name, ".weight_zero_point", layer->transposed ? "I8" : "I32",
                          zeros_shape(layer));
}

static void pack_linear(const oq_quantized *quantized, uint32_t *codes, uint32_t *zeros, float *scales) {
    const oq_layer *layer = quantized->layer;
    int bits = layer->grid.bits;
    size_t groups = oq_layer_groups(layer), words = oq_stream_words(layer->columns, bits);
#pragma omp parallel for schedule(static)
    for (size_t row = 0; row < layer->rows; row++)
        oq_stream_pack(codes + row * words, quantized->codes + row * layer->columns, layer->columns, bits);
    for (size_t row = 0; row < layer->rows; row++)
        for (size_t g = 0; g < groups; g++) {
            scales[row * groups + g] = quantized->grids[row * groups + g].scale;
            oq_stream_put(zeros + g, groups, row, bits, (uint32_t)quantized->grids[row * groups + g].zero);
        }
}

static void pack_conv1d(const oq_quantized *quantized, uint32_t *codes, int8_t *zeros, float *scales) {
    const oq_layer *layer = quantized->layer;
    int bits = layer->grid.bits;
    size_t groups = oq_layer_groups(layer), words = oq_stream_words(layer->rows, bits);
#pragma omp parallel for schedule(static)
    for (size_t column = 0; column < layer->columns; column++)
        for (size_t row = 0; row < layer->rows; row++)
            oq_stream_put(codes + column * words, 1, row, bits, quantized->codes[row * layer->columns + column]);
    for (size_t i = 0; i < layer->rows * groups; i++) {
        size_t place = i % groups * layer->rows + i / groups;
        scales[place] = quantized->grids[i].scale;
        zeros[place] = (int8_t)((int)quantized->grids[i].zero - (1 << (bits - 1)));
    }
}

static oq_status pack(oq_tensor_writer *writer, const oq_grid *grid, const oq_quantized *quantized, uint32_t *codes,
                      uint32_t *zeros, float *scales, oq_error *err) {
    const oq_layer *layer = quantized->layer;
    if (layer->transposed)
        pack_conv1d(quantized, codes, (int8_t *)zeros, scales);
    else
        pack_linear(quantized, codes, zeros, scales);
    oq_shape stored = oq_stored_shape(layer);
    int64_t shape[2] = {(int64_t)stored.sizes[0], (int64_t)stored.sizes[1]};
    OQ_TRY(oq_writer_put(writer, layer->name, ".weight_packed", codes, err));
    OQ_TRY(oq_writer_put_floats(writer, layer->name, ".weight_scale", scales, OQ_F32, err));
    OQ_TRY(oq_writer_put(writer, layer->name, ".weight_shape", shape, err));
    return grid->symmetric ? OQ_OK : oq_writer_put(writer, layer->name, ".weight_zero_point", zeros, err);
}

static oq_status write_bytes(oq_tensor_writer *writer, const oq_quantized *quantized, int8_t *codes, float *scales,
                             oq_error *err) {
    const oq_layer *layer = quantized->layer;
    for (size_t i = 0; i < layer->rows * layer->columns; i++)
        codes[i] = (int8_t)(quantized->codes[i] - 128);
    for (size_t row = 0; row < layer->rows; row++)
        scales[row] = quantized->grids[row].scale;
    OQ_TRY(oq_writer_put(writer, layer->name, ".weight", codes, err));
    return oq_writer_put_floats(writer, layer->name, ".weight_scale", scales, OQ_F32, err);
}

static oq_status write_layer(oq_tensor_writer *writer, const oq_scheme *scheme, const oq_quantized *quantized,
                             oq_error *err) {
    const oq_grid *grid = &quantized->layer->grid;
    if (oq_is_table(grid->kind))
        return oq_write_floats(writer, quantized, err);
    uint32_t *codes = calloc(oq_shape_count(codes_shape(quantized->layer)), sizeof *codes);
    uint32_t *zeros = calloc(oq_shape_count(zeros_shape(quantized->layer)), sizeof *zeros);
    float *scales = calloc(oq_shape_count(scales_shape(quantized->layer)), sizeof *scales);
    oq_status status = codes && zeros && scales ? OQ_OK : OQ_NO_MEMORY(err);
    if (status == OQ_OK)
        status = oq_is_w8a8(scheme) ? write_bytes(writer, quantized, (int8_t *)codes, scales, err)
                                    : pack(writer, grid, quantized, codes, zeros, scales, err);
    free(codes);
    free(zeros);
    free(scales);
    return status;
}

/* Version 0.17 of the library left a word's spare bits unused. */
enum { BIT_STREAM, WHOLE_WORDS, BYTES };

static size_t words_for(const oq_packed *p, size_t count) {
    size_t per_word = 32 / (size_t)p->layer.grid.bits;
    return p->layout == WHOLE_WORDS ? (count + per_word - 1) / per_word : oq_stream_words(count, p->layer.grid.bits);
}

static oq_status inspect_conv1d(const oq_model *model, oq_packed *p, oq_error *err) {
    const oq_layer *layer = &p->layer;
    OQ_TRY(oq_model_require(model, layer, ".weight_packed", "I32", codes_shape(layer), &p->codes, err));
    OQ_TRY(oq_model_require(model, layer, ".weight_scale", NULL, scales_shape(layer), &p->scales, err));
    return layer->grid.symmetric
               ? OQ_OK
               : oq_model_require(model, layer, ".weight_zero_point", "I8", zeros_shape(layer), &p->zeros, err);
}

static oq_status inspect(const oq_model *model, oq_packed *p, oq_error *err) {
    const oq_layer *layer = &p->layer;
    OQ_TRY(read_grid(model, layer, &p->layer.grid, err));
    if (oq_is_table(layer->grid.kind))
        return oq_inspect_fp4(model, p, err);
    if (layer->transposed)
        return inspect_conv1d(model, p, err);
    const oq_tensor *words = oq_model_find(model, layer->name, ".weight_packed");
    bool in_bytes = !words && oq_model_find(model, layer->name, ".weight");
    p->layout = in_bytes ? BYTES : BIT_STREAM;
    if (words && words->shape.sizes[1] > codes_shape(layer).sizes[1])
        p->layout = WHOLE_WORDS;
    OQ_TRY(in_bytes ? oq_model_require(model, layer, ".weight", "I8", oq_stored_shape(layer), &p->codes, err)
                    : oq_model_require(model, layer, ".weight_packed", "I32",
                                       OQ_MATRIX(layer->rows, words_for(p, layer->columns)), &p->codes, err));
    OQ_TRY(oq_model_require(model, layer, ".weight_scale", NULL, scales_shape(layer), &p->scales, err));
    if (!layer->grid.symmetric)
        OQ_TRY(oq_model_require(model, layer, ".weight_zero_point", in_bytes ? "I8" : "I32",
                                OQ_MATRIX(in_bytes ? layer->rows : words_for(p, layer->rows), oq_layer_groups(layer)),
                                &p->zeros, err));
    return oq_read_group_index(model, ".weight_g_idx", p, err);
}

static uint32_t value_at(const oq_packed *p, const oq_tensor *tensor, size_t first, size_t stride, size_t index) {
    int bits = p->layer.grid.bits;
    size_t per_word = 32 / (size_t)bits;
    if (p->layout == BYTES)
        return (uint8_t)(tensor->data[first + index * stride] + (1U << (bits - 1)));
    return p->layout == WHOLE_WORDS
               ? oq_stream_get(tensor->data, first + index / per_word * stride, stride, index % per_word, bits)
               : oq_stream_get(tensor->data, first, stride, index, bits);
}

static void unpack_conv1d_row(const oq_packed *p, size_t row, uint8_t *codes, oq_group_grid *grids) {
    const oq_layer *layer = &p->layer;
    oq_float_type scale_type = oq_tensor_type(&p->scales);
    for (size_t column = 0; column < layer->columns; column++)
        codes[column] =
            (uint8_t)oq_stream_get(p->codes.data, column * p->codes.shape.sizes[1], 1, row, layer->grid.bits);
    for (size_t g = 0, groups = oq_layer_groups(layer); g < groups; g++) {
        size_t place = g * layer->rows + row;
        uint8_t zero = (uint8_t)((p->zeros.data ? p->zeros.data[place] : 0) + (1U << (layer->grid.bits - 1)));
        grids[g] = (oq_group_grid){oq_load_float(p->scales.data, scale_type, place), zero};
    }
}

static void unpack_row(const oq_packed *p, size_t row, uint8_t *codes, oq_group_grid *grids) {
    if (oq_is_table(p->layer.grid.kind) || p->layer.transposed) {
        (p->layer.transposed ? unpack_conv1d_row : oq_unpack_fp4_row)(p, row, codes, grids);
        return;
    }
    size_t groups = oq_layer_groups(&p->layer);
    oq_float_type scale_type = oq_tensor_type(&p->scales);
    size_t first = row * p->codes.shape.sizes[1];
    if (p->layout == BIT_STREAM)
        oq_stream_unpack(codes, p->codes.data + first * sizeof(uint32_t), p->layer.columns, p->layer.grid.bits);
    for (size_t column = 0; p->layout != BIT_STREAM && column < p->layer.columns; column++)
        codes[column] = (uint8_t)value_at(p, &p->codes, first, 1, column);
    for (size_t g = 0; g < groups; g++)
        grids[g] = (oq_group_grid){
            oq_load_float(p->scales.data, scale_type, row * groups + g),
            (float)(p->zeros.data ? value_at(p, &p->zeros, g, groups, row) : 1U << (p->layer.grid.bits - 1))};
}

const oq_format oq_format_compressed_tensors = {
    .name = "compressed-tensors",
    .kind = OQ_COMPRESSED_TENSORS,
    .symmetric_experts = true,
    .joins_stacks = true,
    .packs_head = true,
    .supports_model = supports_model,
    .supports = supports,
    .declare = declare,
    .write = write_layer,
    .describe = describe,
    .warn = warn,
    .endings = {".weight_scale", ".weight_packed", ".weight", ".weight_zero_point", ".weight_shape", ".weight_g_idx",
                ".weight_global_scale"},
    .inspect = inspect,
    .unpack_row = unpack_row,
    .read_activations = read_activations,
};
