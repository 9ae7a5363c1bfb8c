#include "lib/rewrite/plan.h"

#include <stdlib.h>

#include "lib/formats/gguf/choice.h"
#include "lib/models/widths.h"
#include "lib/rewrite/suggestion.h"

typedef struct {
    oq_checkpoint *source;
    oq_scheme *scheme;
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
    if (!oq_is_quantized(node, layer) || !oq_is_packed(s->source, layer))
        return OQ_OK;
    OQ_TRY(oq_inspect_layer(s->source, layer, &packed, err));
    oq_grid own = packed.layer.grid;
    if (s->source->format == &oq_format_awq || s->source->format == &oq_format_mlx)
        OQ_TRY(find_symmetry(s->source->format, &packed, &own, err));
    if (!common->bits) {
        *common = own;
        oq_layer embedding = oq_model_outer(&s->source->model, OQ_EMBEDDING);
        bool decoded = s->source->format != &oq_format_gguf && oq_is_packed(s->source, &embedding);
        s->scheme->model_type = oq_tensor_type(decoded ? &packed.steps : s->source->outer[OQ_EMBEDDING]);
    }
    if (s->source->format == &oq_format_gguf)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "GGUF's grids are its own");
    const char *key = oq_width_key(node, layer);
    if (own.bits != common->bits && !layer->expert &&
        json_object_set_new(s->source->model.widths, key, json_integer(own.bits)) != 0)
        return OQ_NO_MEMORY(err);
    int expected = oq_own_bits(&s->source->model, key);
    if (own.bits != (expected ? expected : common->bits) || own.group_size != common->group_size || packed.group_index)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "%s has a width, groups or an order of its own", layer->name);
    common->symmetric &= own.symmetric;
    common->kind = own.kind == OQ_PLAIN_GRID ? common->kind : own.kind;
    s->scheme->asymmetric_experts |= layer->is_expert && !own.symmetric;
    return OQ_OK;
}

/* Several of MLX's groups can repeat the grid of a longer one. */
static void split_groups(oq_scheme *scheme) {
    size_t given = scheme->grid.group_size;
    for (size_t size = 128; size >= OQ_SMALLEST_RUN; size /= 2) {
        scheme->grid.group_size = size;
        if (given % size == 0 && oq_can_hold(&oq_format_mlx, scheme))
            return;
    }
    scheme->grid.group_size = given ? given : OQ_SMALLEST_RUN;
}

/* A table that is packed already keeps its width, where MLX has it. */
static oq_status keep_table_widths(oq_checkpoint *source, const oq_scheme *scheme, oq_error *err) {
    for (oq_outer which = OQ_EMBEDDING; which <= (oq_scheme_ties(scheme) ? OQ_EMBEDDING : OQ_HEAD); which++) {
        oq_layer table = oq_model_outer(&source->model, which);
        const char *key = which == OQ_HEAD ? source->model.family->head : source->model.family->embedding;
        oq_packed packed;
        if (!oq_is_packed(source, &table))
            continue;
        OQ_TRY(oq_inspect_layer(source, &table, &packed, err));
        int bits = packed.layer.grid.bits == 7 ? 8 : packed.layer.grid.bits;
        if (bits != scheme->grid.bits && json_object_set_new(source->model.widths, key, json_integer(bits)) != 0)
            return OQ_NO_MEMORY(err);
    }
    return OQ_OK;
}

static oq_status fit_scheme(oq_checkpoint *source, const oq_format *format, const char *output, oq_scheme *scheme,
                            oq_error *err) {
    survey found = {source, scheme};
    OQ_TRY(oq_model_set_widths(&source->model, NULL, 0, err));
    OQ_TRY(oq_model_each_layer(&source->model, survey_layer, &found, err));
    if (!scheme->grid.bits)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "it has floats, and no codes");
    if (format == &oq_format_gguf && oq_is_mixed(scheme))
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "it has mixed widths");
    bool in_f16 = format == &oq_format_gptq || format == &oq_format_awq;
    scheme->grid.step_type = format->all_float32 ? OQ_F32 : in_f16 ? OQ_F16 : scheme->model_type;
    if (format == &oq_format_gguf)
        OQ_TRY(oq_gguf_recipe_holding(scheme->grid, output, &scheme->recipe, err));
    if (format == &oq_format_mlx) {
        split_groups(scheme);
        OQ_TRY(keep_table_widths(source, scheme, err));
    } else if (format != &oq_format_gguf && source->format == &oq_format_mlx && source->model.family->text_config) {
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "it needs the vision tower, which MLX does without");
    }
    scheme->quantizes_tables = scheme->recipe != NULL;
    OQ_TRY(oq_format_holds(format, scheme, err));
    if (scheme->recipe)
        scheme->grid = oq_block_grid(scheme->recipe->type);
    return oq_format_choose(scheme, &format, err);
}

oq_status oq_plan_rewrite(oq_checkpoint *source, const oq_format *format, const json_t *report, const char *output,
                          oq_scheme *scheme, oq_error *err) {
    *scheme = (oq_scheme){.model = &source->model, .activations = source->model.activations};
    oq_status status = fit_scheme(source, format, output, scheme, err);
    if (status == OQ_OK)
        return oq_assign_grids(&source->model, scheme, err);
    if (status == OQ_ERR_UNSUPPORTED) {
        oq_add_context(err, "the %s format cannot take the codes of %s", format->name, source->model.directory.text);
        oq_suggest_calibration(&source->model, format, scheme->grid, report, output, err);
    }
    return status;
}
