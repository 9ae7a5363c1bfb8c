#include "lib/formats/checkpoint.h"

#include <stdlib.h>
#include <zlib.h>

#include "lib/models/names.h"
#include "lib/notify.h"

static oq_status choose_reader(oq_checkpoint *checkpoint, oq_error *err) {
    const json_t *quantization = oq_model_quantization(&checkpoint->model);
    if (!quantization)
        return OQ_OK;
    const char *method = json_string_value(json_object_get(quantization, "quant_method"));
    checkpoint->format = method ? oq_format_named(method) : NULL;
    if (!checkpoint->format)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED,
                       "%s is quantized with quant_method \"%s\"; omniq reads compressed-tensors and gptq",
                       checkpoint->model.directory.text, method ? method : "(none)");
    return OQ_OK;
}

static bool is_packed(const oq_checkpoint *checkpoint, const oq_layer *layer) {
    const oq_format *format = checkpoint->format;
    return format && format->read && oq_model_find(&checkpoint->model, layer->name, format->endings[0]);
}

typedef struct {
    const oq_checkpoint *checkpoint;
    bool *expected; /* for each tensor */
} census;

static void expect(const census *c, const oq_layer *layer, const char *ending) {
    const oq_tensor *tensor = ending ? oq_model_find(&c->checkpoint->model, layer->name, ending) : NULL;
    if (tensor)
        c->expected[tensor - c->checkpoint->model.tensors.tensors] = true;
}

static oq_status check_layer(void *context, const oq_node *node, const oq_layer *layer, oq_error *err) {
    const census *c = context;
    const oq_model *model = &c->checkpoint->model;
    const oq_format *format = c->checkpoint->format;
    if (node->kind == OQ_NODE_LINEAR && is_packed(c->checkpoint, layer)) {
        OQ_TRY(format->read(model, layer, NULL, err));
        for (size_t i = 0; i < OQ_COUNT(format->endings); i++)
            expect(c, layer, format->endings[i]);
    } else {
        oq_shape shape = node->kind == OQ_NODE_LINEAR ? oq_stored_shape(layer) : OQ_VECTOR(layer->rows);
        OQ_TRY(oq_model_require(model, layer->name, ".weight", NULL, shape, NULL, err));
        expect(c, layer, ".weight");
    }
    if (!node->has_bias)
        return OQ_OK;
    expect(c, layer, ".bias");
    return oq_model_require(model, layer->name, ".bias", NULL, OQ_VECTOR(layer->rows), NULL, err);
}

static oq_status check_blocks(const oq_checkpoint *checkpoint, oq_error *err) {
    const oq_tensor_set *set = &checkpoint->model.tensors;
    census c = {checkpoint, calloc(set->count + 1, sizeof(bool))};
    if (!c.expected)
        return OQ_NO_MEMORY(err);
    oq_status status = oq_model_each_layer(&checkpoint->model, check_layer, &c, err);
    for (size_t i = 0; status == OQ_OK && i < set->count; i++)
        if (!c.expected[i] && oq_model_place_of(&checkpoint->model, &set->tensors[i]) == OQ_IN_BLOCK)
            status = OQ_FAIL(err, OQ_ERR_INPUT,
                             "%s: tensor %s has no place in the %zu %s blocks that config.json describes; "
                             "check that the two belong together",
                             set->tensors[i].file, set->tensors[i].name, checkpoint->model.architecture.n_blocks,
                             checkpoint->model.family->model_type);
    free(c.expected);
    return status;
}

bool oq_same_tensor(const oq_tensor *a, const oq_tensor *b) {
    const size_t chunk = (size_t)1 << 22; /* pages are let go on the way, since these can be gigabytes */
    bool same = strcmp(a->dtype, b->dtype) == 0 && oq_shape_equal(a->shape, b->shape);
    for (size_t done = 0; same && a->data != b->data && done < a->bytes; done += chunk) {
        size_t bytes = a->bytes - done < chunk ? a->bytes - done : chunk;
        same = memcmp(a->data + done, b->data + done, bytes) == 0;
        oq_release_pages(a->data + done, bytes);
        oq_release_pages(b->data + done, bytes);
    }
    return same;
}

