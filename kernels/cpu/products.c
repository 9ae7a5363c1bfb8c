/* Takes a matrix product apart, and gives each part to the kernel for its type. */
#include "kernels/batch.h"
#include "kernels/cpu/internal.h"
#include "kernels/cpu/onednn.h"
#include "kernels/sizes.h"

static void count(oq_device *device, const oq_product_op *op, bool by_shortcut) {
    uint64_t flops = (op->lower ? 1 : 2) * op->rows * op->columns * op->inner;
#pragma omp atomic
    device->counts.product_flops += flops;
    if (by_shortcut)
        device->counts.shortcut_flops += flops;
}

static void multiply(oq_device *device, const oq_product_op *op, bool by_shortcut) {
    if (!op->rows || !op->columns || !op->inner) { /* as for an expert that got no tokens */
        for (size_t row = 0; !op->add && row < op->rows; row++)
            memset(op->y + row * op->y_stride, 0, op->columns * sizeof(float));
        return;
    }
#ifdef __x86_64__
    if (!by_shortcut)
        oq_cpu_onednn_product(device, op);
    else if (device->shortcut == OQ_INT16_IN_SEARCHES)
        oq_cpu_int16_product(device, op);
    else if (((oq_cpu_device *)device)->packs_bf16)
        oq_cpu_packed_bf16_product(device, op);
    else
        oq_cpu_bf16_product(device, op);
#else
    (void)device, (void)by_shortcut;
    oq_cpu_blocked_product(op);
#endif
}

void oq_cpu_gemm(oq_device *device, size_t m, size_t n, size_t k, float alpha, oq_matrix a, oq_matrix b, bool add,
                 float *c, size_t c_stride) {
    oq_product_op op = {
        .rows = m, .columns = n, .inner = k, .a = a, .b = b, .scale = alpha, .add = add, .y = c, .y_stride = c_stride};
    count(device, &op, false);
    multiply(device, &op, false);
}

/* Only our own products in 16 bits skip an upper triangle by themselves. */
static void run_one(oq_device *device, oq_product_op op) {
    bool by_shortcut = op.of_operands && oq_cpu_takes_shortcut(device, op.precision);
    count(device, &op, by_shortcut);
    bool is_ours = device->shortcut == OQ_INT16_IN_SEARCHES || ((oq_cpu_device *)device)->packs_bf16;
    if (!op.lower || (by_shortcut && is_ours)) {
        multiply(device, &op, by_shortcut);
        return;
    }
    size_t height = larger(192, op.rows / 12 / 64 * 64);
    for (size_t first = 0; first < op.rows; first += height) {
        oq_product_op strip = oq_lower_strip(op, first, height, sizeof(float));
        multiply(device, &strip, by_shortcut);
    }
}

static oq_product_op of_expert(oq_product_op op, size_t expert) {
    const uint32_t *starts = op.experts.host_starts + expert;
    op.inner = starts[1] - starts[0];
    op.a.data = (const float *)op.a.data + starts[0] * op.a.stride;
    op.b.data = (const float *)op.b.data + starts[0] * op.b.stride;
    op.y += expert * op.rows * op.y_stride;
    return op;
}

void oq_cpu_product(oq_device *device, const oq_product_op *op) {
    for (size_t expert = 0; expert < op->experts.count; expert++)
        run_one(device, of_expert(*op, expert));
    for (size_t i = 0; !op->experts.count && i < oq_batch_size(op->batch); i++)
        run_one(device, oq_nth_product(*op, i));
}
