#include "lib/models/model.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>

#include "kernels/sizes.h"
#include "lib/models/encoded.h"
#include "lib/models/registry.h"

const json_t *oq_model_text_config(const oq_model *model) {
    const oq_wrapper *wrapper = model->family->wrapper;
    const json_t *text = json_object_get(model->config, "text_config");
    return wrapper && (json_is_object(text) || !wrapper->may_be_flat) ? text : model->config;
}

static void read_architecture(oq_model *model, oq_config whole) {
    oq_architecture *architecture = &model->architecture;
    oq_config config = oq_config_within(whole, oq_model_text_config(model));
    if (!oq_config_flag(config, "is_causal", true))
        oq_config_refuse(config, OQ_ERR_UNSUPPORTED, "is_causal is false, but omniq handles only causal attention");
    model->family->read_config(config, architecture);
    if (json_object_size(json_object_get(config.object, "per_layer_config")) && !architecture->global_heads.heads)
        oq_config_refuse(config, OQ_ERR_UNSUPPORTED,
                         "per_layer_config is set, but omniq reads one config for all layers");
    const oq_wrapper *wrapper = model->family->wrapper;
    architecture->tied = oq_config_flag(whole, "tie_word_embeddings", wrapper ? wrapper->tied : architecture->tied);
    if (wrapper && wrapper->ties_by_text)
        architecture->tied |= oq_config_flag(config, "tie_word_embeddings", false);
    if (wrapper && wrapper->lacks_logit_cap)
        architecture->logit_cap = 0;
    if (!architecture->embedding_width)
        architecture->embedding_width = architecture->width;
    if (architecture->embedding_scale == 0)
        architecture->embedding_scale = 1;
}

oq_status oq_model_take_config(oq_model *model, json_t *config, const oq_family *family, const char *source,
                               oq_error *err) {
    oq_status status = OQ_OK;
    oq_config reader = {model->config = config, &status, err};
    if (json_array_size(json_object_get(config, "configuration_files")))
        oq_config_refuse(
            reader, OQ_ERR_UNSUPPORTED,
            "configuration_files gives each release of transformers a config of its own; copy the one that "
            "you mean over this file");
    model->family = family ? family : (model->own_family = oq_choose_family(reader, model->takes_unknown));
    if (status == OQ_OK && !model->family->is_unknown)
        read_architecture(model, reader);
    if (status != OQ_OK)
        oq_add_context(err, "%s", source);
    return status;
}

const json_t *oq_model_quantization(const oq_model *model) {
    static const char *const keys[] = {"quantization_config", "quantization" /* MLX's */, OQ_OWN_CONFIG_KEY};
    for (size_t i = oq_is_decodable(json_object_get(model->config, keys[0])); i < OQ_COUNT(keys); i++)
        if (json_object_size(json_object_get(model->config, keys[i])))
            return json_object_get(model->config, keys[i]);
    return NULL;
}

static const char *after(const char *name, const char *prefix) {
    return strncmp(name, prefix, strlen(prefix)) == 0 ? name + strlen(prefix) : name;
}

oq_module_name oq_model_spell(const oq_model *model, const char *name) {
    const char *rest = model->backbone ? after(name, model->family->names.base) : name;
    oq_module_name spelled;
    snprintf(spelled.text, sizeof spelled.text, "%s%s", rest == name ? "" : model->backbone, rest);
    return spelled;
}

oq_status oq_model_set_grids(oq_model *model, oq_grid_rule rule, oq_error *err) {
    if (model->plain_layers) {
        for (size_t i = 0; i < OQ_COUNT(model->plain_grids); i++)
            model->plain_grids[i] = rule.choose(rule.context, &(oq_layer){.is_expert = i});
        return OQ_OK;
    }
    free(model->grids);
    model->grids = calloc(model->architecture.n_blocks, sizeof *model->grids);
    if (!model->grids)
        return OQ_NO_MEMORY(err);
    oq_graph graph;
    for (size_t index = 0; index < model->architecture.n_blocks; index++) {
        OQ_TRY(oq_model_block(model, index, &graph, err));
        oq_block_grids *own = &model->grids[index];
        for (const oq_node *node = graph.nodes; node < graph.nodes + graph.count; node++)
            for (const oq_layer *layer = node->layers; layer < node->layers + node->n_layers; layer++)
                if (oq_is_quantized(node, layer)) {
                    assert(own->count < OQ_COUNT(own->grids));
                    own->roles[own->count] = layer->role;
                    own->grids[own->count++] = rule.choose(rule.context, layer);
                }
    }
    return OQ_OK;
}

