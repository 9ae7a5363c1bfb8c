/* Cases for the ops that read the original weights. */
#include "kernels/sizes.h"
#include "tests/kernels/engine_grids.h"
#include "tests/kernels/harness.h"

static const oq_float_type stored_types[] = {OQ_F32, OQ_F16, OQ_BF16};

static const struct {
    size_t rows, columns, group_size;
} grids[] = {{1, 1, 1},       {3, 7, 1},     {9, 37, 5},    {17, 96, 32},  {19, 100, 24},   {67, 256, 128},
             {10, 300, 128},  {9, 520, 256}, {11, 67, 67},  {8, 33, 128},  {18, 1000, 264}, {9, 2309, 2309},
             {3, 4104, 4104}, {2100, 9, 8},  {12, 640, 64}, {4200, 3, 512}};

static size_t group_count(const oq_fake_quant_op *op) {
    return op->rows * oq_grid_groups(&op->grid, op->columns);
}

#define PLAIN_VARIANTS (7 * OQ_COUNT(grids))
#define PLAIN_GIVEN_VARIANTS (4 * OQ_COUNT(grids))
#define OTHER_VARIANTS (4 * (OQ_COUNT(table_grids) + OQ_COUNT(engine_grids)))

static void take_other_grid(trial *t, oq_fake_quant_op *op) {
    size_t which = t->variant % (OQ_COUNT(table_grids) + OQ_COUNT(engine_grids));
    op->grid = which < OQ_COUNT(table_grids) ? table_grids[which] : engine_grids[which - OQ_COUNT(table_grids)];
    op->rows = 1 + 9 * pick(t, 3);
    op->columns = oq_run_columns(&op->grid) * (1 + pick(t, 3));
    if (oq_levels_of(op->grid.kind) == OQ_FP8_LEVELS && flip(t))
        op->grid.group_size = op->columns = 777;
}

/* `size` is how large the weights are. It sometimes drives the scale to its lower or upper limit. */
static oq_fake_quant_op fake_quant_inputs(trial *t, float *size) {
    static const float sizes[] = {0x1p-18F, 0x1p-6F, 0x1p-6F, 1, 1, 0x1p17F};
    oq_fake_quant_op op = {.rows = IN_TURN(t, grids).rows, .columns = IN_TURN(t, grids).columns};
    op.grid = (oq_grid){.bits = 2 + (int)(t->variant % 7), .group_size = IN_TURN(t, grids).group_size};
    op.grid.symmetric = flip(t);
    op.grid.scale_type = ONE_OF(t, stored_types);
    if (t->variant >= PLAIN_VARIANTS)
        take_other_grid(t, &op);
    op.original_type = ONE_OF(t, stored_types);
    *size = ONE_OF(t, sizes);
    if (op.original_type == OQ_F16)
        *size = fminf(*size, 0x1p13F);
    describe(t, "%zu x %zu, %d bits, groups of %zu", op.rows, op.columns, op.grid.bits, op.grid.group_size);

    float *w = noise(t, op.rows * op.columns, *size);
    for (size_t row = 0; row < op.rows; row++)
        for (size_t start = 0; start < op.columns; start += op.grid.group_size) {
            size_t left = op.columns - start;
            make_awkward(t, w + row * op.columns + start, left < op.grid.group_size ? left : op.grid.group_size, *size);
        }
    op.original = input(t, "original", (storage)op.original_type, w, op.rows * op.columns);
    if (flip(t))
        op.column_scale = input(t, "column_scale", AS_F32, between(t, op.columns, 0.5F, 1.5F), op.columns);
    if (flip(t))
        op.row_scale = input(t, "row_scale", AS_F32, between(t, op.rows, 0.5F, 1.5F), op.rows);
    if (pick(t, 3)) {
        float *clip = between(t, 2 * group_count(&op), 0.4F, 1);
        for (size_t group = 0; group < group_count(&op); group += 2)
            clip[2 * group + 1] = clip[2 * group];
        op.clip = input(t, "keep", AS_F32, clip, 2 * group_count(&op));
    }
    reserve(t, (oq_extents){.rows = op.rows, .columns = op.columns});
    return op;
}

static void fake_quant_forward(trial *t) {
    float size;
    oq_fake_quant_op op = fake_quant_inputs(t, &size);
    op.temp_weight = output(t, "temp_weight", AS_OPERAND, NULL, op.rows * op.columns, EXACT);
    if (pick(t, 3)) {
        op.codes = output(t, "codes", AS_BYTES, NULL, op.rows * op.columns, EXACT);
        op.group_grid = output(t, "group_grid", AS_F32, NULL, 2 * group_count(&op), EXACT);
        if (op.grid.max_sub_scale)
            op.super_scales = output(t, "super_scales", AS_F32, NULL, 2 * op.rows * op.columns / OQ_SUPER_BLOCK, EXACT);
        if (flip(t))
            op.remainder = output(t, "remainder", AS_F32, NULL, op.rows * op.columns, EXACT);
    }
    t->ops->fake_quant_forward(t->device, &op);
}

