#include "lib/calibrate/stages/peaks.h"

#include <assert.h>

#include "lib/formats/static_scales.h"
#include "lib/notify.h"

/* Whether the node's input needs a scale. */
static bool is_measured(const oq_scheme *scheme, const oq_node *node) {
    return node->kind == OQ_NODE_QUANTIZE ? scheme->activations.is_static
                                          : node->kind == OQ_NODE_ATTENTION && scheme->kv_cache;
}

/* Each such node has [3, width] in turn, as the op gives them. */
static size_t floats_before(const oq_scheme *scheme, const oq_graph *graph, oq_value end) {
    size_t count = 0;
    for (const oq_node *node = graph->nodes; node < graph->nodes + end; node++)
        count += is_measured(scheme, node) ? 3 * graph->nodes[node->inputs[0]].width : 0;
    return count;
}

/* A value's memory may serve another once it has been read, so each is measured just before that. */
static void run_batch(oq_streams *s, const oq_scheme *scheme, float *statistics, size_t first, size_t count) {
    oq_block *block = s->block;
    const oq_graph *graph = &block->graph;
    oq_stream_read(&s->quantized, first, count, oq_block_input(block));
    for (oq_value i = OQ_BLOCK_INPUT + 1; i < graph->count; i++) {
        oq_value x = graph->nodes[i].inputs[0];
        oq_column_statistics_op op = {count * block->shape.length * graph->nodes[x].rows_per_token,
                                      graph->nodes[x].width, block->nodes[x].value,
                                      statistics + floats_before(scheme, graph, i)};
        if (is_measured(scheme, &graph->nodes[i]))
            s->device->ops->column_statistics(s->device, &op);
        oq_block_forward_part(block, count, OQ_FAST, i, i);
    }
    oq_stream_write(&s->quantized, first, count, oq_block_output(block));
}

static float largest(const float *peaks, size_t count) {
    float peak = 0;
    for (size_t i = 0; i < count; i++)
        peak = fmaxf(peak, peaks[i]);
    return peak;
}

static oq_status put_scales(oq_export *export, const oq_graph *graph, oq_value index, const float *statistics,
                            oq_error *err) {
    const oq_node *node = &graph->nodes[index];
    size_t width = graph->nodes[node->inputs[0]].width, cached = node->heads.kv_heads * node->heads.head_size;
    const float *peaks = statistics + floats_before(export->scheme, graph, index) + 2 * width;
    if (node->kind == OQ_NODE_QUANTIZE)
        return oq_put_input_scales(&export->writer, export->scheme, node + 1, largest(peaks, width), err);
    return oq_put_cache_scales(&export->writer, graph, largest(peaks + width - 2 * cached, cached),
                               largest(peaks + width - cached, cached), err);
}

oq_status oq_measure_peaks(oq_streams *s, const oq_statistics *buffers, const oq_scheme *scheme, oq_export *export,
                           oq_error *err) {
    const oq_graph *graph = &s->block->graph;
    size_t bytes = floats_before(scheme, graph, graph->count) * sizeof(float);
    double blocks = (double)scheme->model->architecture.n_blocks;
    assert(bytes <= oq_statistics_bytes(buffers, OQ_MAX_SITES));
    s->device->ops->clear(s->device, buffers->on_device, bytes);
    for (size_t first = 0, count; first < s->n_training; first += count) {
        count = oq_runner_batch(s->runner, first, s->n_training);
        double done = (double)graph->index + (double)first / (double)s->n_training;
        OQ_TRY(oq_advance(s->meter->progress, "measuring the activations", done / blocks, err));
        run_batch(s, scheme, buffers->on_device, first, count);
    }
    OQ_TRY(oq_all_reduce(s->team, s->device, OQ_LARGEST, buffers->on_device, bytes / sizeof(float), err));
    OQ_TRY(s->device->ops->download(s->device, buffers->on_host, buffers->on_device, bytes, err));
    for (oq_value i = 0; export && i < graph->count; i++)
        if (is_measured(scheme, &graph->nodes[i]))
            OQ_TRY(put_scales(export, graph, i, buffers->on_host, err));
    return OQ_OK;
}
