/* The block loss, the optimizers and random numbers. */
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/reduce.cuh"

namespace oq {
namespace {

KERNEL loss_kernel(oq_loss_op op) {
    size_t start = block_index() * op.width;
    const float *y = op.y + start, *target = op.target + start;
    float error = 0, energy = 0;
    for (size_t j = first_chunk(); j < op.width; j += chunk_stride()) {
        chunk wanted = load(target + j, op.width - j), miss = load(y + j, op.width - j) - wanted;
        error += sum_of(miss * miss);
        energy += sum_of(wanted * wanted);
    }
    error = block_reduce(error, add());
    float divisor = block_reduce(energy, add()) + OQ_LOSS_EPSILON;
    if (threadIdx.x == 0)
        op.token_loss[block_index()] = error / divisor;
    if (!op.d_y)
        return;
    float factor = 2 * op.weight * op.state->loss_scale / divisor;
    for (size_t j = first_chunk(); j < op.width; j += chunk_stride())
        store(op.d_y + start + j, op.width - j, (load(y + j, op.width - j) - load(target + j, op.width - j)) * factor);
}

void loss(oq_device *base, const oq_loss_op *op) {
    launch(cuda(base), "loss", loss_kernel, per_row(op->tokens, op->width), *op);
}

/* Adam takes four launches, so that no kernel reads a value that another of its blocks writes, and the host never
 * waits to learn whether the step overflowed. */
struct adam_step {
    unsigned overflowed;
    float unscale, mean_boost, square_boost;
};

/* In double, since the subtraction magnifies the error of the power a thousandfold. */
DEVICE float bias_correction(double beta, double steps) {
    return static_cast<float>(1 / (1 - pow(beta, steps)));
}

KERNEL adam_begin_kernel(const oq_optimizer_state *state, adam_step *step) {
    double steps = state->steps + 1;
    if (threadIdx.x == 0)
        *step = {0, 1 / state->loss_scale, bias_correction(OQ_ADAM_BETA1, steps),
                 bias_correction(OQ_ADAM_BETA2, steps)};
}

KERNEL adam_check_kernel(const float *gradient, size_t count, adam_step *step) {
    size_t i = thread_index() * CHUNK;
    /* x * 0 is 0 for a finite x and NaN for any other. */
    if (i < count && sum_of(load(gradient + i, count - i) * 0.0F) != 0)
        atomicOr(&step->overflowed, 1U);
}

KERNEL adam_update_kernel(oq_adam_op op, size_t count, const adam_step *step) {
    static_assert(OQ_ADAM_SEGMENTS == 2);
    size_t i = thread_index();
    if (i >= count || step->overflowed)
        return;
    float rate = i < op.segments[0].count ? op.segments[0].rate : op.segments[1].rate;
    float gradient = op.gradient[i] * step->unscale, parameter = op.parameters[i];
    float mean = OQ_ADAM_BETA1 * op.mean[i] + (1 - OQ_ADAM_BETA1) * gradient;
    float square = OQ_ADAM_BETA2 * op.mean_square[i] + (1 - OQ_ADAM_BETA2) * gradient * gradient;
    op.parameters[i] =
        parameter - rate * step->mean_boost * mean / (sqrtf(square * step->square_boost) + OQ_ADAM_EPSILON);
    op.mean[i] = mean;
    op.mean_square[i] = square;
}

KERNEL adam_end_kernel(oq_optimizer_state *state, const adam_step *step) {
    if (threadIdx.x != 0)
        return;
    if (step->overflowed) {
        state->loss_scale /= 2;
        state->skipped_steps++;
    } else {
        state->steps++;
    }
}

void adam(oq_device *base, const oq_adam_op *op) {
    cuda_device &device = cuda(base);
    size_t count = op->segments[0].count + op->segments[1].count;
    adam_step *step = scratch(device).take<adam_step>(1);
    launch(device, "adam_begin", adam_begin_kernel, per_element(1), op->state, step);
    launch(device, "adam_check", adam_check_kernel, per_chunk(count), op->gradient, count, step);
    launch(device, "adam_update", adam_update_kernel, per_element(count), *op, count, step);
    launch(device, "adam_end", adam_end_kernel, per_element(1), op->state, step);
}

KERNEL sign_step_kernel(oq_sign_step_op op) {
    size_t i = thread_index();
    if (i >= op.count)
        return;
    if (op.gradient)
        op.units[i] = oq_step_units(op.units[i], op.stride, op.gradient[i]);
    else
        op.offsets[i] = static_cast<float>(op.units[i]) * OQ_OFFSET_UNIT;
}

void sign_step(oq_device *base, const oq_sign_step_op *op) {
    launch(cuda(base), "sign_step", sign_step_kernel, per_element(op->count), *op);
}

/* A generator carries on from its last call unless the offset is set back. */
void random_words(oq_device *base, const oq_random_op *op) {
    cuda_device &device = cuda(base);
    if (op->count == 0 || device.failed)
        return;
    timed_span span(device, "random");
    check(device, "random", curandSetPseudoRandomGeneratorSeed(device.generator, op->seed));
    check(device, "random", curandSetGeneratorOffset(device.generator, 0));
    check(device, "random", curandGenerate(device.generator, op->words, op->count));
}

} // namespace

void install_training(oq_backend *ops) {
    ops->loss = loss;
    ops->adam = adam;
    ops->sign_step = sign_step;
    ops->random = random_words;
}

} // namespace oq
