/* Fold, clip and round in one pass over the weights, and the way back. A row stays in cache from start to end. */
#include "kernels/cpu/vector/straight_through.h"

static void fold_row(const oq_fake_quant_op *op, size_t row, float *restrict folded) {
    const size_t columns = op->columns;
    const oq_float_type type = op->original_type;
    const void *original = op->original;
    const float *column_scale = op->column_scale, row_scale = op->row_scale ? op->row_scale[row] : 1;
    for (size_t j = 0; j < columns; j += LANES) {
        vec w = load_stored(original, type, row * columns + j, columns - j);
        if (column_scale)
            w *= load(column_scale + j, columns - j);
        store(folded + j, columns - j, w * row_scale);
    }
}

/* Rounds a folded row to the originals' type, by way of `stored`. */
static void store_row(const oq_fake_quant_op *op, size_t row) {
    const oq_float_type type = op->original_type;
    size_t first = row * op->columns, end = first + op->columns;
    float *w = (float *)op->temp_weight;
    void *stored = op->stored;
    for (size_t i = first; i < end; i++)
        oq_store_float(stored, type, i, w[i]);
    for (size_t i = first; i < end; i += LANES)
        store(w + i, end - i, load_stored(stored, type, i, end - i));
}

INLINE size_t groups_per_row(const oq_fake_quant_op *op) {
    return op->grid.bits ? oq_grid_groups(&op->grid, op->columns) : 0;
}

INLINE oq_bounds clip_of(const oq_fake_quant_op *op, size_t group) {
    return op->clip ? (oq_bounds){op->clip[2 * group], op->clip[2 * group + 1]} : (oq_bounds){1, 1};
}

INLINE oq_bounds clipped(oq_bounds extremes, oq_bounds clip) {
    return (oq_bounds){extremes.high * clip.high, extremes.low * clip.low};
}

/* Plain grids get loops of their own, as each set of levels does. */
#define WITH_GRID(kind, function, ...)                                                                                 \
    ((kind) == OQ_PLAIN_GRID ? function(__VA_ARGS__, true, OQ_INTEGERS)                                                \
                             : WITH_LEVELS(oq_levels_of(kind), function, __VA_ARGS__, false))

INLINE oq_group_grid fit_range(const oq_grid *grid, oq_super_scales super_scales, oq_bounds range, bool is_plain) {
    return is_plain ? oq_fit_group(grid, range) : oq_fit_range(grid, super_scales, range);
}

/* Rounds a group in place. `first` is its place among the layer's weights. */
INLINE void round_to_integers(const oq_fake_quant_op *op, oq_group_grid fit, size_t first, size_t count, bool is_plain,
                              bool encode) {
    float *w = (float *)op->temp_weight + first, top = oq_grid_top(&op->grid);
    for (size_t i = 0; i < count; i += LANES) {
        vec in_steps = load(w + i, count - i) / fit.scale;
        vec place =
            round_even(is_plain ? clamp(in_steps, -fit.zero, top - fit.zero) : clamp(in_steps + fit.zero, 0, top));
        vec level = is_plain ? place : place - fit.zero;
        store(w + i, count - i, level * fit.scale);
        if (encode)
            store_codes(op->codes + first + i, count - i, is_plain ? place + fit.zero : place);
        if (encode && op->remainder)
            store(op->remainder + first + i, count - i, clamp(in_steps - level, -OQ_MAX_REMAINDER, OQ_MAX_REMAINDER));
    }
}

static oq_super_scales fit_super_block(const oq_grid *grid, const float *w) {
    oq_super_scales largest = {0, 0};
    for (size_t j = 0; j < OQ_SUPER_BLOCK; j += grid->group_size)
        largest = oq_widen_super_block(grid, largest, extremes_of(w + j, grid->group_size));
    return oq_super_scales_for(grid, largest);
}

INLINE bool starts_super_block(const oq_fake_quant_op *op, size_t column) {
    return op->grid.max_sub_scale && column % OQ_SUPER_BLOCK == 0;
}

