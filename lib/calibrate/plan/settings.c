#include "lib/calibrate/plan/settings.h"

#include "kernels/sizes.h"
#include "lib/calibrate/plan/presets.h"
#include "lib/formats/compressed_floats.h"
#include "lib/formats/gguf/choice.h"
#include "lib/models/patterns.h"
#include "lib/models/widths.h"
#include "lib/options/schemes.h"

typedef struct {
    const oq_model *model;
    uint64_t weights_of_type[3], bytes, active;
    size_t widest;
    size_t group_size; /* the largest of 128, 64 and 32 that divides every layer so far, or 0 */
} survey;

static void fit_groups(survey *s, size_t columns) {
    while (s->group_size && columns % s->group_size)
        s->group_size = s->group_size > 32 ? s->group_size / 2 : 0;
}

static bool is_packed(const oq_model *model, const char *table) {
    return oq_own_bits(model, table) && oq_own_bits(model, table) != OQ_FLOAT_BITS;
}

static oq_status survey_layer(void *context, const oq_node *node, const oq_layer *layer, oq_error *err) {
    (void)err;
    survey *s = context;
    if (node->kind == OQ_NODE_LINEAR) {
        s->active += layer->rows * layer->columns * node->rows_per_token / node->copies;
        s->widest = larger(s->widest, layer->columns * node->copies / node->rows_per_token);
    }
    if (!oq_is_quantized(node, layer))
        return OQ_OK;

    oq_layer stored = oq_stored_layer(s->model->is_gguf ? &oq_format_gguf : NULL, s->model, layer);
    oq_float_type type = oq_tensor_type(oq_model_find(s->model, stored.name, ".weight"));
    s->weights_of_type[type] += layer->rows * layer->columns;
    s->bytes += layer->rows * layer->columns * oq_float_size(type);
    fit_groups(s, layer->columns);
    return OQ_OK;
}

/* With a budget, the width of the typical layer, which sets the learning rates. Every format that mixes has these. */
static int usual_bits(const oq_calibrate_options *options) {
    if (options->target_bits == OQ_AUTO)
        return options->wbits == OQ_AUTO ? 0 : (int)options->wbits;
    return options->target_bits < 2.75 ? 2 : options->target_bits < 3.75 ? 3 : options->target_bits < 7 ? 4 : 8;
}

oq_status oq_choose_recipe(const oq_calibrate_options *options, size_t width, const oq_gguf_recipe **recipe,
                           oq_error *err) {
    oq_gguf_request request = {.name = options->gguf_type,
                               .output = options->output,
                               .bits = options->gguf_type && options->target_bits != OQ_AUTO ? 0 : usual_bits(options),
                               .symmetric = options->symmetric,
                               .has_budget = options->target_bits != OQ_AUTO};
    if (options->group_size != OQ_AUTO)
        request.group_size = options->group_size ? (size_t)options->group_size : SIZE_MAX;
    return oq_gguf_choose_recipe(request, width, recipe, err);
}

static oq_status prepare_gguf(const oq_calibrate_options *options, oq_model *model, oq_scheme *scheme, oq_error *err) {
    OQ_TRY(oq_choose_recipe(options, model->architecture.width, &scheme->recipe, err));
    scheme->quantizes_tables = !oq_is_float_recipe(scheme->recipe);
    model->architecture.delta.tiled =
        model->family->llama_cpp.tiles_value_heads; /* so that groups lie as in the file */
    return OQ_OK;
}

/* GGUF lacks the config and the tokenizer's files that the other formats need. */
oq_status oq_choose_format(const oq_calibrate_options *options, const oq_model *model, const oq_format **format,
                           oq_error *err) {
    OQ_TRY(oq_format_parse(options->gguf_type ? "gguf" : options->format, options->output, format, err));
    if (model->is_gguf && *format && *format != &oq_format_gguf)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED,
                       "%s is a GGUF file, from which omniq writes only GGUF; for --format %s, give the model that it "
                       "was made from",
                       model->directory.text, (*format)->name);
    *format = model->is_gguf ? &oq_format_gguf : *format;
    return OQ_OK;
}

