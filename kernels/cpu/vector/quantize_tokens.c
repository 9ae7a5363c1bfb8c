/* Rounding each row of an activation to a grid of its own, and the way back. A row stays in cache throughout. */
#include "kernels/cpu/vector/straight_through.h"

INLINE levels fit_row(const oq_quantize_tokens_op *op, const float *x) {
    oq_bounds extremes = extremes_of(x, op->width);
    return levels_of(&(oq_grid){.bits = op->bits}, oq_fit_token(op->bits, op->symmetric, extremes), extremes);
}

static void quantize_tokens_forward(oq_device *device, const oq_quantize_tokens_op *op) {
    size_t width = op->width;
    if (op->bits == 0) {
        device->ops->convert(device, &(oq_convert_op){.count = op->rows * width, .x = op->x, .y = op->y});
        return;
    }
#pragma omp parallel for schedule(static) if (op->rows * width >= OQ_CPU_PARALLEL_MIN)
    for (size_t row = 0; row < op->rows; row++) {
        const float *x = (const float *)op->x + row * width;
        float *y = (float *)op->y + row * width;
        levels fit = fit_row(op, x);
        for (size_t j = 0; j < width; j += LANES)
            store(y + j, width - j,
                  round_even(clamp(load(x + j, width - j) / fit.scale, fit.lowest, fit.highest)) * fit.scale);
    }
}

static void quantize_tokens_backward(oq_device *device, const oq_quantize_tokens_op *op) {
    size_t width = op->width;
    if (op->bits == 0) {
        device->ops->convert(
            device, &(oq_convert_op){.count = op->rows * width, .add = op->add_to_d_x, .x = op->d_y, .y = op->d_x});
        return;
    }
#pragma omp parallel for schedule(static) if (op->rows * width >= OQ_CPU_PARALLEL_MIN)
    for (size_t row = 0; row < op->rows; row++) {
        const float *x = (const float *)op->x + row * width, *d_y = (const float *)op->d_y + row * width;
        float *d_x = (float *)op->d_x + row * width;
        levels fit = fit_row(op, x);
        rounding_sums sums = rounding_sums_of(fit, x, d_y, width);
        oq_bounds d_extremes =
            oq_fit_token_backward(op->bits, op->symmetric, fit.extremes, sum_of(sums.d_scale), sum_of(sums.d_clipped));
        oq_bounds d_tied = shared_among_ties(fit, &sums, d_extremes);
        for (size_t j = 0; j < width; j += LANES) {
            vec gradient = unrounded_gradient(fit, d_tied, load(x + j, width - j), load(d_y + j, width - j));
            store(d_x + j, width - j, op->add_to_d_x ? gradient + load(d_x + j, width - j) : gradient);
        }
    }
}

void FOR_THIS_ISA(oq_cpu_install_quantize_tokens)(oq_backend *ops) {
    ops->quantize_tokens_forward = quantize_tokens_forward;
    ops->quantize_tokens_backward = quantize_tokens_backward;
}
