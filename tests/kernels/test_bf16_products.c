/* The CPU's products in bf16, against sums in double of factors that are rounded one by one. */
#include <stdlib.h>

#include "kernels/cpu/internal.h"
#include "kernels/device.h"
#include "kernels/philox.h"
#include "tests/support/testing.h"

static oq_device *open_cpu(const char *type, int threads) {
    oq_device *device = NULL;
    oq_error err;
    if (oq_device_open(&(oq_device_request){"cpu", "bf16", threads, 0}, &device, &err) != OQ_OK) {
        print_message("%s\n", err.message);
        skip();
    }
    oq_device_close(device);
    assert_ok(oq_device_open(&(oq_device_request){"cpu", type, threads, 0}, &device, &err));
    assert_ok(oq_device_reserve(device, &(oq_extents){.windows = 1, .length = 1, .shape = {1, 1, 1}}, &err));
    return device;
}

static float *random_floats(size_t count, uint64_t seed) {
    float *values = malloc((count + 1) * sizeof(float));
    require(values);
    for (size_t i = 0; i < count; i++)
        values[i] = (float)oq_philox_word(seed, i) * 0x1p-31F - 1;
    return values;
}

static oq_matrix random_matrix(size_t rows, size_t columns, bool transposed, uint64_t seed) {
    size_t stride = (transposed ? rows : columns) + seed % 3;
    return (oq_matrix){random_floats((transposed ? columns : rows) * stride, seed), stride, transposed};
}

static double element(oq_matrix m, size_t row, size_t column, oq_float_type type) {
    return oq_round_to(type, ((const float *)m.data)[m.transposed ? column * m.stride + row : row * m.stride + column]);
}

/* The tolerance is a tenth of what rounding the factors does, so either type fails as the other. */
static void expect_product(const oq_product_op *op, const float *before, oq_float_type type) {
    for (size_t row = 0; row < op->rows; row++)
        for (size_t column = 0; column < op->y_stride; column++) {
            size_t at = row * op->y_stride + column;
            bool inside = column < op->columns;
            if (inside && op->lower && column > row)
                continue;
            double sum = inside && !op->add ? 0 : before[at];
            for (size_t i = 0; inside && i < op->inner; i++)
                sum += op->scale * element(op->a, row, i, type) * element(op->b, i, column, type);
            require(fabs(op->y[at] - sum) <= 5e-5 * sqrt((double)op->inner));
        }
}

static void check_product(oq_device *device, const size_t shape[3], size_t variant, bool of_operands,
                          oq_precision precision, oq_float_type type) {
    size_t stride = shape[1] + variant % 2;
    float *before = random_floats(shape[0] * stride, 1);
    oq_product_op op = {.rows = shape[0],
                        .columns = shape[1],
                        .inner = shape[2],
                        .a = random_matrix(shape[0], shape[2], variant & 1, variant + 2),
                        .b = random_matrix(shape[2], shape[1], variant & 2, variant + 12),
                        .of_operands = of_operands,
                        .scale = -0.75F,
                        .add = variant & 4,
                        .lower = variant & 8,
                        .y = random_floats(shape[0] * stride, 1),
                        .y_stride = stride,
                        .precision = precision};
    oq_error err;
    device->ops->product(device, &op);
    assert_ok(device->ops->sync(device, &err));
    expect_product(&op, before, type);
    free((void *)op.a.data);
    free((void *)op.b.data);
    free(op.y);
    free(before);
}

static void every_layout_and_tiling_gives_the_rounded_product(void **state) {
    (void)state;
    static const size_t shapes[][3] = {{1, 1, 1},      {3, 5, 0},     {17, 33, 15},  {131, 150, 20}, {1024, 2, 512},
                                       {2, 1024, 512}, {2125, 3, 40}, {3, 2050, 33}, {5, 7, 1025},   {290, 290, 27}};
    for (int trial = 0; trial < 6; trial++) {
        oq_device *device = open_cpu("bf16", 1 + trial / 2 * 3);
        ((oq_cpu_device *)device)->packs_bf16 = trial % 2; /* ours and oneDNN's, whichever this processor takes */
        for (size_t i = 0; i < OQ_COUNT(shapes); i++)
            for (size_t variant = 0; variant < (shapes[i][0] == shapes[i][1] ? 16 : 8); variant++)
                check_product(device, shapes[i], variant, true, OQ_EXACT, OQ_BF16);
        oq_device_close(device);
    }
}

static void only_operands_are_rounded_and_by_default_only_in_searches(void **state) {
    (void)state;
    static const size_t shape[] = {20, 30, 40};
    static const struct {
        const char *name;
        oq_float_type outside, inside;
    } types[] = {{"f32", OQ_F32, OQ_F32}, {"auto", OQ_F32, OQ_BF16}, {"bf16", OQ_BF16, OQ_BF16}};
    for (size_t i = 0; i < OQ_COUNT(types); i++) {
        oq_device *device = open_cpu(types[i].name, 2);
        check_product(device, shape, 0, true, OQ_EXACT, types[i].outside);
        check_product(device, shape, 0, true, OQ_FAST, types[i].inside);
        check_product(device, shape, 0, false, OQ_FAST, OQ_F32);
        oq_device_close(device);
    }
}

static void a_linear_rounds_all_three_products(void **state) {
    (void)state;
    const size_t tokens = 37, inputs = 70, outputs = 90;
    oq_device *device = open_cpu("bf16", 2);
    float *x = random_floats(tokens * inputs, 1), *weight = random_floats(outputs * inputs, 2);
    float *d_y = random_floats(tokens * outputs, 3), *before = random_floats(outputs * inputs, 4);
    float *y = random_floats(tokens * outputs, 4), *d_x = random_floats(tokens * inputs, 4);
    float *d_weight = random_floats(outputs * inputs, 4);
    oq_linear_op op = {.tokens = tokens,
                       .inputs = inputs,
                       .outputs = outputs,
                       .x = (oq_operand *)x,
                       .weight = (oq_operand *)weight,
                       .y = (oq_operand *)y,
                       .d_y = (oq_operand *)d_y,
                       .d_x = (oq_operand *)d_x,
                       .add_to_d_x = true,
                       .d_weight = d_weight};
    device->ops->linear_forward(device, &op);
    device->ops->linear_backward(device, &op);
    const oq_product_op products[] = {
        {tokens,
         outputs,
         inputs,
         {x, inputs, false},
         {weight, inputs, true},
         true,
         1,
         false,
         .y = y,
         .y_stride = outputs},
        {tokens,
         inputs,
         outputs,
         {d_y, outputs, false},
         {weight, inputs, false},
         true,
         1,
         true,
         .y = d_x,
         .y_stride = inputs},
        {outputs,
         inputs,
         tokens,
         {d_y, outputs, true},
         {x, inputs, false},
         true,
         1,
         false,
         .y = d_weight,
         .y_stride = inputs},
    };
    for (size_t i = 0; i < OQ_COUNT(products); i++)
        expect_product(&products[i], before, OQ_BF16);
    float *all[] = {x, weight, d_y, before, y, d_x, d_weight};
    for (size_t i = 0; i < OQ_COUNT(all); i++)
        free(all[i]);
    oq_device_close(device);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_layout_and_tiling_gives_the_rounded_product),
        cmocka_unit_test(only_operands_are_rounded_and_by_default_only_in_searches),
        cmocka_unit_test(a_linear_rounds_all_three_products),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
