/* Folding and quantization. Whatever decides a code is computed in float, since codes must match exactly. */
#include "tests/kernels/reference.h"

static float folded(const oq_fake_quant_op *op, size_t row, size_t column) {
    float w = oq_load_float(op->original, op->original_type, row * op->columns + column);
    w *= op->column_scale ? op->column_scale[column] : 1;
    return w * (op->row_scale ? op->row_scale[row] : 1);
}

typedef struct {
    size_t index, row, start, end;
    float largest, smallest; /* of the weights and zero */
    float clip_high, clip_low, high, low;
    float top, raw_scale, scale, zero;
    oq_level_set set;
    bool is_shifted; /* the zero point is added before rounding */
    oq_super_scales super_scales;
} group;

static size_t groups_per_row(const oq_fake_quant_op *op) {
    return op->columns / op->grid.group_size + (op->columns % op->grid.group_size != 0);
}

static group range_at(const oq_fake_quant_op *op, size_t index) {
    group g = {.set = oq_levels_of(op->grid.kind), .index = index, .row = index / groups_per_row(op)};
    g.start = index % groups_per_row(op) * op->grid.group_size;
    for (g.end = g.start; g.end < op->columns && g.end - g.start < op->grid.group_size; g.end++) {
        g.largest = fmaxf(g.largest, folded(op, g.row, g.end));
        g.smallest = fminf(g.smallest, folded(op, g.row, g.end));
    }
    g.clip_high = op->clip ? op->clip[2 * index] : 1;
    g.clip_low = op->clip ? op->clip[2 * index + 1] : 1;
    g.high = g.clip_high * g.largest;
    g.low = g.clip_low * g.smallest;
    return g;
}

/* How these grids store their scales is tested in test_levels.c and test_numbers.c. */
static group on_other_grid(const oq_fake_quant_op *op, group g) {
    float weights[256];
    oq_group_grid fits[16];
    for (size_t j = 0; op->grid.max_sub_scale && j < 256; j++)
        weights[j] = folded(op, g.row, g.start / 256 * 256 + j);
    if (op->grid.max_sub_scale)
        g.super_scales = oq_fit_run(&op->grid, weights, fits);
    oq_group_grid fit = oq_fit_range(&op->grid, g.super_scales, (oq_bounds){g.high, g.low});
    g.scale = fit.scale;
    g.zero = fit.zero;
    g.is_shifted = true;
    return g;
}

static group group_at(const oq_fake_quant_op *op, size_t index) {
    group g = range_at(op, index);
    g.top = ldexpf(1, op->grid.bits) - 1;
    if (op->grid.kind != OQ_PLAIN_GRID)
        return on_other_grid(op, g);
    g.raw_scale = (op->grid.symmetric ? 2 * fmaxf(g.high, -g.low) : g.high - g.low) / g.top;
    g.scale = reference_round(op->grid.scale_type, fminf(fmaxf(g.raw_scale, OQ_MIN_SCALE), OQ_MAX_SCALE));
    g.zero = op->grid.symmetric ? ldexpf(1, op->grid.bits - 1) : fminf(nearbyintf(-g.low / g.scale), g.top);
    return g;
}

static float unclamped_code(const group *g, float w) {
    return g->is_shifted ? nearbyintf(w / g->scale + g->zero) : nearbyintf(w / g->scale) + g->zero;
}

static float code_of(const group *g, float w) {
    return g->set == OQ_INTEGERS ? fminf(fmaxf(unclamped_code(g, w), 0), g->top) : reference_code(g->set, w / g->scale);
}

static bool is_inside(const group *g, float w) {
    return g->set == OQ_INTEGERS ? code_of(g, w) == unclamped_code(g, w) : reference_is_inside(g->set, w / g->scale);
}

static float level_of(const oq_fake_quant_op *op, float code, float zero) {
    return oq_is_table(op->grid.kind) ? reference_level(oq_levels_of(op->grid.kind), code) : code - zero;
}

