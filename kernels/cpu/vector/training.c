/* The block loss and the optimizers. */
#include "kernels/cpu/vector/simd.h"

static void loss(oq_device *device, const oq_loss_op *op) {
    (void)device;
    size_t width = op->width;
#pragma omp parallel for schedule(static) if (op->tokens * width >= OQ_CPU_PARALLEL_MIN)
    for (size_t token = 0; token < op->tokens; token++) {
        const float *y = op->y + token * width, *target = op->target + token * width;
        vec error = {0}, energy = {0};
        for (size_t j = 0; j < width; j += LANES) {
            vec wanted = load(target + j, width - j), miss = load(y + j, width - j) - wanted;
            error += miss * miss;
            energy += wanted * wanted;
        }
        float divisor = sum_of(energy) + OQ_LOSS_EPSILON;
        op->token_loss[token] = sum_of(error) / divisor;
        if (!op->d_y)
            continue;
        float factor = 2 * op->weight * op->state->loss_scale / divisor;
        for (size_t j = 0; j < width; j += LANES)
            store(op->d_y + token * width + j, width - j,
                  factor * (load(y + j, width - j) - load(target + j, width - j)));
    }
}

static bool all_finite(const float *x, size_t count) {
    float total = 0;
#pragma omp parallel reduction(+ : total) if (count >= OQ_CPU_PARALLEL_MIN)
    {
        vec poison = {0}; /* x * 0 is 0 for a finite x and NaN for any other */
#pragma omp for schedule(static) nowait
        for (size_t i = 0; i < count; i += LANES)
            poison += load(x + i, count - i) * 0;
        total += sum_of(poison);
    }
    return total == 0;
}

static void update_segment(const oq_adam_op *op, size_t start, size_t end, float rate) {
    float steps = (float)op->state->steps, unscale = 1 / op->state->loss_scale;
    float stride = rate / (1 - powf(OQ_ADAM_BETA1, steps)), square_boost = 1 / (1 - powf(OQ_ADAM_BETA2, steps));
#pragma omp parallel for schedule(static) if (end - start >= OQ_CPU_PARALLEL_MIN)
    for (size_t i = start; i < end; i += LANES) {
        vec gradient = load(op->gradient + i, end - i) * unscale;
        vec mean = OQ_ADAM_BETA1 * load(op->mean + i, end - i) + (1 - OQ_ADAM_BETA1) * gradient;
        vec square = OQ_ADAM_BETA2 * load(op->mean_square + i, end - i) + (1 - OQ_ADAM_BETA2) * gradient * gradient;
        store(op->mean + i, end - i, mean);
        store(op->mean_square + i, end - i, square);
        add_to(op->parameters + i, end - i, -stride * mean / (square_root(square * square_boost) + OQ_ADAM_EPSILON));
    }
}

static void adam(oq_device *device, const oq_adam_op *op) {
    (void)device;
    size_t count = 0;
    for (size_t s = 0; s < OQ_ADAM_SEGMENTS; s++)
        count += op->segments[s].count;
    if (!all_finite(op->gradient, count)) {
        op->state->loss_scale /= 2;
        op->state->skipped_steps++;
        return;
    }
    op->state->steps++;
    for (size_t s = 0, start = 0; s < OQ_ADAM_SEGMENTS; start += op->segments[s++].count)
        update_segment(op, start, start + op->segments[s].count, op->segments[s].rate);
}

static void sign_step(oq_device *device, const oq_sign_step_op *op) {
    (void)device;
    const oq_sign_step_op own = *op;
    if (own.gradient) {
#pragma omp parallel for simd schedule(static) if (parallel : own.count >= OQ_CPU_PARALLEL_MIN)
        for (size_t i = 0; i < own.count; i++)
            own.units[i] = oq_step_units(own.units[i], own.stride, own.gradient[i]);
        return;
    }
#pragma omp parallel for simd schedule(static) if (parallel : own.count >= OQ_CPU_PARALLEL_MIN)
    for (size_t i = 0; i < own.count; i++)
        own.offsets[i] = (float)own.units[i] * OQ_OFFSET_UNIT;
}

void FOR_THIS_ISA(oq_cpu_install_training)(oq_backend *ops) {
    ops->loss = loss;
    ops->adam = adam;
    ops->sign_step = sign_step;
}