static void fold_without_rounding(trial *t) {
    float size;
    oq_fake_quant_op op = fake_quant_inputs(t, &size);
    op.grid = (oq_grid){0};
    if (t->variant >= 2 * OQ_COUNT(grids))
        op.stored = output(t, "stored", (storage)op.original_type, NULL, op.rows * op.columns, EXACT);
    op.temp_weight = output(t, "temp_weight", AS_OPERAND, NULL, op.rows * op.columns, EXACT);
    t->ops->fake_quant_forward(t->device, &op);
}

static void fake_quant_backward(trial *t) {
    float size;
    oq_fake_quant_op op = fake_quant_inputs(t, &size);
    size_t group_size = op.grid.group_size < op.columns ? op.grid.group_size : op.columns;
    op.d_temp_weight = input(t, "d_temp_weight", AS_F32, noise(t, op.rows * op.columns, 1), op.rows * op.columns);
    if (pick(t, 4))
        op.d_clip_logit = output(t, "d_clip_logit", AS_F32, NULL, 2 * group_count(&op), for_sum(group_size, size));
    if (pick(t, 3))
        op.d_log_column_scale = output(t, "d_log_column_scale", AS_F32, noise(t, op.columns, size), op.columns,
                                       for_sum(op.rows + group_size, 2 * size));
    if (pick(t, 3))
        op.d_log_row_scale =
            output(t, "d_log_row_scale", AS_F32, noise(t, op.rows, size), op.rows, for_sum(op.columns, 2 * size));
    t->ops->fake_quant_backward(t->device, &op);
}

static void fold_without_rounding_backward(trial *t) {
    float size;
    oq_fake_quant_op op = fake_quant_inputs(t, &size);
    op.grid = (oq_grid){0};
    op.d_temp_weight = input(t, "d_temp_weight", AS_F32, noise(t, op.rows * op.columns, 1), op.rows * op.columns);
    if (t->variant % 3 != 1)
        op.d_log_column_scale =
            output(t, "d_log_column_scale", AS_F32, noise(t, op.columns, size), op.columns, for_sum(op.rows, 2 * size));
    if (t->variant % 3 != 2)
        op.d_log_row_scale =
            output(t, "d_log_row_scale", AS_F32, noise(t, op.rows, size), op.rows, for_sum(op.columns, 2 * size));
    t->ops->fake_quant_backward(t->device, &op);
}

/* Quarters make many offsets land halfway between two codes. Some scales lie at a limit. */
static oq_fake_quant_op given_inputs(trial *t) {
    oq_fake_quant_op op = {.rows = IN_TURN(t, grids).rows, .columns = IN_TURN(t, grids).columns};
    op.grid = (oq_grid){.bits = 2 + (int)(t->variant % 7), .group_size = IN_TURN(t, grids).group_size};
    op.grid.scale_type = ONE_OF(t, stored_types);
    if (t->variant >= PLAIN_GIVEN_VARIANTS)
        take_other_grid(t, &op);
    describe(t, "%zu x %zu, %d bits, groups of %zu", op.rows, op.columns, op.grid.bits, op.grid.group_size);
    size_t count = op.rows * op.columns, groups = group_count(&op), levels = (size_t)oq_last_code(&op.grid) + 1;
    uint8_t *codes = host_zeros(t, count);
    float *offsets = noise(t, count, 4), *fits = between(t, 2 * groups, 0.1F / (float)levels, 1 / (float)levels);
    for (size_t i = 0; i < count; i++) {
        codes[i] = (uint8_t)pick(t, levels);
        offsets[i] = rintf(offsets[i]) / 4;
    }
    for (size_t i = 0; i < groups; i++) {
        fits[2 * i] = pick(t, 8) ? fits[2 * i] : OQ_MIN_SCALE;
        fits[2 * i + 1] = (float)pick(t, levels);
        if (op.grid.kind == OQ_IQ4_GRID)
            fits[2 * i] *= 0.125F;
        fits[2 * i] *= oq_describe_grid(op.grid.kind).signed_scales && flip(t) ? -1.0F : 1.0F;
    }
    if (op.grid.max_sub_scale) {
        size_t runs = count / OQ_SUPER_BLOCK;
        float largest = (op.grid.kind == OQ_IQ4_GRID ? 0.125F : 1) / (float)(levels * (size_t)op.grid.max_sub_scale);
        float *units = between(t, 2 * runs, largest / 2, largest);
        for (size_t i = 0; i < groups; i++) {
            float multiple = (float)(1 + pick(t, (size_t)op.grid.max_sub_scale));
            fits[2 * i] = copysignf(multiple * units[i * op.grid.group_size / OQ_SUPER_BLOCK * 2], fits[2 * i]);
        }
        op.given.super_scales = input(t, "given super-scales", AS_F32, units, 2 * runs);
    }
    op.given.codes = input(t, "given codes", AS_BYTES, codes, count);
    op.given.group_grid = input(t, "given grids", AS_F32, fits, 2 * groups);
    if (pick(t, 3))
        op.given.offset = input(t, "offset", AS_F32, offsets, count);
    if (pick(t, 3))
        op.given.scale_factor = input(t, "scale_factor", AS_F32, between(t, groups, 0.5F, 1.5F), groups);
    return op;
}