/* Toward the side that `miss` is on, or inward from an end. */
static float gap_at(const oq_fake_quant_op *op, float code, float miss) {
    bool is_below = code == oq_last_code(&op->grid) || (miss < 0 && code > 0);
    return fabsf(level_of(op, is_below ? code - 1 : code + 1, 0) - level_of(op, code, 0));
}

static size_t group_of(const oq_fake_quant_op *op, size_t weight) {
    return weight / op->columns * groups_per_row(op) + weight % op->columns / op->grid.group_size;
}

/* The group whose factor a weight takes. */
static size_t leader_of(const oq_fake_quant_op *op, size_t weight) {
    return group_of(op, op->grid.max_sub_scale ? weight / 256 * 256 : weight);
}

static float stored_product(const oq_fake_quant_op *op, float size, size_t weight, float least) {
    size *= op->given.scale_factor[leader_of(op, weight)];
    return reference_round(op->grid.scale_type, fminf(fmaxf(size, least), OQ_MAX_SCALE));
}

static oq_super_scales given_super_scales(const oq_fake_quant_op *op, size_t weight) {
    oq_super_scales was = op->given.super_scales[weight / 256];
    return op->given.scale_factor ? (oq_super_scales){stored_product(op, was.scale, weight, OQ_MIN_SUPER_SCALE),
                                                      stored_product(op, was.offset, weight, OQ_MIN_SUPER_SCALE)}
                                  : was;
}

static oq_group_grid given_grid(const oq_fake_quant_op *op, size_t weight) {
    oq_group_grid fit = op->given.group_grid[group_of(op, weight)];
    if (!op->given.scale_factor)
        return fit;
    float size = stored_product(op, fabsf(fit.scale), weight, OQ_MIN_SCALE);
    float offset = stored_product(op, fit.zero * fit.scale, weight, 0);
    if (op->grid.max_sub_scale) {
        oq_super_scales was = op->given.super_scales[weight / 256], now = given_super_scales(op, weight);
        size = nearbyintf(fabsf(fit.scale) / was.scale) * now.scale;
        offset = nearbyintf(fit.zero * fit.scale / was.offset) * now.offset;
    }
    return (oq_group_grid){fit.scale < 0 ? -size : size, op->grid.kind == OQ_OFFSET_GRID ? offset / size : fit.zero};
}

static float given_code(const oq_fake_quant_op *op, size_t weight) {
    float moved = (float)op->given.codes[weight] + (op->given.offset ? op->given.offset[weight] : 0);
    return fminf(fmaxf(nearbyintf(moved), 0), oq_last_code(&op->grid));
}

static void given_forward(const oq_fake_quant_op *op) {
    for (size_t i = 0; i < op->rows * op->columns; i++) {
        oq_group_grid fit = given_grid(op, i);
        ((float *)op->temp_weight)[i] = level_of(op, given_code(op, i), fit.zero) * fit.scale;
        if (op->codes) {
            op->codes[i] = (uint8_t)given_code(op, i);
            op->group_grid[group_of(op, i)] = fit;
        }
        if (op->super_scales)
            op->super_scales[i / 256] = given_super_scales(op, i);
    }
}

static void given_backward(const oq_fake_quant_op *op) {
    double sum = 0;
    float top = oq_last_code(&op->grid), mean_gap = (level_of(op, top, 0) - level_of(op, 0, 0)) / top;
    for (size_t i = 0; i < op->rows * op->columns; i++) {
        oq_group_grid fit = given_grid(op, i);
        sum = i % op->columns % oq_run_columns(&op->grid) ? sum : 0;
        sum += (double)op->d_temp_weight[i] * fit.scale * level_of(op, given_code(op, i), fit.zero);
        op->given.d_log_scale_factor[group_of(op, i)] = 0;
        op->given.d_log_scale_factor[leader_of(op, i)] = (float)sum;
        if (op->given.d_offset)
            op->given.d_offset[i] = op->d_temp_weight[i] * fit.scale * mean_gap;
    }
}

