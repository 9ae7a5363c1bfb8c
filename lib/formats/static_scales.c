#include "lib/formats/static_scales.h"

#define ATTENTION "self_attn"

static const char *const cache_endings[] = {ATTENTION ".k_scale", ATTENTION ".v_scale"};

static bool is_global(oq_activation_grid inputs) {
    return inputs.kind == OQ_NVFP4_GRID;
}

static const char *input_ending(oq_activation_grid inputs) {
    return is_global(inputs) ? ".input_global_scale" : ".input_scale";
}

oq_status oq_supports_kv_cache(const oq_model *model, oq_error *err) {
    bool has_attention = false;
    for (oq_layer_walk w = {.model = model}; oq_next_layer(&w);) {
        if (strstr(w.layer.role, "kv_b_proj"))
            return OQ_FAIL(err, OQ_ERR_UNSUPPORTED,
                           "engines cache the latents of a %s model, for which omniq has no --kv-cache",
                           model->family->model_type);
        has_attention |= strncmp(w.layer.role, ATTENTION ".", strlen(ATTENTION ".")) == 0;
    }
    return has_attention ? OQ_OK
                         : OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "its engines take no scales for --kv-cache in a %s model",
                                   model->family->model_type);
}

/* ---- Writing ---- */

void oq_declare_input_scale(oq_tensor_writer *writer, const oq_scheme *scheme, const oq_layer *layer) {
    oq_activation_grid inputs = scheme->activations;
    if (inputs.is_static)
        oq_writer_declare(writer, layer->name, input_ending(inputs),
                          oq_dtype_name(is_global(inputs) ? OQ_F32 : scheme->model_type), OQ_VECTOR(1));
}

oq_status oq_declare_cache_scales(oq_tensor_writer *writer, const oq_scheme *scheme, oq_error *err) {
    for (size_t index = 0; scheme->kv_cache && index < scheme->model->architecture.n_blocks; index++) {
        oq_graph graph;
        OQ_TRY(oq_model_block(scheme->model, index, &graph, err));
        for (size_t i = 0; oq_graph_find(&graph, OQ_NODE_ATTENTION) && i < OQ_COUNT(cache_endings); i++)
            oq_writer_declare(writer, graph.prefix, cache_endings[i], oq_dtype_name(scheme->model_type), OQ_VECTOR(1));
    }
    return OQ_OK;
}

static float fp8_scale(float peak) {
    return oq_within(peak / oq_describe_levels(OQ_FP8_LEVELS).highest, OQ_MIN_SCALE, OQ_MAX_SCALE);
}

/* NVFP4's takes the scale of the loudest group near the top of E4M3. As a power of two it moves only exponents, so the
 * file rounds inputs just as calibration did without it. */
oq_status oq_put_input_scales(oq_tensor_writer *writer, const oq_scheme *scheme, const oq_node *linear, float peak,
                              oq_error *err) {
    oq_activation_grid inputs = scheme->activations;
    float scale = is_global(inputs) ? oq_power_of_two_below(oq_describe_levels(OQ_FP4_LEVELS).highest / fp8_scale(peak))
                                    : fp8_scale(peak);
    for (size_t i = 0; i < oq_node_layers(linear); i++)
        OQ_TRY(oq_writer_put_floats(writer, oq_node_layer(linear, i).name, input_ending(inputs), &scale, OQ_F32, err));
    return OQ_OK;
}

oq_status oq_put_cache_scales(oq_tensor_writer *writer, const oq_graph *graph, float key_peak, float value_peak,
                              oq_error *err) {
    float scales[] = {fp8_scale(key_peak), fp8_scale(value_peak)};
    for (size_t i = 0; i < OQ_COUNT(scales); i++)
        OQ_TRY(oq_writer_put_floats(writer, graph->prefix, cache_endings[i], &scales[i], OQ_F32, err));
    return OQ_OK;
}

/* ---- Reading ---- */

size_t oq_count_static_scales(const oq_graph *graph, const oq_node *node) {
    if (node->kind != OQ_NODE_QUANTIZE)
        return 0;
    return node->of_cache ? node->heads.heads + 2 * node->heads.kv_heads : graph->activations.is_static;
}

/* The tensor has `count` numbers, or one for all. */
static oq_status read_scales(const oq_model *model, const char *stem, const char *ending, size_t count, float *scales,
                             oq_error *err) {
    const oq_tensor *tensor = oq_model_find(model, stem, ending);
    oq_float_type type;
    if (!tensor)
        return OQ_FAIL(
            err, OQ_ERR_INPUT,
            "%s: tensor %s%s is missing, which its quantization_config calls for; check that the weights are complete",
            model->directory.text, stem, ending);
    size_t stored = oq_shape_count(tensor->shape);
    bool is_sound = oq_dtype_is_float(tensor->dtype, &type) && (stored == 1 || stored == count);
    for (size_t i = 0; is_sound && i < count; i++) {
        scales[i] = oq_load_float(tensor->data, type, i % stored);
        is_sound = scales[i] > 0 && isfinite(scales[i]);
    }
    return is_sound ? OQ_OK
                    : OQ_FAIL(err, OQ_ERR_INPUT,
                              "%s: tensor %s is not a positive scale; the weights are damaged, so get a sound copy",
                              tensor->file, tensor->name);
}

/* As in vLLM, layers that are joined take the scale that clips the least, or NVFP4's largest. */
oq_status oq_read_static_scales(const oq_model *model, const oq_graph *graph, oq_value node, float *scales,
                                oq_error *err) {
    oq_heads heads = graph->nodes[node].heads;
    if (graph->nodes[node].of_cache) {
        memset(scales, 0, heads.heads * sizeof *scales);
        OQ_TRY(read_scales(model, graph->prefix, cache_endings[0], heads.kv_heads, scales + heads.heads, err));
        return read_scales(model, graph->prefix, cache_endings[1], heads.kv_heads,
                           scales + heads.heads + heads.kv_heads, err);
    }
    const oq_node *linear = &graph->nodes[node + 1];
    *scales = 0;
    for (size_t i = 0; i < oq_node_layers(linear); i++) {
        float own;
        OQ_TRY(read_scales(model, oq_node_layer(linear, i).name, input_ending(graph->activations), 1, &own, err));
        *scales = fmaxf(*scales, own);
    }
    return OQ_OK;
}
