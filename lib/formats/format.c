#include "lib/formats/format.h"

#include "lib/formats/bit_stream.h"
#include "lib/notify.h"

static const oq_format *const formats[] = {&oq_format_compressed_tensors, &oq_format_gptq, &oq_format_dense};

const oq_format *oq_format_named(const char *name) {
    for (size_t i = 0; i < OQ_COUNT(formats); i++)
        if (strcmp(name, formats[i]->name) == 0)
            return formats[i];
    return NULL;
}

oq_status oq_format_parse(const char *name, const oq_format **format, oq_error *err) {
    bool automatic = !name || strcmp(name, "auto") == 0;
    *format = automatic ? NULL : oq_format_named(name);
    if (!automatic && !*format)
        return OQ_FAIL(err, OQ_ERR_INPUT, "--format must be auto, compressed-tensors, gptq or dense, not '%s'", name);
    return OQ_OK;
}

typedef struct {
    const oq_format *format;
    const oq_scheme *scheme;
} trial;

static oq_status try_layer(void *context, const oq_node *node, const oq_layer *layer, oq_error *err) {
    const trial *t = context;
    return oq_is_quantized(node, layer) ? t->format->supports(t->scheme, layer, err) : OQ_OK;
}

static oq_status note_transposed(void *context, const oq_node *node, const oq_layer *layer, oq_error *err) {
    (void)node, (void)err;
    *(bool *)context |= layer->transposed;
    return OQ_OK;
}

oq_status oq_format_choose(const char *name, const oq_model *model, const oq_scheme *scheme, const oq_format **format,
                           oq_error *err) {
    bool has_conv1d = false;
    OQ_TRY(oq_model_each_layer(model, note_transposed, &has_conv1d, err));
    OQ_TRY(oq_format_parse(name, format, err));
    if (!*format)
        *format = scheme->activations.qkv || (has_conv1d && scheme->activations.bits) ? &oq_format_dense
                  : has_conv1d                                                        ? &oq_format_gptq
                                                                                      : &oq_format_compressed_tensors;
    if (oq_model_each_layer(model, try_layer, &(trial){*format, scheme}, err) == OQ_OK)
        return OQ_OK;
    oq_error able = {""}, ignored;
    for (size_t i = 0; i < OQ_COUNT(formats); i++)
        if (oq_model_each_layer(model, try_layer, &(trial){formats[i], scheme}, &ignored) == OQ_OK)
            oq_set_message(&able, "%s%s%s", able.message, *able.message ? " or " : "", formats[i]->name);
    return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "the %s format cannot hold this: %s. Change that, or use --format %s",
                   (*format)->name, err->message, able.message);
}

static oq_status refuse_split_stack(void *context, const oq_node *node, const oq_layer *layer, oq_error *err) {
    (void)context;
    if (layer->treatment == node->layers[0].treatment)
        return OQ_OK;
    return OQ_FAIL(err, OQ_ERR_UNSUPPORTED,
                   "vLLM and SGLang join %s and %s, and will not load them with only one ignored",
                   oq_node_layer(node, 0).name, layer->name);
}

void oq_format_warn(const oq_format *format, const oq_scheme *scheme, const oq_model *model,
                    const oq_progress *progress) {
    oq_error split;
    if (format->read && oq_model_each_layer(model, refuse_split_stack, NULL, &split) != OQ_OK)
        oq_note(progress, "note: %s", split.message);
    if (scheme->symmetric_experts)
        oq_note(progress, "note: the experts get a symmetric grid, since engines load no other for them");
    format->warn(scheme, model, progress);
}

typedef struct {
    oq_treatment treatment;
    json_t *names;
} listing;

static oq_status list_layer(void *context, const oq_node *node, const oq_layer *layer, oq_error *err) {
    const listing *l = context;
    bool listed = node->kind == OQ_NODE_LINEAR && layer->treatment == l->treatment;
    return listed && json_array_append_new(l->names, json_string(layer->name)) != 0 ? OQ_NO_MEMORY(err) : OQ_OK;
}

json_t *oq_list_layers(const oq_model *model, oq_treatment treatment) {
    listing l = {treatment, json_array()};
    oq_error no_memory;
    if (oq_model_each_layer(model, list_layer, &l, &no_memory) == OQ_OK)
        return l.names;
    json_decref(l.names);
    return NULL;
}

size_t oq_layer_groups(const oq_layer *layer, size_t group_size) {
    size_t size = oq_layer_group_size(layer, group_size);
    return (layer->columns + size - 1) / size;
}

oq_status oq_require_whole_groups(const oq_layer *layer, size_t group_size, oq_error *err) {
    if (group_size && layer->columns % group_size)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "--group-size %zu does not divide the %zu inputs of %s", group_size,
                       layer->columns, layer->name);
    return OQ_OK;
}

oq_status oq_read_group_index(const oq_model *model, const oq_layer *layer, const char *ending, size_t groups,
                              const uint8_t **index, oq_error *err) {
    const oq_tensor *tensor = oq_model_find(model, layer->name, ending);
    *index = NULL;
    if (!tensor)
        return OQ_OK;
    OQ_TRY(oq_model_require(model, layer->name, ending, "I32", OQ_VECTOR(layer->columns), NULL, err));
    for (size_t column = 0; column < layer->columns; column++)
        if (oq_read_word(tensor->data, column) >= groups)
            return OQ_FAIL(err, OQ_ERR_INPUT, "%s: tensor %s names a group beyond the %zu that there are", tensor->file,
                           tensor->name, groups);
    *index = tensor->data;
    return OQ_OK;
}
