#include "lib/rewrite/suggestion.h"

#include <stdlib.h>

#include "lib/formats/engines.h"
#include "lib/formats/gguf/choice.h"
#include "lib/models/patterns.h"

static const char *text_in(const json_t *object, const char *key) {
    return json_string_value(json_object_get(object, key));
}

static json_int_t integer_in(const json_t *object, const char *key) {
    return json_integer_value(json_object_get(object, key));
}

/* The nearest width that the format has. */
static int nearest_bits(const oq_format *format, int bits) {
    static const int lacking[OQ_FORMATS] = {
        [OQ_GPTQ] = 1 << 5 | 1 << 6 | 1 << 7, [OQ_GGUF] = 1 << 7, [OQ_MLX] = 1 << 7};
    if (bits < 2 || bits > 8 || format->kind == OQ_AWQ)
        return 4;
    return lacking[format->kind] & 1 << bits ? 8 : bits;
}

/* Only the report knows a dense checkpoint's. */
static oq_grid reported_grid(const json_t *report) {
    return (oq_grid){.bits = (int)integer_in(report, "wbits"),
                     .group_size = text_in(report, "group_size") || integer_in(report, "group_size") > 0
                                       ? (size_t)integer_in(report, "group_size")
                                       : 32,
                     .symmetric = json_is_true(json_object_get(report, "symmetric"))};
}

/* The run's patterns, or for want of them the layers' names. Gives the model just those. */
static json_t *ignore_as_before(oq_model *model, const json_t *report) {
    json_t *patterns = json_object_get(report, "ignore");
    patterns = json_is_array(patterns) ? patterns : json_object_get(report, "ignored_layers");
    patterns = json_is_array(patterns) ? json_incref(patterns) : oq_list_layers(model, OQ_IGNORED);
    const char **texts = calloc(json_array_size(patterns) + 1, sizeof *texts);
    size_t count = 0;
    while (texts && json_is_string(json_array_get(patterns, count))) {
        texts[count] = json_string_value(json_array_get(patterns, count));
        count++;
    }
    oq_error unused; /* a pattern that is refused is for omniq-calibrate to explain */
    oq_model_ignore(model, texts, count, &unused);
    free(texts);
    return patterns;
}

/* Takes the first that the format holds, from the scheme's own on. */
static bool fit_groups(const oq_format *format, oq_scheme *scheme) {
    const size_t sizes[] = {scheme->grid.group_size, 128, 64, 32, 0};
    for (size_t i = 0; i < OQ_COUNT(sizes); i++) {
        scheme->grid.group_size = sizes[i];
        if (oq_can_hold(format, scheme))
            return true;
    }
    return false;
}

/* vLLM takes GPTQ only when it is symmetric, with 4 or 8 bits, and some models have no other engine for it. */
static bool fit_grid(const oq_format *format, oq_scheme *scheme) {
    const oq_grid given = scheme->grid;
    const int widths[] = {given.bits, 4};
    for (size_t i = 0; i < 2 * OQ_COUNT(widths); i++) {
        scheme->grid = given;
        scheme->grid.bits = widths[i / 2];
        scheme->grid.symmetric |= i % 2;
        if (fit_groups(format, scheme))
            return true;
    }
    return false;
}

static void fit_activations(const oq_format *format, oq_activation_grid activations, oq_scheme *scheme) {
    scheme->activations = activations;
    if (!oq_can_hold(format, scheme))
        scheme->activations.qkv = false;
    if (!oq_can_hold(format, scheme))
        scheme->activations = (oq_activation_grid){0};
}

static void add_word(oq_error *line, const char *flag, const char *text) {
    json_t *word = text ? oq_shell_word(text) : NULL;
    if (word)
        oq_set_message(line, "%s%s %s", line->message, flag, json_string_value(word));
    json_decref(word);
}

