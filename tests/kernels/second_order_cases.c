/* Cases for the ops of the second-order start. */
#include "tests/kernels/engine_grids.h"
#include "tests/kernels/harness.h"

static const struct {
    size_t rows, columns, inner;
} shapes[] = {{1, 1, 1}, {5, 9, 1}, {1, 40, 7}, {16, 64, 32}, {37, 29, 71}, {131, 300, 24}, {3, 2311, 9}};

static oq_matrix factor(trial *t, const char *name, bool of_operands, size_t rows, size_t columns) {
    oq_matrix m = {.transposed = flip(t)};
    m.stride = (m.transposed ? rows : columns) + 3 * pick(t, 2);
    size_t count = m.stride * (m.transposed ? columns : rows);
    m.data = input(t, name, of_operands ? AS_OPERAND : AS_F32, noise(t, count, 1), count);
    return m;
}

static void product(trial *t) {
    oq_product_op op = {
        .rows = IN_TURN(t, shapes).rows, .columns = IN_TURN(t, shapes).columns, .inner = IN_TURN(t, shapes).inner};
    describe(t, "%zu x %zu x %zu", op.rows, op.columns, op.inner);
    op.of_operands = flip(t);
    op.add = flip(t);
    op.scale = flip(t) ? 1 : -0.5F;
    op.a = factor(t, "a", op.of_operands, op.rows, op.inner);
    op.b = factor(t, "b", op.of_operands, op.inner, op.columns);
    op.y_stride = op.columns + 5 * pick(t, 2);
    op.y = output(t, "y", AS_F32, noise(t, op.rows * op.y_stride, 1), op.rows * op.y_stride, for_sum(op.inner, 1));
    t->ops->product(t->device, &op);
}

static void batch_of_products(trial *t) {
    oq_product_op op = {.rows = 19, .columns = 9, .inner = 13, .scale = -1, .add = flip(t), .y_stride = 11};
    size_t each = 256, count = 3 * each;
    op.batch = (oq_batch){3, each * sizeof(float)};
    op.a = (oq_matrix){input(t, "a", AS_F32, noise(t, count, 1), count), op.inner, false};
    op.b = (oq_matrix){input(t, "b", AS_F32, noise(t, count, 1), count), op.inner, true};
    op.y = output(t, "y", AS_F32, noise(t, count, 1), count, for_sum(op.inner, 1));
    t->ops->product(t->device, &op);
}

/* Reading only the lower triangle, as a symmetric reorder does, gives the whole product. */
static void lower_triangle(trial *t) {
    static const size_t sizes[] = {1, 37, 200, 1030};
    size_t n = IN_TURN(t, sizes);
    oq_product_op op = {
        .rows = n, .columns = n, .inner = 3, .of_operands = true, .scale = 1, .lower = true, .y_stride = n};
    describe(t, "%zu wide", n);
    op.b = (oq_matrix){input(t, "x", AS_OPERAND, noise(t, op.inner * n, 1), op.inner * n), n, false};
    op.a = (oq_matrix){op.b.data, n, true};
    op.y = output(t, "y", AS_F32, NULL, n * n, EXACT);
    float *whole = output(t, "whole", AS_F32, NULL, n * n, for_sum(op.inner, 1));
    t->ops->product(t->device, &op);
    t->ops->reorder(
        t->device,
        &(oq_reorder_op){
            .rows = n, .columns = n, .x = op.y, .x_stride = n, .symmetric = true, .y = whole, .y_stride = n});
    t->ops->clear(t->device, op.y, n * n * sizeof(float));
}

static void reorder(trial *t) {
    oq_reorder_op op = {.rows = IN_TURN(t, shapes).rows, .symmetric = t->variant % 3 == 0};
    op.columns = op.symmetric ? op.rows : IN_TURN(t, shapes).columns;
    describe(t, "%zu x %zu", op.rows, op.columns);
    op.of_operands = flip(t);
    op.x_stride = op.columns + pick(t, 3);
    op.y_stride = op.columns + pick(t, 3);
    op.x =
        input(t, "x", op.of_operands ? AS_OPERAND : AS_F32, noise(t, op.rows * op.x_stride, 1), op.rows * op.x_stride);
    if (pick(t, 4))
        op.order = input(t, "order", AS_BYTES, shuffled(t, op.columns), op.columns * sizeof *op.order);
    if (flip(t))
        op.factors = input(t, "factors", AS_F32, noise(t, op.columns, 1), op.columns);
    op.y = output(t, "y", AS_F32, noise(t, op.rows * op.y_stride, 1), op.rows * op.y_stride, EXACT);
    t->ops->reorder(t->device, &op);
}

static void weigh(trial *t) {
    oq_weigh_op op = {.tokens = IN_TURN(t, shapes).rows, .width = IN_TURN(t, shapes).columns, .unit = 0.7F};
    describe(t, "%zu x %zu", op.tokens, op.width);
    size_t count = op.tokens * op.width;
    op.of_operands = flip(t);
    op.x = input(t, "x", op.of_operands ? AS_OPERAND : AS_F32, noise(t, count, 1), count);
    if (flip(t))
        op.minus = input(t, "minus", op.of_operands ? AS_OPERAND : AS_F32, noise(t, count, 1), count);
    op.size_width = ONE_OF(t, shapes).columns;
    for (size_t i = pick(t, OQ_MAX_SIZES + 1); i--;)
        op.sizes[i] =
            input(t, "size", AS_F32, between(t, op.tokens * op.size_width, 0.1F, 9), op.tokens * op.size_width);
    if (flip(t))
        op.factors = input(t, "factors", AS_F32, noise(t, op.width, 1), op.width);
    op.y = output(t, "y", AS_OPERAND, NULL, count, (tolerance){0, 2e-6});
    t->ops->weigh(t->device, &op);
}

