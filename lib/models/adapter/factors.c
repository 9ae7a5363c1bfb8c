#include "lib/models/adapter/factors.h"

#include <stdio.h>

#include "lib/models/names.h"

typedef struct {
    oq_model *model;
    oq_tensor_name module;
    const oq_tensor *a, *b; /* [rank, inputs] and [outputs, rank] */
    oq_error *err;
} pair;

/* The module's tensor with this ending, or NULL. */
static const oq_tensor *take(const pair *p, const char *ending) {
    oq_adapter *adapter = p->model->adapter;
    char name[sizeof p->module.text + 64];
    snprintf(name, sizeof name, "%s%s", p->module.text, ending);
    const oq_tensor *tensor = oq_tensor_set_find(&adapter->tensors, name);
    if (tensor)
        adapter->used[tensor - adapter->tensors.tensors] = true;
    return tensor;
}

static oq_status require(const pair *p, const oq_tensor *tensor, const char *ending, oq_shape shape) {
    if (!tensor)
        return OQ_FAIL(p->err, OQ_ERR_INPUT, "%s: tensor %s%s is missing; save the adapter again",
                       p->model->adapter->tensors.shards->path, p->module.text, ending);
    if (!oq_shape_equal(tensor->shape, shape))
        return OQ_FAIL(p->err, OQ_ERR_INPUT,
                       "%s: tensor %s has shape %s, but the adapter's rank and the model call for %s; check that the "
                       "adapter is whole and belongs to %s",
                       tensor->file, tensor->name, oq_shape_format(tensor->shape).text, oq_shape_format(shape).text,
                       p->model->base_directory.text);
    return OQ_OK;
}

/* For `stacks` matrices of this size, whose rank and alpha go by `key`. */
static oq_status describe(const pair *p, const char *key, size_t outputs, size_t inputs, size_t stacks, oq_lora *lora) {
    const oq_adapter_settings *settings = &p->model->adapter->settings;
    double rank = oq_module_value(&settings->ranks, key);
    size_t all = (size_t)rank * stacks;
    *lora = (oq_lora){
        .rows = outputs,
        .columns = inputs,
        .rank = (size_t)rank,
        .left = {p->b, 0, all, stacks},
        .right = {p->a, 0, inputs, 1},
        .scale = (float)(oq_module_value(&settings->alphas, key) / (settings->rank_stabilized ? sqrt(rank) : rank))};
    OQ_TRY(require(p, p->a, "", OQ_MATRIX(all, inputs)));
    return require(p, p->b, strstr(p->a->name, ".lora_embedding_A") ? ".lora_embedding_B" : ".lora_B.weight",
                   OQ_MATRIX(outputs, all));
}

static oq_status assign(const pair *p, const oq_tensor *tensor, oq_lora lora) {
    oq_lora *change = &p->model->adapter->changes[tensor - p->model->tensors.tensors];
    oq_float_type type;
    if (!oq_dtype_is_float(tensor->dtype, &type))
        return OQ_FAIL(p->err, OQ_ERR_UNSUPPORTED, "%s: tensor %s is %s; bring weights in F32, F16 or BF16",
                       tensor->file, tensor->name, tensor->dtype);
    if (change->rank)
        return OQ_FAIL(p->err, OQ_ERR_INPUT, "%s: both %s and %s change %s; keep only one of them", p->a->file,
                       change->right.tensor->name, p->a->name, tensor->name);
    *change = lora;
    return OQ_OK;
}

/* lora_B's bias is a change of rank 1, whose other factor is 1. */
static oq_status match_bias(const pair *p, const oq_lora *lora) {
    static const float one = 1;
    static const oq_tensor unit = {"1", "F32", {1, {1}}, (const uint8_t *)&one, 0, ""};
    const oq_tensor *own = take(p, ".lora_B.bias"), *bias = oq_adapted_tensor(p->model, p->module.text, ".bias");
    OQ_TRY(require(p, own, ".lora_B.bias", OQ_VECTOR(lora->rows)));
    if (!bias || !oq_shape_equal(bias->shape, own->shape))
        return OQ_FAIL(p->err, OQ_ERR_UNSUPPORTED,
                       "%s: lora_bias gives %s a bias, for which this model's layer has no place", own->file,
                       p->module.text);
    return assign(p, bias,
                  (oq_lora){.rank = 1, .left = {own, 0, 1, 1}, .right = {&unit, 0, 1, 1}, .scale = lora->scale});
}

static oq_factor transposed(oq_factor factor) {
    return (oq_factor){factor.tensor, factor.first, factor.column_stride, factor.row_stride};
}

/* PEFT goes by the layer's class, whatever fan_in_fan_out says. */
static bool is_conv1d(const oq_model *model, const oq_tensor *tensor) {
    return model->family == &oq_family_gpt2 && oq_model_place_of(model, tensor) == OQ_IN_BLOCK;
}