static void fake_quant_forward(oq_device *device, const oq_fake_quant_op *op) {
    (void)device;
    if (op->given.codes) {
        given_forward(op);
        return;
    }
    float *y = (float *)op->temp_weight;
    if (op->grid.bits == 0) {
        for (size_t i = 0; i < op->rows * op->columns; i++) {
            y[i] =
                reference_round(op->stored ? op->original_type : OQ_F32, folded(op, i / op->columns, i % op->columns));
            if (op->stored)
                oq_store_float(op->stored, op->original_type, i, y[i]);
        }
        return;
    }
    for (size_t index = 0; index < op->rows * groups_per_row(op); index++) {
        group g = group_at(op, index);
        for (size_t j = g.start; j < g.end; j++) {
            float code = code_of(&g, folded(op, g.row, j));
            float level = level_of(op, code, g.zero), miss = folded(op, g.row, j) / g.scale - level;
            y[g.row * op->columns + j] = level * g.scale;
            if (op->codes)
                op->codes[g.row * op->columns + j] = (uint8_t)code;
            if (op->remainder)
                op->remainder[g.row * op->columns + j] = fminf(fmaxf(miss / gap_at(op, code, miss), -0.49F), 0.49F);
        }
        if (op->codes)
            op->group_grid[index] = (oq_group_grid){g.scale, g.zero};
        if (op->super_scales)
            op->super_scales[index * op->grid.group_size / 256] = g.super_scales;
    }
}

typedef struct {
    double d_high, d_low;
    int ties_high, ties_low;
} range_gradient;

static range_gradient range_gradient_of(const oq_fake_quant_op *op, const group *g) {
    range_gradient r = {0};
    double scale = g->scale, d_scale = 0, d_zero = 0;
    for (size_t j = g->start; j < g->end; j++) {
        float w = folded(op, g->row, j), code = code_of(g, w);
        double gradient = op->d_temp_weight[g->row * op->columns + j], inside = is_inside(g, w);
        d_scale += gradient * (level_of(op, code, g->zero) - inside * w / scale);
        d_zero -= scale * gradient * (1 - inside);
        r.ties_high += w == g->largest;
        r.ties_low += w == g->smallest;
    }
    if (g->set != OQ_INTEGERS) {
        oq_bounds slopes = reference_scale_slopes(op->grid.kind, (oq_bounds){g->high, g->low});
        r.d_high = slopes.high * d_scale;
        r.d_low = slopes.low * d_scale;
        return r;
    }
    if (op->grid.kind == OQ_MIRRORED_GRID) {
        double half = g->zero, for_high = scale < 0 ? -half : half - 1, for_low = scale < 0 ? half - 1 : -half;
        float by_high = fabsf(g->high / (float)for_high), by_low = fabsf(g->low / (float)for_low);
        double share = by_high == by_low ? 0.5 : by_high > by_low;
        r.d_high = share * d_scale / for_high;
        r.d_low = (1 - share) * d_scale / for_low;
        return r;
    }
    if (op->grid.kind == OQ_OFFSET_GRID) { /* zero = offset / scale, and the offset is -low */
        r.d_high = (d_scale - d_zero * g->zero / scale) / g->top;
        r.d_low = -r.d_high - d_zero / scale;
        return r;
    }
    if (!op->grid.symmetric)
        d_scale += d_zero * g->low / (scale * scale);
    if (g->raw_scale < OQ_MIN_SCALE || g->raw_scale > OQ_MAX_SCALE)
        d_scale = 0;
    if (op->grid.symmetric) {
        double high_share = g->high == -g->low ? 0.5 : g->high > -g->low;
        r.d_high = high_share * 2 * d_scale / g->top;
        r.d_low = -(1 - high_share) * 2 * d_scale / g->top;
    } else {
        r.d_high = d_scale / g->top;
        r.d_low = -d_scale / g->top - d_zero / scale;
    }
    return r;
}