/* When they are tied, either may be absent. If both are there and differ, both count, as in transformers. */
static oq_status find_embedding_and_head(oq_checkpoint *checkpoint, oq_error *err) {
    const oq_model *model = &checkpoint->model;
    const char *embedding = model->family->embedding, *head = model->family->head;
    bool tied = model->architecture.tied;
    if (tied && !oq_model_find(model, head, ".weight"))
        head = embedding;
    else if (tied && !oq_model_find(model, embedding, ".weight"))
        embedding = head;
    oq_shape shape = OQ_MATRIX(model->architecture.vocabulary, model->architecture.embedding_width);
    OQ_TRY(oq_model_require(model, embedding, ".weight", NULL, shape, &checkpoint->embedding, err));
    OQ_TRY(oq_model_require(model, head, ".weight", NULL, shape, &checkpoint->head, err));
    if (tied && oq_same_tensor(checkpoint->head, checkpoint->embedding))
        checkpoint->head = checkpoint->embedding;
    return OQ_OK;
}

static oq_status find_other_tensors(oq_checkpoint *checkpoint, oq_error *err) {
    const oq_model *model = &checkpoint->model;
    const oq_family *family = model->family;
    const oq_architecture *a = &model->architecture;
    const struct {
        bool wanted;
        const char *stem, *ending;
        oq_shape shape;
        const oq_tensor **tensor;
    } parts[] = {
        {!a->lacks_final_norm, family->final_norm, ".weight", OQ_VECTOR(a->width), &checkpoint->final_gain},
        {!a->lacks_final_norm && a->norm.centered, family->final_norm, ".bias", OQ_VECTOR(a->width),
         &checkpoint->final_bias},
        {family->positions != NULL, family->positions, ".weight",
         OQ_MATRIX(a->first_position + a->max_positions, a->width), &checkpoint->positions},
        {a->embedding_width != a->width, family->projection_in, ".weight", OQ_MATRIX(a->width, a->embedding_width),
         &checkpoint->projection_in},
        {a->embedding_width != a->width, family->projection_out, ".weight", OQ_MATRIX(a->embedding_width, a->width),
         &checkpoint->projection_out},
    };
    for (size_t i = 0; i < OQ_COUNT(parts); i++)
        if (parts[i].wanted)
            OQ_TRY(oq_model_require(model, parts[i].stem, parts[i].ending, NULL, parts[i].shape, parts[i].tensor, err));
    return OQ_OK;
}

static oq_status ignore_unless_packed(void *context, const oq_node *node, const oq_layer *layer, oq_error *err) {
    oq_checkpoint *checkpoint = context;
    bool ignored = oq_is_quantized(node, layer) && !is_packed(checkpoint, layer);
    return ignored && json_object_set_new(checkpoint->model.ignored, layer->name, json_true()) != 0 ? OQ_NO_MEMORY(err)
                                                                                                    : OQ_OK;
}

/* A layer that stays in float takes its input in float too. */
static oq_status read_activations(oq_checkpoint *checkpoint, oq_error *err) {
    oq_model *model = &checkpoint->model;
    if (checkpoint->format && checkpoint->format->read_activations)
        OQ_TRY(checkpoint->format->read_activations(model, err));
    checkpoint->quantizes_activations = model->activations.bits != 0;
    if (!checkpoint->quantizes_activations || model->ignored)
        return OQ_OK;
    model->ignored = json_object();
    return oq_model_each_layer(model, ignore_unless_packed, checkpoint, err);
}

oq_status oq_checkpoint_open(oq_checkpoint *checkpoint, const char *directory, oq_error *err) {
    oq_model *model = &checkpoint->model;
    OQ_TRY(oq_model_read_config(model, directory, err));
    OQ_TRY(choose_reader(checkpoint, err));
    OQ_TRY(oq_tensor_set_open_directory(&model->tensors, directory, err));
    OQ_TRY(oq_model_settle_names(model, err));
    OQ_TRY(find_embedding_and_head(checkpoint, err));
    OQ_TRY(find_other_tensors(checkpoint, err));
    OQ_TRY(read_activations(checkpoint, err));
    return check_blocks(checkpoint, err);
}

