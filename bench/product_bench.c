/* product-bench THREADS: prints the CPU's best rates for large matrix products, in operations for each second of
 * processor time: in the compute type, and in that of searches. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "kernels/device.h"

#define TOKENS ((size_t)1024)
#define SIDE ((size_t)2048)

static double best_rate(oq_device *device, float *memory, oq_precision precision) {
    double best = 0;
    for (size_t turn = 0; turn < 12; turn++) {
        oq_linear_op op = {.tokens = TOKENS,
                           .inputs = SIDE >> turn % 3,
                           .outputs = SIDE,
                           .weight = (oq_operand *)memory,
                           .x = (oq_operand *)(memory + SIDE * SIDE),
                           .y = (oq_operand *)(memory + (SIDE + TOKENS) * SIDE),
                           .precision = precision};
        clock_t start = clock();
        device->ops->linear_forward(device, &op);
        best =
            fmax(best, 2 * (double)(op.tokens * op.inputs * op.outputs) * CLOCKS_PER_SEC / (double)(clock() - start));
    }
    return best;
}

static oq_status measure(oq_device *device, oq_error *err) {
    size_t count = (SIDE + 2 * TOKENS) * SIDE;
    void *memory;
    OQ_TRY(oq_device_reserve(device, &(oq_extents){1, 1, {1, 1, 1}, .rows = SIDE, .columns = SIDE}, err));
    OQ_TRY(device->ops->allocate(device, OQ_DEVICE_MEMORY, count * sizeof(float), &memory, err));
    for (size_t i = 0; i < count; i++)
        ((float *)memory)[i] = (float)(i * 7919 % 2003) - 1001;
    double exact = best_rate(device, memory, OQ_EXACT);
    printf("{\"compute_type\": %.4g, \"search_type\": %.4g}\n", exact, best_rate(device, memory, OQ_FAST));
    device->ops->release(device, OQ_DEVICE_MEMORY, memory);
    return OQ_OK;
}

int main(int argc, char **argv) {
    oq_error err = {"usage: product-bench THREADS"};
    oq_device *device = NULL;
    bool done = argc == 2 &&
                oq_device_open(&(oq_device_request){"cpu", .threads = (int)strtol(argv[1], NULL, 10)}, &device, &err) ==
                    OQ_OK &&
                measure(device, &err) == OQ_OK;
    oq_device_close(device);
    if (!done)
        fprintf(stderr, "%s\n", err.message);
    return !done;
}