static void add_words(oq_error *line, const char *flag, const json_t *list) {
    for (size_t i = 0; i < json_array_size(list); i++)
        add_word(line, i ? "" : flag, json_string_value(json_array_get(list, i)));
}

static void add_integer(oq_error *line, const char *flag, const json_t *value) {
    if (json_is_integer(value))
        oq_set_message(line, "%s%s %lld", line->message, flag, json_integer_value(value));
}

static bool names_gguf_type(const char *output) {
    oq_gguf_claim claim;
    oq_error unused;
    return oq_gguf_read_name(output, &claim, &unused) == OQ_OK && claim.bits;
}

static void add_scheme(oq_error *line, const oq_format *format, const oq_scheme *scheme, const char *output) {
    oq_set_message(line, "%s --format %s", line->message, format->name);
    if (format != &oq_format_gguf || !names_gguf_type(output))
        oq_set_message(line, "%s --wbits %d", line->message, scheme->grid.bits);
    if (format == &oq_format_gguf) /* its types have their own groups and symmetry */
        return;
    if (scheme->grid.group_size)
        oq_set_message(line, "%s --group-size %zu", line->message, scheme->grid.group_size);
    else
        add_word(line, " --group-size", "channel");
    if (scheme->grid.symmetric)
        oq_set_message(line, "%s --symmetric", line->message);
    if (scheme->activations.bits)
        oq_set_message(line, "%s --abits %d%s", line->message, scheme->activations.bits,
                       scheme->activations.qkv ? " --quantize-qkv" : "");
}

static void add_training(oq_error *line, const json_t *report) {
    const json_t *text = json_object_get(report, "calibration");
    add_word(line, " --method", text_in(report, "method"));
    add_word(line, " --effort", text_in(json_object_get(report, "training"), "effort"));
    add_integer(line, " --seed", json_object_get(report, "seed"));
    add_integer(line, " --nsamples", json_object_get(text, "nsamples"));
    add_integer(line, " --seqlen", json_object_get(text, "seqlen"));
    add_words(line, " --calib", json_object_get(text, "files"));
    add_word(line, " --text-field", text_in(text, "text_field"));
}

/* A list that the message cut short would still be a valid command, and a wrong one. */
static void add_ignored(oq_error *line, const json_t *patterns) {
    oq_error longer = *line;
    add_words(&longer, " --ignore", patterns);
    if (strlen(longer.message) + 1 < sizeof longer.message)
        *line = longer;
    else
        oq_set_message(line, "%s --ignore PATTERN..., for the layers that the checkpoint has in float", line->message);
}

void oq_suggest_calibration(oq_model *model, const oq_format *format, oq_grid grid, const json_t *report,
                            const char *output, oq_error *err) {
    grid = grid.bits ? grid : reported_grid(report);
    oq_scheme scheme = {
        .model = model,
        .grid = {.bits = nearest_bits(format, grid.bits), .group_size = grid.group_size, .symmetric = grid.symmetric}};
    json_object_clear(model->widths);
    json_t *patterns = ignore_as_before(model, report);
    oq_error no_memory;
    if (format == &oq_format_gguf || format == &oq_format_mlx)
        oq_ignore_misfits(model, &no_memory);
    if (format == &oq_format_gguf)
        scheme.recipe = oq_gguf_recipes; /* any holds what the others do */
    if (fit_grid(format, &scheme)) {
        fit_activations(format, model->activations, &scheme);
        oq_set_message(
            err, "%s. Calibrate for that format instead, giving the paths of the model and the text: omniq-calibrate",
            err->message);
        add_word(err, "", text_in(report, "method") && text_in(report, "model") ? text_in(report, "model") : "MODEL");
        add_word(err, " --revision", text_in(report, "revision"));
        add_word(err, " -o", output);
        add_scheme(err, format, &scheme, output);
        add_training(err, report);
        add_ignored(err, patterns);
    } else {
        oq_set_message(err, "%s. Nor would a new calibration fit it", err->message);
    }
    json_decref(patterns);
}
