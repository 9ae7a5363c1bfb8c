#include "lib/calibrate/train/fold.h"

#include <stdlib.h>

#include "kernels/device.h"
#include "kernels/sizes.h"

static oq_status snap_site(const oq_block *block, size_t index, float *scratch, oq_error *err) {
    oq_device *device = block->device;
    const oq_originals *norm = &block->originals[block->graph.sites[index].producer];
    size_t count = block->let.sites[index].count, bytes = count * sizeof(float);
    float *on_device = block->parameters + block->n_logits + block->let.sites[index].first_scale;
    float *gains = scratch, *log_scales = gains + count;
    float offset = block->graph.nodes[block->graph.sites[index].producer].gain_offset;
    if (norm->gain_type == OQ_F32)
        return OQ_OK;
    OQ_TRY(device->ops->download(device, gains, norm->gain, bytes, err));
    OQ_TRY(device->ops->download(device, log_scales, on_device, bytes, err));
    for (size_t i = 0; i < count; i++) {
        float stored = oq_round_to(norm->gain_type, gains[i] * expf(-log_scales[i]) - offset) + offset;
        /* A gain that would vanish or overflow is left as it was. */
        log_scales[i] = stored != 0 && isfinite(stored) ? (float)log((double)gains[i] / stored)
                        : gains[i] == 0                 ? log_scales[i]
                                                        : 0;
    }
    device->ops->upload(device, on_device, log_scales, bytes);
    return OQ_OK;
}

oq_status oq_snap_scales(const oq_block *block, float *scratch, oq_error *err) {
    const oq_graph *graph = &block->graph;
    for (size_t i = 0; i < graph->n_sites; i++)
        if (graph->sites[i].kind == OQ_SITE_NORM)
            OQ_TRY(snap_site(block, i, scratch, err));
    return OQ_OK;
}

/* Well above the rounding noise of each compute type, and well below what a wrong fold gives. */
static double drift_limit(oq_float_type compute_type) {
    return compute_type == OQ_F32 ? 1e-3 : compute_type == OQ_F16 ? 1e-2 : 5e-2;
}

static int ascending(const void *first, const void *second) {
    float a = *(const float *)first, b = *(const float *)second;
    return (a > b) - (a < b);
}

/* Where two experts nearly tie, the slightest noise sends a token to the other. So the worst quarter does not count. */
static oq_status mean_of_most_tokens(const oq_trainer *trainer, size_t tokens, double *mean, oq_error *err) {
    oq_device *device = trainer->block->device;
    float *losses = calloc(tokens, sizeof *losses);
    if (!losses)
        return OQ_NO_MEMORY(err);
    oq_status status = device->ops->download(device, losses, trainer->token_loss, tokens * sizeof *losses, err);
    qsort(losses, tokens, sizeof *losses, ascending);
    size_t kept = tokens - tokens / 4;
    *mean = 0;
    for (size_t i = 0; i < kept; i++)
        *mean += losses[i] / (double)kept;
    free(losses);
    return status;
}

static oq_status measure_drift(const oq_streams *s, oq_trainer *trainer, size_t first, size_t count, double *mean,
                               oq_error *err) {
    oq_runner *runner = s->runner;
    oq_block *block = &runner->block;
    oq_block_build_weights(block, OQ_FLOAT, OQ_PLAIN);
    oq_runner_forward(runner, &s->quantized, first, count, OQ_EXACT);
    block->device->ops->copy(block->device, s->target, oq_block_output(block), count * runner->window_bytes);
    oq_block_build_weights(block, OQ_FLOAT, OQ_LET);
    oq_block_forward(block, count, OQ_EXACT);
    double sum = 0;
    OQ_TRY(oq_trainer_add_loss(trainer, count, &sum, err));
    *mean = sum / (double)(count * block->shape.length);
    return block->graph.experts.count && isfinite(*mean)
               ? mean_of_most_tokens(trainer, count * block->shape.length, mean, err)
               : OQ_OK;
}

oq_status oq_check_equivalence(const oq_streams *s, oq_trainer *trainer, double *drift, oq_error *err) {
    oq_runner *runner = s->runner;
    size_t first = s->n_training, count = smaller(s->batch, s->n_held_out);
    double mean = 0, limit = drift_limit(oq_product_type(runner->device));
    if (oq_team_leads(s->team))
        OQ_TRY(measure_drift(s, trainer, first, count, &mean, err));
    OQ_TRY(oq_broadcast(s->team, 0, &mean, sizeof mean, err));
    *drift = sqrt(mean);
    if (!(*drift <= limit))
        return OQ_FAIL(
            err, OQ_ERR_NUMERIC,
            "block %zu: folding LET in changed the unquantized output by %.2g of its size (the limit is %g); "
            "run again with --no-let",
            runner->index, *drift, limit);
    return OQ_OK;
}