/* The upper triangle is huge, since nothing may read it. */
static void factor_tile(trial *t) {
    static const size_t widths[] = {1, 2, 31, 33, 64, 128};
    size_t n = IN_TURN(t, widths), tokens = n / 2 + 1;
    describe(t, "%zu wide", n);
    float *x = noise(t, n * tokens, 1), *tile = noise(t, n * n, 1);
    for (size_t i = 0; i < n * n; i++) {
        tile[i] = i % n > i / n ? 1e30F : 0;
        for (size_t k = 0; k < tokens; k++)
            tile[i] += x[i / n * tokens + k] * x[i % n * tokens + k];
    }
    oq_factor_tile_op op = {.width = n};
    op.tile = input(t, "tile", AS_F32, tile, n * n);
    op.dampings = input(t, "dampings", AS_F32, between(t, n, 0.1F, 2), n);
    op.inverse = output(t, "inverse", AS_F32, NULL, n * n, (tolerance){1e-6, 1e-6});
    op.feedback = output(t, "feedback", AS_F32, NULL, n * n, (tolerance){1e-6, 1e-6});
    oq_error err;
    void *scratch;
    assert_ok(t->ops->allocate(t->device, OQ_DEVICE_MEMORY, 2 * n * n * sizeof(double), &scratch, &err));
    op.scratch = scratch;
    t->ops->factor_tile(t->device, &op);
    t->ops->release(t->device, OQ_DEVICE_MEMORY, scratch);
}

static const struct {
    size_t rows, columns, group_size, groups;
} panels[] = {{1, 1, 1, 1},    {3, 7, 7, 3},     {19, 16, 16, 2}, {9, 37, 50, 2},
              {11, 64, 64, 1}, {5, 128, 128, 2}, {300, 5, 5, 4},  {4, 128, 300, 1}};

#define PLAIN_PANELS (7 * OQ_COUNT(panels))
#define INTEGER_PANELS (PLAIN_PANELS + 3 * OQ_COUNT(engine_grids))

/* The upper triangle is huge, since nothing may read it. */
static float *feedback_triangle(trial *t, size_t n) {
    float *triangle = noise(t, n * n, 0.5F / sqrtf((float)n));
    for (size_t j = 0; j < n; j++)
        for (size_t i = j; i < n; i++)
            triangle[j * n + i] = i == j ? uniform(t, 0.2F, 3) : 1e30F;
    return triangle;
}

static void round_panel(trial *t) {
    static const oq_float_type scale_types[] = {OQ_F16, OQ_BF16};
    oq_round_panel_op op = {.rows = IN_TURN(t, panels).rows, .columns = IN_TURN(t, panels).columns};
    op.grid =
        (oq_grid){.bits = 2 + (int)(t->variant % 7), .group_size = IN_TURN(t, panels).group_size, .symmetric = flip(t)};
    op.grid.scale_type = ONE_OF(t, scale_types);
    op.search = pick(t, 3) > 0;
    size_t groups = IN_TURN(t, panels).groups;
    if (t->variant >= PLAIN_PANELS) {
        op.grid = t->variant < INTEGER_PANELS ? IN_TURN(t, engine_grids) : IN_TURN(t, table_grids);
        op.columns = op.grid.group_size;
        groups = 2 * OQ_SUPER_BLOCK / op.columns;
    }
    if (op.grid.max_sub_scale)
        op.super_scales = input(t, "units", AS_F32, between(t, 4 * op.rows, 0.01F, 0.1F), 4 * op.rows);
    describe(t, "%zu x %zu, %d bits%s", op.rows, op.columns, op.grid.bits, op.search ? ", searching" : "");
    op.layer_columns = groups * op.grid.group_size;
    uint32_t *order = shuffled(t, op.grid.group_size), start = (uint32_t)(pick(t, groups) * op.grid.group_size);
    for (size_t j = 0; j < op.columns; j++)
        order[j] += start;
    size_t weights = op.rows * op.layer_columns;

    float *wanted = noise(t, op.rows * op.columns, 1), *grids = between(t, 2 * op.rows * groups, 0.01F, 1);
    for (size_t j = 0; op.rows > 2 && j < op.columns; j++) {
        wanted[j] = 0; /* every candidate ties */
        wanted[op.columns + j] = fabsf(wanted[op.columns + j]);
    }
    for (size_t i = 0; i < op.rows * groups; i++)
        grids[2 * i + 1] = (float)pick(t, (size_t)1 << op.grid.bits) + (op.grid.kind == OQ_OFFSET_GRID ? 0.3F : 0);
    op.wanted = input(t, "wanted", AS_F32, wanted, op.rows * op.columns);
    op.feedback = input(t, "feedback", AS_F32, feedback_triangle(t, op.columns), op.columns * op.columns);
    op.order = input(t, "order", AS_BYTES, order, op.columns * sizeof *op.order);
    op.group_grid = output(t, "group_grid", AS_F32, grids, 2 * op.rows * groups, EXACT);
    op.codes = output(t, "codes", AS_BYTES, NULL, weights, EXACT);
    op.error = output(t, "error", AS_F32, noise(t, weights, 1), weights, EXACT);

    t->ops->round_panel(t->device, &op);
}

const op_case second_order_cases[] = {
    {"product", product, 6 * OQ_COUNT(shapes)},
    {"batch_of_products", batch_of_products, 4},
    {"lower_triangle", lower_triangle, 4},
    {"reorder", reorder, 6 * OQ_COUNT(shapes)},
    {"weigh", weigh, 4 * OQ_COUNT(shapes)},
    {"factor_tile", factor_tile, 6},
    {"round_panel", round_panel, INTEGER_PANELS + 3 * OQ_COUNT(table_grids)},
    {0},
};