static void given_codes_forward(trial *t) {
    oq_fake_quant_op op = given_inputs(t);
    op.temp_weight = output(t, "temp_weight", AS_OPERAND, NULL, op.rows * op.columns, EXACT);
    if (flip(t)) {
        op.codes = output(t, "codes", AS_BYTES, NULL, op.rows * op.columns, EXACT);
        op.group_grid = output(t, "group_grid", AS_F32, NULL, 2 * group_count(&op), EXACT);
        if (op.grid.max_sub_scale)
            op.super_scales = output(t, "super_scales", AS_F32, NULL, 2 * op.rows * op.columns / OQ_SUPER_BLOCK, EXACT);
    }
    t->ops->fake_quant_forward(t->device, &op);
}

static void given_codes_backward(trial *t) {
    oq_fake_quant_op op = given_inputs(t);
    size_t count = op.rows * op.columns, group_size = smaller(oq_run_columns(&op.grid), op.columns);
    float *gradient = output(t, "d_temp_weight", AS_F32, noise(t, count, 1), count, EXACT);
    op.d_temp_weight = gradient;
    if (t->variant % 3)
        op.given.d_offset = t->variant % 3 == 1 ? gradient : output(t, "d_offset", AS_F32, NULL, count, EXACT);
    op.given.d_log_scale_factor =
        output(t, "d_log_scale_factor", AS_F32, NULL, group_count(&op), for_sum(group_size, 1));
    t->ops->fake_quant_backward(t->device, &op);
}

/* Eighths, so that sums are exact in any order and round the same way on every device. */
static float *eighths(trial *t, size_t count) {
    float *values = noise(t, count, 8);
    for (size_t i = 0; i < count; i++)
        values[i] = rintf(values[i]) / 8;
    return values;
}

static oq_fold_vector_op fold_vector_inputs(trial *t) {
    oq_fold_vector_op op = {.rows = IN_TURN(t, grids).rows, .columns = IN_TURN(t, grids).columns};
    describe(t, "%zu x %zu", op.rows, op.columns);
    op.round_to = ONE_OF(t, stored_types);
    op.base = input(t, "base", AS_F32, eighths(t, op.rows), op.rows);
    if (pick(t, 3)) {
        op.original_type = ONE_OF(t, stored_types);
        op.original =
            input(t, "original", (storage)op.original_type, eighths(t, op.rows * op.columns), op.rows * op.columns);
        op.shift_in = input(t, "shift_in", AS_F32, eighths(t, op.columns), op.columns);
    }
    if (flip(t))
        op.row_scale = input(t, "row_scale", AS_F32, between(t, op.rows, 0.5F, 1.5F), op.rows);
    if (flip(t))
        op.shift_out = input(t, "shift_out", AS_F32, eighths(t, op.rows), op.rows);
    reserve(t, (oq_extents){.rows = op.rows, .columns = op.columns});
    return op;
}

static void fold_vector_forward(trial *t) {
    oq_fold_vector_op op = fold_vector_inputs(t);
    op.stored_less = t->variant >= 2 * OQ_COUNT(grids) ? 1 : 0;
    op.y = output(t, "y", AS_F32, NULL, op.rows, EXACT);
    t->ops->fold_vector_forward(t->device, &op);
}

static void fold_vector_backward(trial *t) {
    oq_fold_vector_op op = fold_vector_inputs(t);
    op.y = input(t, "y", AS_F32, noise(t, op.rows, 1), op.rows);
    op.d_y = input(t, "d_y", AS_F32, noise(t, op.rows, 1), op.rows);
    if (pick(t, 3))
        op.d_log_row_scale = output(t, "d_log_row_scale", AS_F32, noise(t, op.rows, 1), op.rows, for_sum(1, 1));
    if (pick(t, 3))
        op.d_shift_out = output(t, "d_shift_out", AS_F32, noise(t, op.rows, 1), op.rows, for_sum(1, 1));
    if (op.shift_in && pick(t, 3))
        op.d_shift_in = output(t, "d_shift_in", AS_F32, noise(t, op.columns, 1), op.columns, for_sum(op.rows, 1));
    t->ops->fold_vector_backward(t->device, &op);
}

const op_case weight_cases[] = {
    {"fake_quant_forward", fake_quant_forward, PLAIN_VARIANTS + OTHER_VARIANTS},
    {"fold_without_rounding", fold_without_rounding, 3 * OQ_COUNT(grids)},
    {"fold_without_rounding_backward", fold_without_rounding_backward, 2 * OQ_COUNT(grids)},
    {"fake_quant_backward", fake_quant_backward, PLAIN_VARIANTS + OTHER_VARIANTS},
    {"given_codes_forward", given_codes_forward, PLAIN_GIVEN_VARIANTS + OTHER_VARIANTS},
    {"given_codes_backward", given_codes_backward, PLAIN_GIVEN_VARIANTS + OTHER_VARIANTS},
    {"fold_vector_forward", fold_vector_forward, 3 * OQ_COUNT(grids)},
    {"fold_vector_backward", fold_vector_backward, 3 * OQ_COUNT(grids)},
    {0},
};
