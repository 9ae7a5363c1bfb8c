#include "lib/rewrite/plan.h"

#include <stdlib.h>

#include "lib/formats/engines.h"
#include "lib/formats/gguf/recipes.h"
#include "lib/models/widths.h"

typedef struct {
    oq_checkpoint *source;
    oq_scheme *scheme;
    bool asymmetric_experts;
} survey;

/* AWQ and MLX do not say that a grid is symmetric, but their zero points show it. */
static oq_status find_symmetry(const oq_format *format, const oq_packed *packed, oq_grid *grid, oq_error *err) {
    const oq_layer *layer = &packed->layer;
    uint8_t *codes = calloc(layer->columns, 1);
    oq_group_grid *grids = calloc(oq_layer_groups(layer), sizeof *grids);
    bool allocated = codes && grids;
    grid->symmetric = allocated;
    for (size_t row = 0; grid->symmetric && row < layer->rows; row++) {
        format->unpack_row(packed, row, codes, grids);
        for (size_t g = 0; g < oq_layer_groups(layer); g++)
            grid->symmetric &= grids[g].zero == (oq_grid_top(grid) + 1) / 2 && grids[g].step > 0;
    }
    grid->kind = grid->symmetric ? OQ_PLAIN_GRID : grid->kind;
    free(codes);
    free(grids);
    return allocated ? OQ_OK : OQ_NO_MEMORY(err);
}

/* A symmetric grid is also an asymmetric one, so layers may differ in that alone. */
static oq_status survey_layer(void *context, const oq_node *node, const oq_layer *layer, oq_error *err) {
    survey *s = context;
    oq_grid *common = &s->scheme->grid;
    oq_packed packed;
    if (node->kind != OQ_NODE_LINEAR || !oq_is_packed(s->source, layer))
        return OQ_OK;
    OQ_TRY(oq_inspect_layer(s->source, layer, &packed, err));
    oq_grid own = packed.layer.grid;
    if (s->source->format == &oq_format_awq || s->source->format == &oq_format_mlx)
        OQ_TRY(find_symmetry(s->source->format, &packed, &own, err));
    if (!common->bits) {
        *common = own;
        s->scheme->model_type = oq_tensor_type(s->source->outer[OQ_EMBEDDING]);
    }
    if (s->source->format == &oq_format_gguf)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "GGUF's grids are its own");
    const char *key = oq_width_key(node, layer);
    if (own.bits != common->bits && !layer->expert &&
        json_object_set_new(s->source->model.widths, key, json_integer(own.bits)) != 0)
        return OQ_NO_MEMORY(err);
    int expected = oq_own_bits(&s->source->model, key);
    if (own.bits != (expected ? expected : common->bits) || own.group_size != common->group_size ||
        packed.group_index || layer->treatment == OQ_ROUTER)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "%s has a width, groups or an order of its own", layer->name);
    common->symmetric &= own.symmetric;
    common->kind = own.kind == OQ_PLAIN_GRID ? common->kind : own.kind;
    s->asymmetric_experts |= layer->is_expert && !own.symmetric;
    return OQ_OK;
}

static oq_status fit_scheme(oq_checkpoint *source, const oq_format *format, oq_scheme *scheme, oq_error *err) {
    survey found = {source, scheme, false};
    OQ_TRY(oq_model_set_widths(&source->model, NULL, 0, err));
    OQ_TRY(oq_model_each_layer(&source->model, survey_layer, &found, err));
    if (!scheme->grid.bits)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "it has floats, and no codes");
    if (format == &oq_format_gguf && oq_is_mixed(scheme))
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "it has mixed widths");
    bool in_f16 = format == &oq_format_gptq || format == &oq_format_awq;
    scheme->grid.step_type = format->all_float32 ? OQ_F32 : in_f16 ? OQ_F16 : scheme->model_type;
    scheme->recipe = format == &oq_format_gguf ? oq_gguf_recipe_holding(scheme->grid) : NULL;
    OQ_TRY(oq_format_holds(format, scheme, err));
    if (format->symmetric_experts && found.asymmetric_experts)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "its engines take no experts with zero points");
    if (scheme->recipe)
        scheme->grid = oq_block_grid(scheme->recipe->type);
    return oq_format_choose(scheme, &format, err);
}

/* The nearest width that the format has, with its own choice of groups. */
static int nearest_bits(const oq_format *format, int bits) {
    bool lacks = bits == 7 ? format == &oq_format_gguf || format == &oq_format_mlx || format == &oq_format_gptq
                           : bits > 4 && bits < 7 && format == &oq_format_gptq;
    return !bits || format == &oq_format_awq ? 4 : lacks ? 8 : bits;
}

static void add_word(oq_error *err, const char *flag, const char *text) {
    json_t *word = text ? oq_shell_word(text) : NULL;
    if (word)
        oq_set_message(err, "%s%s %s", err->message, flag, json_string_value(word));
    json_decref(word);
}

static void suggest(const oq_format *format, const oq_scheme *scheme, const json_t *report, const char *output,
                    oq_error *err) {
    const char *model = json_string_value(json_object_get(report, "model"));
    int bits = scheme->grid.bits ? scheme->grid.bits : (int)json_integer_value(json_object_get(report, "wbits"));
    oq_scheme plain = {.model = scheme->model, .grid = {.bits = nearest_bits(format, bits), .group_size = 32}};
    plain.recipe = oq_gguf_recipe_holding(oq_block_grid(OQ_Q4_0));
    oq_error reason;
    if (oq_format_holds(format, &plain, &reason) != OQ_OK) {
        oq_set_message(err, "%s. Nor would a new calibration fit it", err->message);
        return;
    }
    oq_set_message(err, "%s. Calibrate for that format instead: omniq-calibrate", err->message);
    add_word(err, "", model ? model : "MODEL");
    add_word(err, " -o", output);
    oq_set_message(err, "%s --format %s --wbits %d", err->message, format->name, plain.grid.bits);
    plain.grid.group_size = scheme->grid.group_size;
    if (format != &oq_format_gguf && plain.grid.group_size && oq_format_holds(format, &plain, &reason) == OQ_OK)
        oq_set_message(err, "%s --group-size %zu", err->message, plain.grid.group_size);
    if (format != &oq_format_gguf && scheme->grid.symmetric)
        oq_set_message(err, "%s --symmetric", err->message);
    const json_t *text = json_object_get(report, "calibration"), *files = json_object_get(text, "files");
    for (size_t i = 0; i < json_array_size(files); i++)
        add_word(err, i ? "" : " --calib", json_string_value(json_array_get(files, i)));
    add_word(err, " --text-field", json_string_value(json_object_get(text, "text_field")));
}

oq_status oq_plan_rewrite(oq_checkpoint *source, const oq_format *format, const json_t *report, const char *output,
                          oq_scheme *scheme, oq_error *err) {
    *scheme = (oq_scheme){.model = &source->model, .activations = source->model.activations};
    oq_status status = fit_scheme(source, format, scheme, err);
    if (status == OQ_OK)
        source->model.grid_rule = oq_scheme_rule(scheme);
    if (status == OQ_ERR_UNSUPPORTED) {
        json_object_clear(source->model.widths);
        oq_add_context(err, "the %s format cannot take the codes of %s", format->name, source->model.directory.text);
        suggest(format, scheme, report, output, err);
    }
    return status;
}
