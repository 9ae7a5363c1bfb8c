#include "lib/calibrate/estimate.h"

#include "kernels/sizes.h"
#include "lib/calibrate/stages/sensitivity.h"

/* A run takes about this much longer than its matrix products alone. */
#define OVERHEAD 1.3

/* The product grows toward `largest` only while it stays quick, so that a slow device is not kept busy. */
static oq_status time_products(oq_device *device, oq_linear_op largest, double *flops_per_second, oq_error *err) {
    *flops_per_second = 0;
    double seconds = 0;
    for (size_t round = 0; round < 16 && seconds < 0.02; round++) {
        size_t limit = (size_t)128 << round / 2;
        oq_linear_op op = largest;
        op.tokens = smaller(op.tokens, limit);
        op.inputs = op.outputs = smaller(op.inputs, limit);
        double start = oq_now();
        device->ops->linear_forward(device, &op);
        OQ_TRY(device->ops->sync(device, err));
        seconds = round % 2 ? oq_now() - start : 0; /* each size runs once to warm up */
        if (seconds > 0)
            *flops_per_second = fmax(*flops_per_second, 2 * (double)(op.tokens * op.inputs * op.outputs) / seconds);
    }
    return OQ_OK;
}

oq_status oq_estimate_seconds(const oq_job *job, double *seconds, oq_error *err) {
    oq_device *device = job->device;
    size_t width = job->source.model.architecture.width, tokens = job->settings.batch * job->settings.length;
    size_t side = smaller(width, 4096), rows = smaller(tokens, 2048), size = oq_float_size(device->compute_type);
    size_t weight_bytes = oq_aligned(side * side * size), row_bytes = oq_aligned(rows * side * size);
    void *memory;
    oq_extents extents = {.windows = 1, .length = rows, .shape = {1, 1, 1}, .rows = side, .columns = side};
    OQ_TRY(oq_device_reserve(device, &extents, err));
    OQ_TRY(device->ops->allocate(device, OQ_DEVICE_MEMORY, weight_bytes + 2 * row_bytes, &memory, err));
    device->ops->clear(device, memory, weight_bytes + row_bytes);
    oq_linear_op op = {.tokens = rows,
                       .inputs = side,
                       .outputs = side,
                       .weight = memory,
                       .x = oq_offset(memory, weight_bytes),
                       .y = oq_offset(memory, weight_bytes + row_bytes),
                       .precision = job->settings.learns ? OQ_FAST : OQ_EXACT}; /* as most of the run is */
    double rate;
    oq_status status = time_products(device, op, &rate, err);
    device->ops->release(device, OQ_DEVICE_MEMORY, memory);
    oq_work work = job->state.meter.work;
    if (job->options->target_bits != OQ_AUTO)
        work.calibration += oq_sensitivity_work(&job->state.streams, job->settings.ranks);
    /* Checking and scoring the weights keeps the host busy, whatever the device. */
    *seconds = OVERHEAD * (work.sampling + work.calibration + work.scoring) * work.flops / rate +
               2e-9 * (double)job->settings.linear_weights;
    return status;
}
