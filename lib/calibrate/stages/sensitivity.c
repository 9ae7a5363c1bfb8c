#include "lib/calibrate/stages/sensitivity.h"

#include <stdlib.h>

#include "kernels/sizes.h"

#define FEWEST_TOKENS ((size_t)2048)
#define MOST_TOKENS ((size_t)16384)
/* Clips next to nothing, and the logits' gradient is that of the scales times a constant. */
#define PROBE_LOGIT 8.0F
/* Keeps the gradient of an unlikely token's logit within f16. */
#define LOSS_SCALE 256.0F

size_t oq_probed_windows(const oq_streams *s, size_t ranks) {
    size_t length = s->samples->windows.length, training = s->samples->all_given; /* none are sampled yet */
    size_t all = smaller(larger(training / 4, FEWEST_TOKENS / length), smaller(training, MOST_TOKENS / length));
    return larger(all / ranks, 1);
}

double oq_sensitivity_work(const oq_streams *s, size_t ranks) {
    double blocks = (double)s->runner->checkpoint->model.architecture.n_blocks;
    return (double)oq_probed_windows(s, ranks) * ((2 + OQ_TRAINING_PASSES) * blocks + 3 * s->meter->work.head);
}

typedef struct {
    oq_streams *streams;
    const oq_divergence *divergence;
    oq_block *block;
    oq_device *device;
    size_t windows;
    float *logits; /* on the host, or their gradients */
    json_t *result;
    oq_store inputs; /* of each block, for the backward pass */
} probe;

static void build_probing_weights(const probe *p) {
    for (size_t i = 0; i < p->block->n_parameters; i++)
        p->logits[i] = PROBE_LOGIT;
    p->device->ops->upload(p->device, p->block->parameters, p->logits, p->block->n_parameters * sizeof(float));
    oq_block_build_weights(p->block, OQ_FAKE_QUANT, OQ_LWC);
}

static uint64_t place_of(const probe *p, size_t window) {
    return (p->streams->runner->index * p->windows + window) * p->streams->runner->window_bytes;
}

static oq_status run_forward(const probe *p, oq_error *err) {
    oq_streams *s = p->streams;
    for (size_t i = 0; i < p->windows; i++) {
        oq_stream_read(&s->quantized, i, 1, s->target);
        oq_store_put(&p->inputs, place_of(p, i), s->target, s->runner->window_bytes);
    }
    oq_block_build_weights(p->block, OQ_FLOAT, OQ_PLAIN);
    OQ_TRY(oq_advance_stream(s, &s->original, 0, p->windows, OQ_EXACT, err));
    build_probing_weights(p);
    return oq_advance_stream(s, &s->quantized, 0, p->windows, OQ_EXACT, err);
}

/* From here on the quantized stream holds gradients. */
static oq_status run_head(const probe *p, oq_error *err) {
    oq_streams *s = p->streams;
    oq_divergence_load(p->divergence);
    for (size_t first = 0, count; first < p->windows; first += count) {
        count = smaller(s->batch, p->windows - first);
        oq_stream_read(&s->quantized, first, count, oq_block_output(p->block));
        oq_stream_read(&s->original, first, count, s->target);
        oq_divergence_backward(p->divergence, oq_block_output(p->block), s->target, count * p->block->shape.length,
                               OQ_EXACT, LOSS_SCALE, oq_block_output_gradient(p->block));
        oq_stream_write(&s->quantized, first, count, oq_block_output_gradient(p->block));
        OQ_TRY(oq_meter_add(s->meter, 3 * s->meter->work.head * (double)count, err));
    }
    return OQ_OK;
}

/* A batch that overflows is left out. */
static oq_status add_slopes(const probe *p, double sums[OQ_MAX_NODES][OQ_MAX_LAYERS], oq_error *err) {
    float *slopes = p->logits;
    OQ_TRY(p->device->ops->download(p->device, slopes, p->block->gradient, p->block->n_logits * sizeof *slopes, err));
    for (oq_value i = 0; i < p->block->graph.count; i++) {
        const oq_node *node = &p->block->graph.nodes[i];
        for (size_t k = 0; k < oq_node_layers(node); k++) {
            oq_layer layer = oq_node_layer(node, k);
            const float *own = slopes + p->block->nodes[i].first_logit + 2 * layer.first_group;
            double sum = 0;
            for (size_t j = 0, count = layer.grid.bits ? 2 * layer.rows * oq_layer_groups(&layer) : 0; j < count; j++)
                sum += own[j];
            sums[i][k % node->n_layers] += isfinite(sum) ? sum : 0;
        }
    }
    return OQ_OK;
}

static oq_status run_backward(const probe *p, oq_error *err) {
    oq_streams *s = p->streams;
    const oq_graph *graph = &p->block->graph;
    double sums[OQ_MAX_NODES][OQ_MAX_LAYERS] = {{0}};
    build_probing_weights(p);
    for (size_t first = 0, count; first < p->windows; first += count) {
        count = smaller(s->batch, p->windows - first);
        oq_store_get(&p->inputs, place_of(p, first), oq_block_input(p->block), count * s->runner->window_bytes);
        oq_block_forward(p->block, count, OQ_EXACT);
        oq_stream_read(&s->quantized, first, count, oq_block_output_gradient(p->block));
        oq_block_backward(p->block, count, OQ_EXACT, true);
        oq_stream_write(&s->quantized, first, count, oq_block_input_gradient(p->block));
        OQ_TRY(add_slopes(p, sums, err));
        OQ_TRY(oq_meter_add(s->meter, OQ_TRAINING_PASSES * (double)count, err));
    }
    for (oq_value i = 0; i < graph->count; i++) {
        OQ_TRY(oq_sum_over_ranks(s->team, sums[i], OQ_MAX_LAYERS, err));
        for (size_t k = 0; k < graph->nodes[i].n_layers; k++)
            if (json_object_set_new(p->result, graph->nodes[i].layers[k].name, json_real(sums[i][k])) != 0)
                return OQ_NO_MEMORY(err);
    }
    return OQ_OK;
}

static oq_status run(probe *p, const char *directory, oq_error *err) {
    oq_runner *runner = p->streams->runner;
    size_t blocks = runner->checkpoint->model.architecture.n_blocks;
    OQ_TRY(
        oq_store_open(&p->inputs, p->device, OQ_ON_DISK, directory, blocks * p->windows * runner->window_bytes, err));
    for (size_t index = 0; index < blocks; index++) {
        OQ_TRY(oq_runner_select(runner, index, err));
        OQ_TRY(oq_runner_read_ahead(runner, err));
        OQ_TRY(run_forward(p, err));
    }
    OQ_TRY(run_head(p, err));
    for (size_t index = blocks; index--;) {
        OQ_TRY(oq_runner_select(runner, index, err));
        OQ_TRY(run_backward(p, err));
    }
    return OQ_OK;
}

oq_status oq_measure_sensitivities(oq_streams *s, const oq_divergence *divergence, const char *directory,
                                   json_t *of_layers, oq_error *err) {
    float *logits = calloc(s->runner->n_parameters, sizeof *logits);
    probe p = {s, divergence, s->block, s->device, s->n_training, logits, .result = of_layers};
    oq_status status = logits ? run(&p, directory, err) : OQ_NO_MEMORY(err);
    oq_store_close(&p.inputs);
    free(logits);
    return status;
}
