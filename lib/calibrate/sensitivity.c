#include "lib/calibrate/sensitivity.h"

#include <stdlib.h>

#include "kernels/sizes.h"
#include "lib/calibrate/targets.h"

/* Fine enough to be quadratic, and far coarser than 16-bit arithmetic. */
#define PROBE_BITS 5
#define FEWEST_TOKENS ((size_t)2048)
#define MOST_TOKENS ((size_t)16384)
/* Clips next to nothing, and the logits' gradient is that of the steps times a constant. */
#define PROBE_LOGIT 8.0F
/* Keeps the gradient of an unlikely token's logit within f16. */
#define LOSS_SCALE 256.0F

static const oq_weight_mode probing = {.quantize = true, .clip = true, .through_input = true};

typedef struct {
    oq_workbench *bench;
    oq_block *block;
    oq_device *device;
    size_t windows, n_blocks;
    oq_store inputs; /* of each block, for the backward pass */
    json_t *result;
} probe;

static size_t probed_windows(const oq_job *job) {
    size_t length = job->settings.length, training = job->samples.all_training;
    size_t all = smaller(larger(training / 4, FEWEST_TOKENS / length), smaller(training, MOST_TOKENS / length));
    return larger(all / job->settings.ranks, 1);
}

uint64_t oq_sensitivity_bytes(const oq_job *job) {
    return (uint64_t)job->source.model.architecture.n_blocks * probed_windows(job) * job->bench.runner.window_bytes;
}

double oq_sensitivity_work(const oq_job *job) {
    return (double)probed_windows(job) *
           ((2 + OQ_TRAINING_PASSES) * (double)job->source.model.architecture.n_blocks + 3 * job->bench.work.head);
}

static oq_grid probe_grid(const void *context, const oq_layer *layer) {
    (void)layer;
    const oq_scheme *scheme = context;
    return (oq_grid){.bits = PROBE_BITS,
                     .group_size = scheme->grid.group_size,
                     .symmetric = scheme->grid.symmetric,
                     .step_type = OQ_F32};
}

static void build_probing_weights(const probe *p) {
    for (size_t i = 0; i < p->block->n_parameters; i++)
        p->bench->host_parameters[i] = PROBE_LOGIT;
    p->device->ops->upload(p->device, p->block->parameters, p->bench->host_parameters,
                           p->block->n_parameters * sizeof(float));
    oq_block_build_weights(p->block, probing);
}

static uint64_t place_of(const probe *p, size_t window) {
    return (p->bench->runner.index * p->windows + window) * p->bench->runner.window_bytes;
}

static oq_status run_forward(const probe *p, oq_error *err) {
    oq_workbench *bench = p->bench;
    for (size_t i = 0; i < p->windows; i++) {
        oq_stream_read(&bench->quantized, i, 1, bench->trainer.target);
        oq_store_put(&p->inputs, place_of(p, i), bench->trainer.target, bench->runner.window_bytes);
    }
    oq_block_build_weights(p->block, (oq_weight_mode){0});
    OQ_TRY(oq_advance_stream(bench, &bench->original, 0, p->windows, err));
    build_probing_weights(p);
    return oq_advance_stream(bench, &bench->quantized, 0, p->windows, err);
}

/* From here on the quantized stream holds gradients. */
static oq_status run_head(const probe *p, oq_error *err) {
    oq_workbench *bench = p->bench;
    oq_workbench_leave_blocks(bench);
    for (size_t first = 0, count; first < p->windows; first += count) {
        count = smaller(bench->settings->batch, p->windows - first);
        oq_stream_read(&bench->quantized, first, count, oq_block_output(p->block));
        oq_stream_read(&bench->original, first, count, bench->trainer.target);
        oq_divergence_backward(&bench->divergence, oq_block_output(p->block), bench->trainer.target,
                               count * p->block->shape.length, LOSS_SCALE, oq_block_output_gradient(p->block));
        oq_stream_write(&bench->quantized, first, count, oq_block_output_gradient(p->block));
        OQ_TRY(oq_workbench_advance(bench, 3 * bench->work.head * (double)count, err));
    }
    return OQ_OK;
}