INLINE void round_to_table(const oq_fake_quant_op *op, float scale, size_t first, size_t count, oq_level_set set) {
    float *w = (float *)op->temp_weight + first;
    for (size_t i = 0; op->codes && op->remainder && i < count; i++)
        op->remainder[first + i] = oq_table_remainder(set, w[i] / scale, oq_code_of_level(set, w[i] / scale));
    for (size_t i = 0; i < count; i += LANES) {
        vec level = nearest_levels(set, load(w + i, count - i) / scale);
        store(w + i, count - i, level * scale);
        if (op->codes)
            store_codes(op->codes + first + i, count - i, codes_of_levels(set, level));
    }
}

/* Rounds a folded row in place. */
INLINE void round_row(const oq_fake_quant_op *op, size_t row, bool is_plain, oq_level_set set) {
    size_t size = op->grid.group_size, groups = groups_per_row(op);
    oq_super_scales super_scales = {0, 0};
    for (size_t g = 0, group = row * groups; g < groups; g++, group++) {
        size_t first = row * op->columns + g * size, count = smaller(size, op->columns - g * size);
        const float *w = (const float *)op->temp_weight + first;
        if (!is_plain && starts_super_block(op, g * size))
            super_scales = fit_super_block(&op->grid, w);
        oq_group_grid fit =
            fit_range(&op->grid, super_scales, clipped(extremes_of(w, count), clip_of(op, group)), is_plain);
        if (set != OQ_INTEGERS)
            round_to_table(op, fit.scale, first, count, set);
        else if (op->codes)
            round_to_integers(op, fit, first, count, is_plain, true);
        else
            round_to_integers(op, fit, first, count, is_plain, false);
        if (op->codes)
            op->group_grid[group] = fit;
        if (op->codes && op->grid.max_sub_scale)
            op->super_scales[first / OQ_SUPER_BLOCK] = super_scales;
    }
}

static void fake_quant_forward(oq_device *device, const oq_fake_quant_op *op) {
    (void)device;
    if (op->given.codes) {
        FOR_THIS_ISA(oq_cpu_given_forward)(op);
        return;
    }
#pragma omp parallel for schedule(static) if (op->rows * op->columns >= OQ_CPU_PARALLEL_MIN)
    for (size_t row = 0; row < op->rows; row++) {
        fold_row(op, row, (float *)op->temp_weight + row * op->columns);
        if (op->stored)
            store_row(op, row);
        WITH_GRID(op->grid.kind, round_row, op, row);
    }
}

/* Writes the group's clipping gradients, and replaces each weight w by d_w * w, its share of the gradient of the
 * logarithms of its row and column scales. */
INLINE void group_backward(const oq_fake_quant_op *op, size_t group, float *w, const float *d_y, size_t count,
                           oq_super_scales super_scales, bool is_plain, oq_level_set set) {
    oq_bounds extremes = extremes_of(w, count), clip = clip_of(op, group), range = clipped(extremes, clip);
    oq_group_grid grid = fit_range(&op->grid, super_scales, range, is_plain);
    levels fit = is_plain             ? levels_of(&op->grid, grid, extremes)
                 : set == OQ_INTEGERS ? engine_levels(&op->grid, grid, extremes)
                                      : table_levels(set, grid, extremes);
    rounding_sums sums = rounding_sums_of(fit, w, d_y, count);
    oq_bounds d_range = oq_fit_range_backward(&op->grid, range, grid, sum_of(sums.d_scale), sum_of(sums.d_clipped));
    if (op->d_clip_logit) {
        op->d_clip_logit[2 * group] = d_range.high * range.high * (1 - clip.high);
        op->d_clip_logit[2 * group + 1] = d_range.low * range.low * (1 - clip.low);
    }
    if (!op->d_log_column_scale && !op->d_log_row_scale)
        return;
    oq_bounds d_tied = shared_among_ties(fit, &sums, clipped(d_range, clip));
    for (size_t i = 0; i < count; i += LANES) {
        vec value = load(w + i, count - i);
        store(w + i, count - i, unrounded_gradient(fit, d_tied, value, load(d_y + i, count - i)) * value);
    }
}