static oq_grid look_up_grid(const void *context, const oq_layer *layer) {
    const oq_block_grids *own = context;
    for (size_t i = 0; i < own->count; i++)
        if (strcmp(own->roles[i], layer->role) == 0)
            return own->grids[i];
    return (oq_grid){0};
}

oq_status oq_model_block(const oq_model *model, size_t index, oq_graph *graph, oq_error *err) {
    assert(index < model->architecture.n_blocks);
    oq_graph_start(graph, oq_model_spell(model, model->family->names.blocks).text, index, model->architecture.width);
    graph->activations = model->activations;
    graph->ignored = model->ignored;
    model->family->build_block(graph, &model->architecture);
    OQ_TRY(oq_graph_finish(graph, err));
    if (model->grids)
        oq_graph_set_grids(graph, (oq_grid_rule){look_up_grid, &model->grids[index]});
    return OQ_OK;
}

oq_layer oq_model_outer(const oq_model *model, oq_outer which) {
    const oq_family *family = model->family;
    const oq_architecture *a = &model->architecture;
    bool projects = a->embedding_width != a->width;
    const struct {
        const char *name, *role;
        size_t rows, columns;
    } layers[] = {
        [OQ_EMBEDDING] = {family->names.embedding, "embedding", a->vocabulary, a->embedding_width},
        [OQ_HEAD] = {family->names.head, "head", a->vocabulary, a->embedding_width},
        [OQ_POSITIONS] = {family->positions, "positions", family->positions ? a->first_position + a->max_positions : 0,
                          a->width},
        [OQ_PROJECTION_IN] = {family->projection_in, "projection in", projects ? a->width : 0, a->embedding_width},
        [OQ_PROJECTION_OUT] = {family->projection_out, "projection out", projects ? a->embedding_width : 0, a->width},
        [OQ_FINAL_NORM] = {family->names.final_norm, "final norm", a->lacks_final_norm ? 0 : a->width, 1},
    };
    oq_layer layer = {
        .role = layers[which].role, .block = OQ_NO_BLOCK, .rows = layers[which].rows, .columns = layers[which].columns};
    layer.is_vector = which == OQ_FINAL_NORM;
    layer.offset = layer.is_vector && !a->plain_final_gain ? a->norm.gain_offset : 0;
    if (layer.rows)
        snprintf(layer.name, sizeof layer.name, "%s", oq_model_spell(model, layers[which].name).text);
    return layer;
}

static const char *without_base(const oq_model *model, const char *name) {
    return after(model->backbone ? after(name, model->backbone) : name, model->family->names.base);
}

const oq_tensor *oq_model_find(const oq_model *model, const char *stem, const char *ending) {
    char name[256], usual[256];
    snprintf(name, sizeof name, "%s%s", stem, ending);
    const oq_tensor *tensor = oq_tensor_set_find(&model->tensors, name);
    if (!tensor)
        tensor = oq_tensor_set_find(&model->tensors, without_base(model, name));
    if (tensor || !model->backbone)
        return tensor;
    snprintf(usual, sizeof usual, "%s%s", model->family->names.base, without_base(model, name));
    return oq_tensor_set_find(&model->tensors, usual);
}