/* A batch that overflows is left out. */
static oq_status add_slopes(const probe *p, double sums[OQ_MAX_NODES][OQ_MAX_LAYERS], oq_error *err) {
    float *slopes = p->bench->host_parameters;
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
    oq_workbench *bench = p->bench;
    const oq_graph *graph = &p->block->graph;
    double sums[OQ_MAX_NODES][OQ_MAX_LAYERS] = {{0}};
    build_probing_weights(p);
    for (size_t first = 0, count; first < p->windows; first += count) {
        count = smaller(bench->settings->batch, p->windows - first);
        oq_store_get(&p->inputs, place_of(p, first), oq_block_input(p->block), count * bench->runner.window_bytes);
        oq_block_forward(p->block, count);
        oq_stream_read(&bench->quantized, first, count, oq_block_output_gradient(p->block));
        oq_block_backward(p->block, count);
        oq_stream_write(&bench->quantized, first, count, oq_block_input_gradient(p->block));
        OQ_TRY(add_slopes(p, sums, err));
        OQ_TRY(oq_workbench_advance(bench, OQ_TRAINING_PASSES * (double)count, err));
    }
    for (oq_value i = 0; i < graph->count; i++) {
        OQ_TRY(oq_team_sum(bench->team, sums[i], OQ_MAX_LAYERS, err));
        for (size_t k = 0; k < graph->nodes[i].n_layers; k++)
            if (json_object_set_new(p->result, graph->nodes[i].layers[k].name, json_real(sums[i][k])) != 0)
                return OQ_NO_MEMORY(err);
    }
    return OQ_OK;
}

static oq_status run(probe *p, oq_error *err) {
    oq_runner *runner = &p->bench->runner;
    OQ_TRY(oq_store_open(&p->inputs, p->device, OQ_ON_DISK, p->bench->directory,
                         p->n_blocks * p->windows * runner->window_bytes, err));
    for (size_t index = 0; index < p->n_blocks; index++) {
        OQ_TRY(oq_runner_select(runner, index, err));
        OQ_TRY(oq_runner_read_ahead(runner, err));
        OQ_TRY(run_forward(p, err));
    }
    OQ_TRY(run_head(p, err));
    for (size_t index = p->n_blocks; index--;) {
        OQ_TRY(oq_runner_select(runner, index, err));
        OQ_TRY(run_backward(p, err));
    }
    return OQ_OK;
}

oq_status oq_measure_sensitivities(oq_job *job, oq_sensitivities *sensitivities, oq_error *err) {
    oq_model *model = &job->source.model, as_it_was = *model;
    oq_workbench *bench = &job->bench;
    double work = oq_sensitivity_work(job);
    probe p = {bench,
               &bench->runner.block,
               job->device,
               probed_windows(job),
               model->architecture.n_blocks,
               .result = json_object()};
    oq_settings settings = {.learns = true, .batch = job->settings.batch, .length = job->settings.length};
    oq_samples samples = {.windows = oq_windows_slice(job->samples.windows, 0, p.windows), .n_training = p.windows};
    model->activations = (oq_activation_grid){0};
    model->grids = NULL;
    oq_status status = oq_model_set_grids(model, (oq_grid_rule){probe_grid, &job->settings.scheme}, err);
    if (status == OQ_OK)
        status = oq_workbench_plan(bench, job->device, &job->source, &settings, &samples, job->host_room, err);
    bench->work.calibration = work;
    bench->stage = "measuring the layers";
    if (status == OQ_OK)
        status = oq_workbench_open(bench, job->options->team, job->resume.directory.text, &job->progress, err);
    if (status == OQ_OK)
        status = run(&p, err);
    oq_store_close(&p.inputs);
    oq_workbench_close(bench);
    free(model->grids);
    *model = as_it_was;
    *sensitivities = (oq_sensitivities){p.result, p.windows * settings.length * job->settings.ranks};
    return status;
}
