/* The fake-quant op on codes that are already chosen, as learned rounding moves them. */
#include "kernels/cpu/vector/tables.h"

INLINE vec adjusted_codes(const oq_given_codes *given, float top, size_t index, size_t left) {
    vec codes = load_codes(given->codes + index, left);
    return given->offset ? round_even(clamp(codes + load(given->offset + index, left), 0, top)) : codes;
}

INLINE vec levels_at(oq_level_set set, oq_group_grid fit, vec codes) {
    return set == OQ_INTEGERS ? codes - fit.zero : levels_of_codes(set, codes);
}

INLINE void row_forward(const oq_fake_quant_op *op, size_t row, oq_level_set set) {
    size_t columns = op->columns, size = op->grid.group_size, groups = oq_grid_groups(&op->grid, columns);
    const oq_given_codes given = op->given;
    float *temp_weight = (float *)op->temp_weight, top = oq_last_code(&op->grid);
    uint8_t *new_codes = op->codes;
    for (size_t g = 0; g < groups; g++) {
        oq_group_grid fit = oq_given_grid(op, row * groups + g);
        size_t end = row * columns + smaller((g + 1) * size, columns);
        for (size_t i = row * columns + g * size; i < end; i += LANES) {
            vec codes = adjusted_codes(&given, top, i, end - i);
            store(temp_weight + i, end - i, levels_at(set, fit, codes) * fit.scale);
            if (new_codes)
                store_codes(new_codes + i, end - i, codes);
        }
        if (new_codes)
            oq_write_given_grid(op, row * groups + g, fit);
    }
}

void FOR_THIS_ISA(oq_cpu_given_forward)(const oq_fake_quant_op *op) {
    oq_level_set set = oq_levels_of(op->grid.kind);
#pragma omp parallel for schedule(static) if (op->rows * op->columns >= OQ_CPU_PARALLEL_MIN)
    for (size_t row = 0; row < op->rows; row++)
        WITH_LEVELS(set, row_forward, op, row);
}

static void gather_super_blocks(float *gradients, size_t groups, size_t in_run) {
    for (size_t first = 0; first < groups; first += in_run)
        for (size_t g = first + 1; g < first + in_run; g++) {
            gradients[first] += gradients[g];
            gradients[g] = 0;
        }
}

INLINE void row_backward(const oq_fake_quant_op *op, size_t row, oq_level_set set) {
    size_t columns = op->columns, size = op->grid.group_size, groups = oq_grid_groups(&op->grid, columns);
    const oq_given_codes given = op->given;
    const float *d_temp_weight = op->d_temp_weight, top = oq_last_code(&op->grid);
    for (size_t g = 0; g < groups; g++) {
        oq_group_grid fit = oq_given_grid(op, row * groups + g);
        size_t end = row * columns + smaller((g + 1) * size, columns);
        vec d_log_scale = {0};
        for (size_t i = row * columns + g * size; i < end; i += LANES) {
            vec d_level = load(d_temp_weight + i, end - i) * fit.scale;
            d_log_scale += d_level * levels_at(set, fit, adjusted_codes(&given, top, i, end - i));
            if (given.d_offset)
                store(given.d_offset + i, end - i, set == OQ_INTEGERS ? d_level : d_level * oq_mean_gap(set));
        }
        given.d_log_scale_factor[row * groups + g] = sum_of(d_log_scale);
    }
    if (op->grid.max_sub_scale)
        gather_super_blocks(given.d_log_scale_factor + row * groups, groups, oq_groups_in_run(&op->grid));
}

void FOR_THIS_ISA(oq_cpu_given_backward)(const oq_fake_quant_op *op) {
    oq_level_set set = oq_levels_of(op->grid.kind);
#pragma omp parallel for schedule(static) if (op->rows * op->columns >= OQ_CPU_PARALLEL_MIN)
    for (size_t row = 0; row < op->rows; row++)
        WITH_LEVELS(set, row_backward, op, row);
}
