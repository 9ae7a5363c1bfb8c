/* Activations, residual sums and other ops that treat each element alone. */
#include "kernels/cpu/vector/simd.h"

typedef struct {
    vec value, slope;
} activated;

/* x * Phi(x), with the normal distribution's tail from Abramowitz and Stegun 26.2.17 (error below 1e-7). */
INLINE activated exact_gelu(vec x) {
    vec density = 0.39894228F * exponential(-0.5F * x * x), t = 1 / (1 + 0.2316419F * magnitude(x));
    vec tail = density * t *
               (0.319381530F + t * (-0.356563782F + t * (1.781477937F + t * (-1.821255978F + t * 1.330274429F))));
    vec below = choose(x < 0, tail, 1 - tail);
    return (activated){x * below, below + x * density};
}

INLINE activated activate(oq_activation function, vec x) {
    if (function == OQ_GELU)
        return exact_gelu(x);
    if (function == OQ_RELU)
        return (activated){maximum(splat(0), x), where(x > 0, splat(1))};
    /* Both others are x * sigmoid(g(x)), since (1 + tanh(u)) / 2 = sigmoid(2u). */
    const float linear = 1.59576912F, cubic = 1.59576912F * 0.044715F;
    vec gate = sigmoid(function == OQ_SILU ? x : x * (linear + cubic * x * x));
    vec inner_slope = function == OQ_SILU ? splat(1) : linear + 3 * cubic * x * x;
    return (activated){x * gate, gate + x * gate * (1 - gate) * inner_slope};
}

static void activation_forward(oq_device *device, const oq_activation_op *op) {
    (void)device;
    size_t width = op->width, stride = op->gated ? 2 * width : width;
#pragma omp parallel for schedule(static) if (op->tokens * width >= OQ_CPU_PARALLEL_MIN)
    for (size_t token = 0; token < op->tokens; token++) {
        const float *x = (const float *)op->x + token * stride;
        for (size_t j = 0; j < width; j += LANES) {
            vec y = activate(op->function, load(x + j, width - j)).value;
            store((float *)op->y + token * width + j, width - j, op->gated ? y * load(x + width + j, width - j) : y);
        }
    }
}

static void activation_backward(oq_device *device, const oq_activation_op *op) {
    (void)device;
    size_t width = op->width, stride = op->gated ? 2 * width : width;
#pragma omp parallel for schedule(static) if (op->tokens * width >= OQ_CPU_PARALLEL_MIN)
    for (size_t token = 0; token < op->tokens; token++) {
        const float *x = (const float *)op->x + token * stride;
        float *d_x = (float *)op->d_x + token * stride;
        for (size_t j = 0; j < width; j += LANES) {
            activated f = activate(op->function, load(x + j, width - j));
            vec gradient = load((const float *)op->d_y + token * width + j, width - j);
            if (op->gated) {
                store(d_x + width + j, width - j, gradient * f.value);
                gradient *= load(x + width + j, width - j);
            }
            store(d_x + j, width - j, gradient * f.slope);
        }
    }
}

static void residual_forward(oq_device *device, const oq_residual_op *op) {
    (void)device;
    size_t count = op->count;
#pragma omp parallel for schedule(static) if (count >= OQ_CPU_PARALLEL_MIN)
    for (size_t i = 0; i < count; i += LANES)
        store(op->y + i, count - i, load(op->stream + i, count - i) + load((const float *)op->branch + i, count - i));
}

static void residual_backward(oq_device *device, const oq_residual_op *op) {
    (void)device;
    size_t count = op->count;
#pragma omp parallel for schedule(static) if (count >= OQ_CPU_PARALLEL_MIN)
    for (size_t i = 0; i < count; i += LANES) {
        vec gradient = load(op->d_y + i, count - i);
        store((float *)op->d_branch + i, count - i, gradient);
        if (op->d_stream)
            store(op->d_stream + i, count - i,
                  op->add_to_d_stream ? gradient + load(op->d_stream + i, count - i) : gradient);
    }
}

/* Operands are floats here, so both directions are the same. */
static void convert(oq_device *device, const oq_convert_op *op) {
    (void)device;
    size_t count = op->count;
    const float *x = op->x;
    float *y = op->y;
#pragma omp parallel for schedule(static) if (count >= OQ_CPU_PARALLEL_MIN)
    for (size_t i = 0; i < count; i += LANES)
        store(y + i, count - i, op->add ? load(x + i, count - i) + load(y + i, count - i) : load(x + i, count - i));
}

static void map(oq_device *device, const oq_map_op *op) {
    (void)device;
    size_t count = op->count;
#pragma omp parallel for schedule(static) if (count >= OQ_CPU_PARALLEL_MIN)
    for (size_t i = 0; i < count; i += LANES) {
        vec x = load(op->x + i, count - i);
        store(op->y + i, count - i, op->function == OQ_EXP ? exponential(x) : sigmoid(x));
    }
}

static void blend(oq_device *device, const oq_blend_op *op) {
    (void)device;
    size_t count = op->count;
#pragma omp parallel for schedule(static) if (count >= OQ_CPU_PARALLEL_MIN)
    for (size_t i = 0; i < count; i += LANES)
        store(op->y + i, count - i,
              op->x_weight * load(op->x + i, count - i) + op->y_weight * load(op->y + i, count - i));
}

void FOR_THIS_ISA(oq_cpu_install_elementwise)(oq_backend *ops) {
    ops->activation_forward = activation_forward;
    ops->activation_backward = activation_backward;
    ops->residual_forward = residual_forward;
    ops->residual_backward = residual_backward;
    ops->convert = convert;
    ops->map = map;
    ops->blend = blend;
}