static oq_status match_module(const pair *p, const oq_tensor *tensor, bool is_embedding) {
    const oq_model *model = p->model;
    const oq_adapter_settings *settings = &model->adapter->settings;
    char parameter[sizeof p->module.text + 8];
    snprintf(parameter, sizeof parameter, "%s.weight", p->module.text);
    bool by_parameter = oq_adapter_lists(settings, "target_parameters", parameter);
    bool by_tying = json_is_true(json_object_get(settings->config, "ensure_weight_tying")) &&
                    tensor == oq_model_find(model, model->family->head, ".weight");
    if (!by_parameter && !by_tying && !oq_adapter_targets(settings, p->module.text))
        return OQ_FAIL(p->err, OQ_ERR_INPUT,
                       "%s has tensor %s, but %s does not target that module; check that the two belong together",
                       p->a->file, p->a->name, settings->path.text);
    bool inputs_first = is_embedding || is_conv1d(model, tensor);
    size_t outputs = tensor->shape.sizes[inputs_first], inputs = tensor->shape.sizes[!inputs_first];
    oq_lora lora;
    OQ_TRY(describe(p, by_parameter ? parameter : p->module.text, outputs, inputs, 1, &lora));
    if (settings->dora) {
        lora.magnitudes = take(p, ".lora_magnitude_vector");
        lora.magnitudes = lora.magnitudes ? lora.magnitudes : take(p, ".lora_magnitude_vector.weight");
        OQ_TRY(require(p, lora.magnitudes, ".lora_magnitude_vector", OQ_VECTOR(outputs)));
    }
    if (settings->has_bias && !is_embedding)
        OQ_TRY(match_bias(p, &lora));
    if (is_embedding)
        lora = (oq_lora){inputs,     outputs,         lora.rank, transposed(lora.right), transposed(lora.left),
                         lora.scale, lora.magnitudes, true};
    return assign(p, tensor, lora);
}

/* transformers 5 keeps a block's experts in two parameters, and PEFT wraps their module once for each. Only the shapes
 * tell which is which. lora_A has the experts one after another, and lora_B has them interleaved. */
static oq_status match_experts(const pair *p, int stem) {
    const oq_architecture *a = &p->model->architecture;
    bool is_down = oq_shape_columns(p->a->shape) == a->expert_width && p->b && p->b->shape.sizes[0] == a->width;
    size_t parts = is_down ? 1 : 2, rows = is_down ? a->width : a->expert_width;
    char name[sizeof p->module.text + 64];
    snprintf(name, sizeof name, "%.*s.%s", stem, p->module.text, is_down ? "down_proj" : "gate_up_proj");
    oq_lora all;
    OQ_TRY(describe(p, name, parts * rows, is_down ? a->expert_width : a->width, a->experts.count, &all));
    for (size_t i = 0; i < a->experts.count * parts; i++) {
        size_t expert = i / parts, part = i % parts;
        snprintf(name, sizeof name, "%.*s.%zu.%s", stem, p->module.text, expert,
                 p->model->family->expert_layers[is_down ? 2 : part]);
        const oq_tensor *tensor = oq_adapted_tensor(p->model, name, ".weight");
        if (!tensor || !oq_shape_equal(tensor->shape, OQ_MATRIX(rows, all.columns)))
            return OQ_FAIL(p->err, OQ_ERR_INPUT,
                           "%s: tensor %s is for %s, which the model lacks; check that the adapter belongs to %s",
                           p->a->file, p->a->name, name, p->model->base_directory.text);
        oq_lora own = all;
        own.rows = rows;
        own.left.first = part * rows * all.left.row_stride + expert;
        own.right.first = expert * all.rank * all.columns;
        OQ_TRY(assign(p, tensor, own));
    }
    return OQ_OK;
}

static oq_status match(oq_model *model, const oq_tensor *a, const char *ending, bool is_embedding, oq_error *err) {
    pair p = {.model = model, .a = a, .err = err};
    snprintf(p.module.text, sizeof p.module.text, "%.*s", (int)(strlen(a->name) - strlen(ending)), a->name);
    const oq_tensor *tensor = oq_adapted_tensor(model, p.module.text, ".weight");
    bool is_stack =
        model->architecture.experts.count && !is_embedding &&
        (oq_name_ends_with(p.module.text, "experts") || oq_name_ends_with(p.module.text, "experts.base_layer"));
    if (!is_stack && (!tensor || tensor->shape.rank != 2 || !tensor->bytes ||
                      (is_embedding && oq_model_place_of(model, tensor) == OQ_IN_BLOCK)))
        return OQ_OK; /* which leaves it unused */
    model->adapter->used[a - model->adapter->tensors.tensors] = true;
    p.b = take(&p, is_embedding ? ".lora_embedding_B" : ".lora_B.weight");
    return is_stack ? match_experts(&p, (int)(strstr(p.module.text, "experts") + strlen("experts") - p.module.text))
                    : match_module(&p, tensor, is_embedding);
}

oq_status oq_adapter_match_factors(oq_model *model, oq_error *err) {
    static const char *const endings[] = {".lora_A.weight", ".lora_embedding_A"};
    const oq_tensor_set *own = &model->adapter->tensors;
    for (const oq_tensor *tensor = own->tensors; tensor < own->tensors + own->count; tensor++)
        for (size_t i = 0; i < OQ_COUNT(endings); i++)
            if (strlen(tensor->name) > strlen(endings[i]) && oq_name_ends_with(tensor->name, endings[i] + 1))
                OQ_TRY(match(model, tensor, endings[i], i == 1, err));
    return OQ_OK;
}