static oq_grid_kind kind_of(const oq_calibrate_options *options) {
    return options->scheme ? oq_find_scheme(options->scheme)->kind : OQ_PLAIN_GRID;
}

/* Engines' 8-bit integers are symmetric. Fewer bits cannot spare the levels. */
static oq_activation_grid choose_activations(const oq_calibrate_options *options) {
    oq_grid weights = {
        .bits = (int)options->wbits, .group_size = (size_t)options->group_size, .kind = kind_of(options)};
    if (oq_is_table(weights.kind))
        return oq_float_inputs_for(&weights);
    return (oq_activation_grid){
        .bits = (int)options->abits, .symmetric = options->abits == 8, .qkv = options->quantize_qkv};
}

static oq_status choose_scheme(const oq_calibrate_options *options, oq_model *model, oq_settings *settings,
                               oq_error *err) {
    OQ_TRY(oq_choose_format(options, model, &settings->format, err));
    if (settings->format == &oq_format_gguf)
        OQ_TRY(prepare_gguf(options, model, &settings->scheme, err));
    if (!oq_is_float_recipe(settings->scheme.recipe))
        OQ_TRY(oq_ignore_unpackable(settings->format, model, err));
    bool for_mlx = settings->format == &oq_format_mlx;
    settings->scheme.packs_routers = for_mlx;
    survey found = {.model = model, .group_size = for_mlx ? 64 : 128}; /* as mlx-lm */
    OQ_TRY(oq_model_each_layer(model, survey_layer, &found, err));
    if (is_packed(model, model->family->names.head) || is_packed(model, model->family->names.embedding))
        fit_groups(&found, model->architecture.embedding_width);
    oq_float_type commonest = OQ_F32;
    for (size_t type = 0; type < OQ_COUNT(found.weights_of_type); type++) {
        settings->linear_weights += found.weights_of_type[type];
        commonest = found.weights_of_type[type] > found.weights_of_type[commonest] ? (oq_float_type)type : commonest;
    }
    if (!settings->linear_weights)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED,
                       "the %s format packs only rows that are multiples of 32, and this model has none to quantize; "
                       "leave --format out, and name a directory with -o",
                       for_mlx ? "mlx" : "gguf");
    settings->scheme.model = model;
    settings->scheme.name = options->scheme;
    settings->scheme.kv_cache = options->kv_cache != NULL;
    settings->scheme.budgeted = options->target_bits != OQ_AUTO;
    settings->original_linear_bytes = found.bytes;
    settings->active_weights = found.active;
    settings->widest_inputs = found.widest;
    settings->scheme.model_type = commonest;
    settings->scheme.activations = model->activations;
    bool w8a8 = options->wbits == 8 && options->abits == 8 &&
                !options->n_layer_bits; /* engines have it symmetric, with whole rows */
    settings->scheme.grid = (oq_grid){
        .bits = usual_bits(options) ? usual_bits(options) : 4,
        .group_size = options->group_size != OQ_AUTO ? (size_t)options->group_size
                      : w8a8                         ? 0
                                                     : found.group_size,
        .symmetric = options->symmetric || w8a8,
        /* The same for every format, and exact in the type that an engine computes in. */
        .scale_type = commonest == OQ_BF16 ? OQ_BF16 : OQ_F16,
        .kind = kind_of(options),
    };
    if (kind_of(options) == OQ_FP8_GRID) /* its scales are so small that f16 would drop some of their bits */
        settings->scheme.grid.scale_type = commonest;
    if (settings->scheme.recipe)
        settings->scheme.grid = oq_recipe_grid(settings->scheme.recipe);
    if (oq_is_float_recipe(settings->scheme.recipe)) {
        settings->scheme.model_type = settings->scheme.recipe->floats;
        OQ_TRY(oq_ignore_all(model, err));
    }
    if (options->target_bits != OQ_AUTO && settings->format == &oq_format_awq)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED,
                       "the awq format has 4 bits alone, so --target-bits has nothing to choose; leave it out, or use "
                       "--format compressed-tensors");
    oq_error reason;
    if (options->target_bits != OQ_AUTO && settings->format && !settings->scheme.recipe &&
        oq_format_holds(settings->format, &settings->scheme, &reason) != OQ_OK)
        settings->scheme.grid.bits = 4; /* the others may pack only wider layers */
    OQ_TRY(oq_format_choose(&settings->scheme, &settings->format, err));
    return oq_assign_grids(model, &settings->scheme, err);
}