INLINE void row_backward(const oq_fake_quant_op *op, size_t row, float *w, const float *d_y, bool is_plain,
                         oq_level_set set) {
    size_t size = op->grid.group_size, groups = groups_per_row(op);
    oq_super_scales super_scales = {0, 0};
    for (size_t g = 0, j = 0; g < groups; g++, j += size) {
        if (!is_plain && starts_super_block(op, j))
            super_scales = fit_super_block(&op->grid, w + j);
        group_backward(op, row * groups + g, w + j, d_y + j, smaller(size, op->columns - j), super_scales, is_plain,
                       set);
    }
}

static void fake_quant_backward(oq_device *device, const oq_fake_quant_op *op) {
    if (op->given.codes) {
        FOR_THIS_ISA(oq_cpu_given_backward)(op);
        return;
    }
    size_t columns = op->columns;
#pragma omp parallel if (op->rows * columns >= OQ_CPU_PARALLEL_MIN)
    {
        float *column_sums = oq_cpu_scratch(device, 2 * columns), *w = column_sums + columns;
        memset(column_sums, 0, columns * sizeof(float));
#pragma omp for schedule(static)
        for (size_t row = 0; row < op->rows; row++) {
            const float *d_y = op->d_temp_weight + row * columns;
            fold_row(op, row, w);
            WITH_GRID(op->grid.kind, row_backward, op, row, w, d_y);
            for (size_t j = 0; op->grid.bits == 0 && j < columns; j += LANES)
                store(w + j, columns - j, load(d_y + j, columns - j) * load(w + j, columns - j));
            vec row_sum = {0};
            for (size_t j = 0; (op->d_log_column_scale || op->d_log_row_scale) && j < columns; j += LANES) {
                vec share = load(w + j, columns - j);
                row_sum += share;
                add_to(column_sums + j, columns - j, share);
            }
            if (op->d_log_row_scale)
                op->d_log_row_scale[row] += sum_of(row_sum);
        }
        if (op->d_log_column_scale)
            oq_cpu_add_shares(device, 2 * columns, 0, columns, op->d_log_column_scale);
    }
}

static void fold_vector_forward(oq_device *device, const oq_fold_vector_op *op) {
    (void)device;
    size_t columns = op->shift_in ? op->columns : 0;
#pragma omp parallel for schedule(static) if (op->rows * columns >= OQ_CPU_PARALLEL_MIN)
    for (size_t row = 0; row < op->rows; row++) {
        vec shifted = {0};
        for (size_t j = 0; j < columns; j += LANES)
            shifted += load_stored(op->original, op->original_type, row * columns + j, columns - j) *
                       load(op->shift_in + j, columns - j);
        float value = op->base[row] + sum_of(shifted) - (op->shift_out ? op->shift_out[row] : 0);
        value = op->row_scale ? value * op->row_scale[row] : value;
        op->y[row] = oq_round_to(op->round_to, value - op->stored_less) + op->stored_less;
    }
}

static void fold_vector_backward(oq_device *device, const oq_fold_vector_op *op) {
    size_t columns = op->d_shift_in ? op->columns : 0;
#pragma omp parallel if (op->rows * columns >= OQ_CPU_PARALLEL_MIN)
    {
        float *column_sums = oq_cpu_scratch(device, columns);
        memset(column_sums, 0, columns * sizeof(float));
#pragma omp for schedule(static)
        for (size_t row = 0; row < op->rows; row++) {
            float d_unscaled = op->row_scale ? op->d_y[row] * op->row_scale[row] : op->d_y[row];
            if (op->d_log_row_scale)
                op->d_log_row_scale[row] += op->d_y[row] * op->y[row];
            if (op->d_shift_out)
                op->d_shift_out[row] -= d_unscaled;
            for (size_t j = 0; j < columns; j += LANES)
                add_to(column_sums + j, columns - j,
                       d_unscaled * load_stored(op->original, op->original_type, row * columns + j, columns - j));
        }
        oq_cpu_add_shares(device, columns, 0, columns, op->d_shift_in);
    }
}

void FOR_THIS_ISA(oq_cpu_install_fake_quant)(oq_backend *ops) {
    ops->fake_quant_forward = fake_quant_forward;
    ops->fake_quant_backward = fake_quant_backward;
    ops->fold_vector_forward = fold_vector_forward;
    ops->fold_vector_backward = fold_vector_backward;
}
