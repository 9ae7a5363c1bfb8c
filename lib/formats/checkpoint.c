#include "lib/formats/checkpoint.h"

#include <stdlib.h>
#include <zlib.h>

#include "lib/notify.h"

static oq_status choose_reader(oq_checkpoint *checkpoint, oq_error *err) {
    const json_t *quantization = oq_model_quantization(&checkpoint->model);
    if (!quantization)
        return OQ_OK;
    const char *method = json_string_value(json_object_get(quantization, "quant_method"));
    checkpoint->format = method ? oq_format_named(method) : NULL;
    if (!checkpoint->format || !checkpoint->format->read)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED,
                       "%s is quantized with quant_method \"%s\"; omniq reads compressed-tensors and gptq",
                       checkpoint->model.directory.text, method ? method : "(none)");
    return OQ_OK;
}

static bool is_packed(const oq_checkpoint *checkpoint, const oq_layer *layer) {
    return checkpoint->format && oq_model_find(&checkpoint->model, layer->name, checkpoint->format->packed_ending);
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
        expect(c, layer, format->packed_ending);
        for (size_t i = 0; i < OQ_COUNT(format->other_endings); i++)
            expect(c, layer, format->other_endings[i]);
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
    oq_shape shape = OQ_MATRIX(model->architecture.vocabulary, model->architecture.width);
    OQ_TRY(oq_model_require(model, embedding, ".weight", NULL, shape, &checkpoint->embedding, err));
    OQ_TRY(oq_model_require(model, head, ".weight", NULL, shape, &checkpoint->head, err));
    if (tied && oq_same_tensor(checkpoint->head, checkpoint->embedding))
        checkpoint->head = checkpoint->embedding;
    return OQ_OK;
}

oq_status oq_checkpoint_open(oq_checkpoint *checkpoint, const char *directory, oq_error *err) {
    oq_model *model = &checkpoint->model;
    OQ_TRY(oq_model_read_config(model, directory, err));
    OQ_TRY(choose_reader(checkpoint, err));
    OQ_TRY(oq_tensor_set_open_directory(&model->tensors, directory, err));
    OQ_TRY(find_embedding_and_head(checkpoint, err));
    const oq_family *family = model->family;
    size_t width = model->architecture.width;
    OQ_TRY(
        oq_model_require(model, family->final_norm, ".weight", NULL, OQ_VECTOR(width), &checkpoint->final_gain, err));
    if (family->layer_norm)
        OQ_TRY(
            oq_model_require(model, family->final_norm, ".bias", NULL, OQ_VECTOR(width), &checkpoint->final_bias, err));
    if (family->positions)
        OQ_TRY(oq_model_require(model, family->positions, ".weight", NULL,
                                OQ_MATRIX(model->architecture.max_positions, width), &checkpoint->positions, err));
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

oq_status oq_checkpoint_read_layer(const oq_checkpoint *checkpoint, const oq_layer *layer, oq_float_type type,
                                   void *weights, oq_error *err) {
    const oq_tensor *tensor;
    oq_status status = OQ_OK;
    if (is_packed(checkpoint, layer)) {
        tensor = oq_model_find(&checkpoint->model, layer->name, checkpoint->format->packed_ending);
        status = checkpoint->format->read(&checkpoint->model, layer, weights, err);
    } else {
        tensor = oq_model_find(&checkpoint->model, layer->name, ".weight");
        if (layer->transposed)
            oq_transpose_floats(weights, type, tensor->data, oq_tensor_type(tensor), layer->columns, layer->rows);
        else
            oq_convert_floats(weights, type, tensor->data, oq_tensor_type(tensor), layer->rows * layer->columns);
    }
    oq_release_pages(tensor->data, tensor->bytes);
    return status;
}