static oq_status refuse_missing(const oq_model *model, const char *stem, const char *ending, oq_error *err) {
    char name[256];
    snprintf(name, sizeof name, "%s%s", stem, ending);
    const char *shard = json_string_value(json_object_get(model->tensors.index, name));
    if (shard)
        return OQ_FAIL(err, OQ_ERR_INPUT,
                       "%s: tensor %s is missing from %s, where the index places it; download the model again",
                       model->base_directory.text, name, shard);
    const char *own = without_base(model, name);
    for (size_t i = 0; i < model->tensors.count; i++) {
        const char *other = model->tensors.tensors[i].name;
        size_t start = strlen(other) - strlen(own);
        size_t whole = strlen(other) - strlen(name); /* if the base model's own prefix is there too */
        bool has_base = strlen(other) > strlen(name) && other[whole - 1] == '.' && strcmp(other + whole, name) == 0;
        if (strlen(other) > strlen(own) && other[start - 1] == '.' && strcmp(other + start, own) == 0 &&
            !oq_model_find(model, model->family->names.embedding, ".weight"))
            return OQ_FAIL(err, OQ_ERR_INPUT,
                           "%s: tensor %s is missing, but there is %s; save the model without the wrapper that gives "
                           "its names the prefix \"%.*s\"",
                           model->base_directory.text, name, other, (int)(has_base ? whole : start), other);
    }
    return OQ_FAIL(err, OQ_ERR_INPUT,
                   "%s: tensor %s is missing; check that the weights are complete and belong to its %s",
                   model->base_directory.text, name, model->config_name);
}

oq_shape oq_stacked_shape(const oq_model *model, const oq_layer *layer, oq_shape shape) {
    assert(shape.rank < OQ_MAX_RANK);
    oq_shape stack = {shape.rank + 1, {model->architecture.experts.count}};
    memcpy(stack.sizes + 1, shape.sizes, shape.rank * sizeof *shape.sizes);
    return layer->stacked ? stack : shape;
}

oq_status oq_model_require(const oq_model *model, const oq_layer *layer, const char *ending, const char *dtype,
                           oq_shape own_shape, oq_tensor *tensor, oq_error *err) {
    const oq_tensor *found = oq_model_find(model, layer->name, ending);
    oq_shape shape = oq_stacked_shape(model, layer, own_shape);
    oq_float_type type;
    if (!found)
        return refuse_missing(model, layer->name, ending, err);
    if (dtype && strcmp(found->dtype, dtype) != 0)
        return OQ_FAIL(err, OQ_ERR_INPUT, "%s: tensor %s is %s, but the format calls for %s", found->file, found->name,
                       found->dtype, dtype);
    if (!dtype && !oq_dtype_is_float(found->dtype, &type))
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "%s: tensor %s is %s%s; bring weights in F32, F16 or BF16", found->file,
                       found->name, found->dtype,
                       oq_dtype_bits(found->dtype) < 64 ? ", so the model is already quantized" : "");
    if (!oq_shape_equal(found->shape, shape))
        return OQ_FAIL(err, OQ_ERR_INPUT,
                       "%s: tensor %s has shape %s, but %s calls for %s; check that the two belong together",
                       found->file, found->name, oq_shape_format(found->shape).text, model->config_name,
                       oq_shape_format(shape).text);
    if (!tensor)
        return OQ_OK;
    *tensor = *found;
    tensor->shape = own_shape;
    tensor->bytes /= layer->stacked ? shape.sizes[0] : 1;
    if (layer->stacked)
        tensor->data += layer->expert * tensor->bytes;
    return OQ_OK;
}

oq_shape oq_stored_shape(const oq_layer *layer) {
    if (layer->taps) {
        size_t channels = layer->rows / layer->taps;
        const oq_shape shapes[] = {[OQ_TORCH_AXES] = {3, {channels, 1, layer->taps}},
                                   [OQ_CHANNELS_LAST] = {3, {channels, layer->taps, 1}},
                                   [OQ_SQUEEZED] = {2, {channels, layer->taps}}};
        return shapes[layer->axes];
    }
    if (layer->is_vector || (layer->axes == OQ_SQUEEZED && layer->rows == 1))
        return OQ_VECTOR(layer->rows * layer->columns);
    return layer->transposed ? OQ_MATRIX(layer->columns, layer->rows) : OQ_MATRIX(layer->rows, layer->columns);
}

