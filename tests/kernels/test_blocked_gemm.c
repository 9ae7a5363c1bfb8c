/* Our own products, in float and in 16-bit integers, against sums in double. */
#include <math.h>

#include "kernels/cpu/internal.h"
#include "kernels/philox.h"
#include "tests/support/testing.h"

#define MARGIN ((size_t)3)

/* Rows are followed by NaNs, which spoil any sum that strays, and the last row ends with the allocation. */
static float *random_rows(size_t rows, size_t columns, uint64_t seed) {
    size_t stride = columns + MARGIN, count = rows * stride - MARGIN;
    float *data = malloc(count * sizeof(float));
    require(data);
    for (size_t i = 0; i < count; i++)
        data[i] = i % stride < columns ? (float)oq_philox_word(seed, i) * 0x1p-31F - 1 : NAN;
    return data;
}

static oq_matrix random_matrix(size_t rows, size_t columns, bool transposed, uint64_t seed) {
    size_t lines = transposed ? columns : rows, run = transposed ? rows : columns;
    return (oq_matrix){random_rows(lines, run, seed), run + MARGIN, transposed};
}

static double element(oq_matrix matrix, size_t row, size_t column) {
    const float *data = matrix.data;
    return matrix.transposed ? data[column * matrix.stride + row] : data[row * matrix.stride + column];
}

typedef struct {
    void (*multiply)(const oq_product_op *);
    double error; /* as a share of the lengths of a row and a column */
} kernel;

static void expect_product(const oq_product_op *op, const float *before, double error) {
    for (size_t i = 0; i < op->rows; i++) {
        for (size_t j = 0; j < op->columns && !(op->lower && j > i); j++) {
            double sum = 0, size = 1, row = 0, column = 0;
            for (size_t k = 0; k < op->inner; k++) {
                double a = element(op->a, i, k), b = element(op->b, k, j);
                sum += a * b;
                size += fabs(a * b);
                row += a * a;
                column += b * b;
            }
            double expected = op->scale * sum + (op->add ? before[i * op->y_stride + j] : 0);
            require(fabs(op->y[i * op->y_stride + j] - expected) <= 2e-6 * size + error * sqrt(row * column));
        }
        require(i + 1 == op->rows || isnan(op->y[i * op->y_stride + op->columns]));
    }
}

static float *run(const kernel *k, oq_product_op op, int threads) {
    op.y = random_rows(op.rows, op.columns, 3);
    if (!op.add)
        op.y[0] = NAN; /* what is there must not count */
    omp_set_num_threads(threads);
    k->multiply(&op);
    return op.y;
}

static void agrees_on_any_number_of_threads(const kernel *k) {
    static const size_t shapes[][3] = {{1, 1, 1},    {5, 16, 256},   {6, 17, 257},   {1, 300, 1000},  {300, 1, 900},
                                       {93, 261, 1}, {87, 131, 515}, {1543, 35, 21}, {130, 130, 1283}};
    for (size_t i = 0; i < 8 * OQ_COUNT(shapes); i++) {
        size_t rows = shapes[i / 8][0], columns = shapes[i / 8][1], inner = shapes[i / 8][2];
        oq_product_op op = {.rows = rows,
                            .columns = columns,
                            .inner = inner,
                            .a = random_matrix(rows, inner, i & 1, 1),
                            .b = random_matrix(inner, columns, i & 2, 2),
                            .scale = -0.75F,
                            .add = i & 4,
                            .lower = rows == columns,
                            .y_stride = columns + MARGIN};
        float *before = random_rows(rows, columns, 3), *threaded = run(k, op, 3);
        op.y = run(k, op, 1);
        expect_product(&op, before, k->error);
        for (size_t row = 0; row < rows; row++)
            assert_memory_equal(threaded + row * op.y_stride, op.y + row * op.y_stride,
                                (op.lower ? row + 1 : columns) * sizeof(float));
        free((void *)op.a.data);
        free((void *)op.b.data);
        free(op.y);
        free(before);
        free(threaded);
    }
}

static void in_float(void **state) {
    (void)state;
    agrees_on_any_number_of_threads(&(kernel){oq_cpu_blocked_product, 0});
}

static void multiply_in_int16(const oq_product_op *op) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) {
        oq_device device = {.workspace = aligned_alloc(32, oq_cpu_int16_workspace(3))};
        require(device.workspace);
        oq_cpu_int16_product(&device, op);
        free(device.workspace);
        return;
    }
#endif
    (void)op;
    print_message("this processor has no AVX2\n");
    skip();
}

static void in_int16(void **state) {
    (void)state;
    agrees_on_any_number_of_threads(&(kernel){multiply_in_int16, 1e-4});
}

/* Each row of A is of one awkward kind, and B is its transpose, so the diagonal has the largest sums there can be. */
static void integers_neither_overflow_nor_hide_a_nan(void **state) {
    (void)state;
    enum { N = 7, INNER = 640 };
    static const float fills[N] = {1, -3e17F, 1e-12F, 0, 1e-3F, 1, 1};
    static float a[N][INNER], y[N][N];
    for (size_t i = 0; i < (size_t)N * INNER; i++)
        a[i / INNER][i % INNER] = fills[i / INNER];
    a[4][17] = -1e4F;
    a[5][300] = NAN;
    a[6][639] = INFINITY;
    multiply_in_int16(
        &(oq_product_op){N, N, INNER, {a, INNER, false}, {a, INNER, true}, .scale = 1, .y = y[0], .y_stride = N});
    for (size_t i = 0; i < 5; i++) {
        double expected = i == 4 ? 1e8 : INNER * pow(fills[i], 2);
        require(fabs(y[i][i] - expected) <= 1e-3 * expected);
        require(!isfinite(y[i][5]) && !isfinite(y[5][i]) && !isfinite(y[i][6]) && !isfinite(y[6][i]));
    }
}

/* Moving size between the factors changes no exact result. The first row has a huge element of its own. */
static void outlier_channels_cost_integers_no_digits(void **state) {
    (void)state;
    const size_t n = 70, inner = 900;
    for (size_t i = 0; i < 8; i++) {
        oq_product_op op = {n,
                            n,
                            inner,
                            random_matrix(n, inner, i & 1, 1),
                            random_matrix(inner, n, i & 2, 2),
                            .scale = 1,
                            .y_stride = n + MARGIN};
        float *a = (float *)op.a.data, *b = (float *)op.b.data, size = i & 4 ? 0x1p16F : 0x1p-16F;
        a[0] = 1e5F;
        for (size_t k = 7; k < inner; k += 311)
            for (size_t line = 0; line < n; line++) {
                a[op.a.transposed ? k * op.a.stride + line : line * op.a.stride + k] *= size;
                b[op.b.transposed ? line * op.b.stride + k : k * op.b.stride + line] /= size;
            }
        float *y = run(&(kernel){multiply_in_int16, 0}, op, 1),
              *exact = run(&(kernel){oq_cpu_blocked_product, 0}, op, 1);
        for (size_t at = n; at < n * n; at++)
            require(fabsf(y[at / n * op.y_stride + at % n] - exact[at / n * op.y_stride + at % n]) <
                    0.03F); /* of about 10 */
        free(a);
        free(b);
        free(y);
        free(exact);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(in_float), cmocka_unit_test(in_int16),
                                       cmocka_unit_test(outlier_channels_cost_integers_no_digits),
                                       cmocka_unit_test(integers_neither_overflow_nor_hide_a_nan)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