void oq_checkpoint_free(oq_checkpoint *checkpoint) {
    oq_model_free(&checkpoint->model);
    *checkpoint = (oq_checkpoint){0};
}

oq_status oq_checkpoint_check_values(const oq_checkpoint *checkpoint, const oq_progress *progress, uint32_t *crc32,
                                     oq_error *err) {
    const oq_tensor_set *set = &checkpoint->model.tensors;
    if (crc32)
        *crc32 = 0;
    for (size_t i = 0; i < set->count; i++) {
        const oq_tensor *tensor = &set->tensors[i];
        oq_float_type type;
        if (!oq_dtype_is_float(tensor->dtype, &type) || oq_model_place_of(&checkpoint->model, tensor) == OQ_BUFFER)
            continue;
        OQ_TRY(oq_advance(progress, "checking the weights", (double)i / (double)set->count, err));
        size_t bad = oq_tensor_first_non_finite(tensor);
        if (bad < oq_shape_count(tensor->shape))
            return OQ_FAIL(err, OQ_ERR_INPUT,
                           "%s: tensor %s has %s at element %zu; the weights are damaged, so get a sound copy",
                           tensor->file, tensor->name,
                           isnan(oq_load_float(tensor->data, type, bad)) ? "a NaN" : "an infinity", bad);
        if (crc32)
            *crc32 = (uint32_t)crc32_z(*crc32, tensor->data, tensor->bytes);
        oq_release_pages(tensor->data, tensor->bytes);
    }
    return OQ_OK;
}

oq_float_type oq_checkpoint_layer_type(const oq_checkpoint *checkpoint, const oq_layer *layer) {
    return is_packed(checkpoint, layer) ? OQ_F32
                                        : oq_tensor_type(oq_model_find(&checkpoint->model, layer->name, ".weight"));
}

static void release_layer(const oq_checkpoint *checkpoint, const oq_layer *layer, const char *ending) {
    const oq_tensor *tensor = ending ? oq_model_find(&checkpoint->model, layer->name, ending) : NULL;
    if (tensor)
        oq_release_pages(tensor->data, tensor->bytes);
}

static oq_status read_as_stored(const oq_checkpoint *checkpoint, const oq_layer *layer, oq_float_type type,
                                void *weights, oq_error *err) {
    if (is_packed(checkpoint, layer)) {
        OQ_TRY(checkpoint->format->read(&checkpoint->model, layer, weights, err));
        for (size_t i = 0; i < OQ_COUNT(checkpoint->format->endings); i++)
            release_layer(checkpoint, layer, checkpoint->format->endings[i]);
        return OQ_OK;
    }
    const oq_tensor *tensor = oq_model_find(&checkpoint->model, layer->name, ".weight");
    if (layer->transposed)
        oq_transpose_floats(weights, type, tensor->data, oq_tensor_type(tensor), layer->columns, layer->rows);
    else
        oq_convert_floats(weights, type, tensor->data, oq_tensor_type(tensor), layer->rows * layer->columns);
    oq_release_pages(tensor->data, tensor->bytes);
    return OQ_OK;
}

oq_status oq_checkpoint_read_layer(const oq_checkpoint *checkpoint, const oq_layer *layer, oq_float_type type,
                                   void *weights, oq_error *err) {
    if (!layer->interleaved.heads)
        return read_as_stored(checkpoint, layer, type, weights, err);
    size_t row_bytes = layer->columns * oq_float_size(type);
    void *stored = malloc(layer->rows * row_bytes);
    oq_status status = stored ? read_as_stored(checkpoint, layer, type, stored, err) : OQ_NO_MEMORY(err);
    if (status == OQ_OK)
        oq_reorder_rows(layer, false, stored, row_bytes, weights);
    free(stored);
    return status;
}