oq_status oq_choose_settings(const oq_calibrate_options *given, oq_model *model, oq_device *device,
                             oq_settings *settings, oq_error *err) {
    const oq_calibrate_options spelled_out = oq_with_scheme(given), *options = &spelled_out;
    bool learns = !oq_has_method(options, "rtn"), best = oq_has_method(options, "best");
    *settings = (oq_settings){
        .options = *options,
        .method = best     ? "best"
                  : learns ? "omniquant"
                           : "rtn",
        .learns = learns,
        .lwc = learns && options->lwc != OQ_OFF,
        .let = learns && options->let != OQ_OFF,
        .let_required = options->let == OQ_ON,
        .spreads_positions = best && model->family->positions,
        .second_order = best && options->second_order != OQ_OFF,
        .ranks = oq_ranks(options->team),
    };
    settings->trains_both = !best && settings->lwc && settings->let && !settings->let_required;
    if (oq_has_abits(options))
        model->activations = choose_activations(options);
    OQ_TRY(oq_model_ignore(model, options->ignore, options->n_ignore, err));
    OQ_TRY(oq_model_set_widths(model, options->layer_bits, options->n_layer_bits, err));
    OQ_TRY(choose_scheme(options, model, settings, err));
    bool is_named = options->effort && strcmp(options->effort, "auto") != 0;
    const oq_preset *chosen =
        is_named ? oq_find_preset(options->effort) : oq_usual_preset(device->is_host, settings->linear_weights);
    settings->effort = chosen->name;
    /* Sampling reads all weights again and again, so a GPU must hold them, and its caches beside them. */
    settings->samples_quickly = device->is_host || oq_fits_device(device, settings->original_linear_bytes / 2 * 3);
    settings->on_gpu = !device->is_host;
    return OQ_OK;
}

oq_calibrate_options oq_settled_options(const oq_settings *settings) {
    const oq_scheme *scheme = &settings->scheme;
    oq_calibrate_options o = settings->options;
    o.method = settings->method;
    o.effort = settings->effort;
    o.format = settings->format->name;
    o.gguf_type = scheme->recipe ? scheme->recipe->name : NULL;
    o.wbits = scheme->grid.bits;
    o.group_size = (int64_t)scheme->grid.group_size;
    o.symmetric = scheme->grid.symmetric;
    o.abits = oq_abits(scheme->activations);
    o.quantize_qkv = scheme->activations.qkv;
    o.lwc = settings->lwc ? OQ_ON : OQ_OFF;
    o.let = settings->let ? OQ_ON : OQ_OFF;
    o.second_order = settings->second_order ? OQ_ON : OQ_OFF;
    o.nsamples = (int64_t)settings->windows;
    o.seqlen = (int64_t)settings->length;
    o.batch_size = (int64_t)settings->batch;
    o.epochs = (int64_t)settings->epochs;
    o.sampled_tokens = (int64_t)(settings->sampled_windows * settings->length * settings->ranks);
    o.fresh_tokens = (int64_t)(settings->fresh_windows * settings->length * settings->ranks);
    o.fisher_tokens = (int64_t)settings->fisher_tokens;
    o.rounding_steps = (int64_t)settings->rounding_steps;
    o.polish_steps = (int64_t)settings->polish_steps;
    return o;
}