/* Each is a node of its own. */
static bool next_plain_layer(oq_layer_walk *w) {
    const oq_model *model = w->model;
    w->plain_layer =
        w->node ? json_object_iter_next(model->plain_layers, w->plain_layer) : json_object_iter(model->plain_layers);
    if (!w->plain_layer)
        return false;
    const oq_tensor *tensor = &model->tensors.tensors[json_integer_value(json_object_iter_value(w->plain_layer))];
    oq_layer *layer = &w->layer;
    *layer = (oq_layer){.role = "linear", .rows = tensor->shape.sizes[0], .columns = tensor->shape.sizes[1]};
    snprintf(layer->name, sizeof layer->name, "%.*s", (int)(strlen(tensor->name) - strlen(".weight")), tensor->name);
    layer->is_expert = strstr(layer->name, ".experts.") != NULL;
    layer->treatment = json_object_get(model->ignored, layer->name) ? OQ_IGNORED : OQ_QUANTIZED;
    layer->grid = layer->treatment == OQ_QUANTIZED ? model->plain_grids[layer->is_expert] : (oq_grid){0};
    w->graph.nodes[0] = (oq_node){OQ_NODE_LINEAR, .rows_per_token = 1, .layers = {*layer}, .n_layers = 1, .copies = 1};
    w->node = w->graph.nodes;
    return true;
}

bool oq_next_layer(oq_layer_walk *w) {
    if (w->model->plain_layers)
        return next_plain_layer(w);
    while (!w->node || w->next_layer == oq_node_layers(w->node)) {
        w->next_layer = 0;
        if (w->node && ++w->node < w->graph.nodes + w->graph.count)
            continue;
        if (w->next_block == w->model->architecture.n_blocks ||
            (w->status = oq_model_block(w->model, w->next_block++, &w->graph, &w->err)) != OQ_OK)
            return false;
        w->node = w->graph.nodes;
    }
    w->layer = oq_node_layer(w->node, w->next_layer++);
    return true;
}

oq_status oq_model_each_layer(const oq_model *model, oq_layer_visitor *visit, void *context, oq_error *err) {
    oq_layer_walk w = {.model = model};
    while (oq_next_layer(&w))
        OQ_TRY(visit(context, w.node, &w.layer, err));
    return w.status == OQ_OK ? OQ_OK : OQ_FAIL(err, w.status, "%s", w.err.message);
}

static size_t block_of(const oq_model *model, const char *tensor) {
    const char *name = without_base(model, tensor), *blocks = without_base(model, model->family->names.blocks);
    size_t length = strlen(blocks);
    if (strncmp(name, blocks, length) != 0 || name[length] != '.')
        return OQ_NO_BLOCK;
    return smaller(strtoul(name + length + 1, NULL, 10), OQ_NO_BLOCK - 1);
}

bool oq_is_draft(const oq_model *model, const char *tensor) {
    const oq_architecture *a = &model->architecture;
    return block_of(model, tensor) - a->n_blocks < a->draft_blocks || strncmp(tensor, "mtp.", strlen("mtp.")) == 0 ||
           strstr(tensor, ".mtp.");
}

oq_tensor_place oq_model_place_of(const oq_model *model, const oq_tensor *tensor) {
    if (model->plain_layers)
        return json_object_get(model->plain_layers, tensor->name) ? OQ_IN_BLOCK : OQ_OUTSIDE_BLOCKS;
    size_t length = strlen(tensor->name);
    for (size_t i = 0; i < OQ_COUNT(model->family->buffers); i++) {
        const char *ending = model->family->buffers[i];
        if (ending && length >= strlen(ending) && strcmp(tensor->name + length - strlen(ending), ending) == 0)
            return OQ_BUFFER;
    }
    return block_of(model, tensor->name) == OQ_NO_BLOCK || oq_is_draft(model, tensor->name) ? OQ_OUTSIDE_BLOCKS
                                                                                            : OQ_IN_BLOCK;
}