static void unrounded_backward(const oq_fake_quant_op *op) {
    for (size_t row = 0; op->d_log_row_scale && row < op->rows; row++) {
        double sum = 0;
        for (size_t j = 0; j < op->columns; j++)
            sum += (double)op->d_temp_weight[row * op->columns + j] * folded(op, row, j);
        op->d_log_row_scale[row] += (float)sum;
    }
    for (size_t j = 0; op->d_log_column_scale && j < op->columns; j++) {
        double sum = 0;
        for (size_t row = 0; row < op->rows; row++)
            sum += (double)op->d_temp_weight[row * op->columns + j] * folded(op, row, j);
        op->d_log_column_scale[j] += (float)sum;
    }
}

static void fake_quant_backward(oq_device *device, const oq_fake_quant_op *op) {
    if (op->given.codes) {
        given_backward(op);
        return;
    }
    if (op->grid.bits == 0) {
        unrounded_backward(op);
        return;
    }
    double *column_sums = device->workspace, row_sum = 0;
    for (size_t j = 0; j < op->columns; j++)
        column_sums[j] = 0;
    for (size_t index = 0; index < op->rows * groups_per_row(op); index++) {
        group g = group_at(op, index);
        range_gradient r = range_gradient_of(op, &g);
        if (op->d_clip_logit) {
            op->d_clip_logit[2 * index] = (float)(r.d_high * g.largest * g.clip_high * (1 - g.clip_high));
            op->d_clip_logit[2 * index + 1] = (float)(r.d_low * g.smallest * g.clip_low * (1 - g.clip_low));
        }
        if (g.start == 0)
            row_sum = 0;
        for (size_t j = g.start; j < g.end; j++) {
            float w = folded(op, g.row, j);
            double d_w = is_inside(&g, w) ? op->d_temp_weight[g.row * op->columns + j] : 0;
            if (w == g.largest)
                d_w += g.clip_high * r.d_high / r.ties_high;
            if (w == g.smallest)
                d_w += g.clip_low * r.d_low / r.ties_low;
            column_sums[j] += d_w * w;
            row_sum += d_w * w;
        }
        if (g.end == op->columns && op->d_log_row_scale)
            op->d_log_row_scale[g.row] += (float)row_sum;
    }
    for (size_t j = 0; op->d_log_column_scale && j < op->columns; j++)
        op->d_log_column_scale[j] += (float)column_sums[j];
}

static double original_at(const oq_fold_vector_op *op, size_t row, size_t column) {
    return oq_load_float(op->original, op->original_type, row * op->columns + column);
}

static double scale_at(const oq_fold_vector_op *op, size_t row) {
    return op->row_scale ? op->row_scale[row] : 1;
}

static void fold_vector_forward(oq_device *device, const oq_fold_vector_op *op) {
    (void)device;
    for (size_t row = 0; row < op->rows; row++) {
        double sum = op->base[row];
        for (size_t j = 0; op->shift_in && j < op->columns; j++)
            sum += original_at(op, row, j) * op->shift_in[j];
        if (op->shift_out)
            sum -= op->shift_out[row];
        op->y[row] =
            reference_round(op->round_to, (float)(scale_at(op, row) * sum) - op->stored_less) + op->stored_less;
    }
}

static void fold_vector_backward(oq_device *device, const oq_fold_vector_op *op) {
    (void)device;
    for (size_t row = 0; row < op->rows; row++) {
        if (op->d_log_row_scale)
            op->d_log_row_scale[row] += op->d_y[row] * op->y[row];
        if (op->d_shift_out)
            op->d_shift_out[row] -= (float)(op->d_y[row] * scale_at(op, row));
    }
    for (size_t j = 0; op->d_shift_in && j < op->columns; j++) {
        double sum = 0;
        for (size_t row = 0; row < op->rows; row++)
            sum += op->d_y[row] * scale_at(op, row) * original_at(op, row, j);
        op->d_shift_in[j] += (float)sum;
    }
}

void reference_install_weights(oq_backend *ops) {
    ops->fake_quant_forward = fake_quant_forward;
    ops->fake_quant_backward = fake_quant_backward;
    ops->fold_vector_forward = fold_vector_forward;
    ops->fold_vector_backward = fold_vector_backward;
}
