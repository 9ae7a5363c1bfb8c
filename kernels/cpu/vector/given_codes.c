/* The fake-quant op on codes that are already chosen, as learned rounding moves them. */
#include "kernels/cpu/vector/simd.h"

INLINE oq_group_grid adjusted_grid(const oq_fake_quant_op *op, size_t group) {
    oq_group_grid fit = op->given.group_grid[group];
    if (op->given.scale_factor)
        fit.scale = oq_stored_scale(&op->grid, fit.scale * op->given.scale_factor[group]);
    return fit;
}

INLINE vec adjusted_codes(const oq_given_codes *given, float top, size_t index, size_t left) {
    vec codes = load_codes(given->codes + index, left);
    return given->offset ? round_even(clamp(codes + load(given->offset + index, left), 0, top)) : codes;
}

void FOR_THIS_ISA(oq_cpu_given_forward)(const oq_fake_quant_op *op) {
    size_t columns = op->columns, size = op->grid.group_size, groups = oq_grid_groups(&op->grid, columns);
#pragma omp parallel for schedule(static) if (op->rows * columns >= OQ_CPU_PARALLEL_MIN)
    for (size_t row = 0; row < op->rows; row++) {
        const oq_given_codes given = op->given;
        float *temp_weight = (float *)op->temp_weight, top = oq_grid_top(&op->grid);
        uint8_t *new_codes = op->codes;
        for (size_t g = 0; g < groups; g++) {
            oq_group_grid fit = adjusted_grid(op, row * groups + g);
            size_t end = row * columns + smaller((g + 1) * size, columns);
            for (size_t i = row * columns + g * size; i < end; i += LANES) {
                vec codes = adjusted_codes(&given, top, i, end - i);
                store(temp_weight + i, end - i, (codes - fit.zero) * fit.scale);
                if (new_codes)
                    store_codes(new_codes + i, end - i, codes);
            }
            if (new_codes)
                op->group_grid[row * groups + g] = fit;
        }
    }
}

void FOR_THIS_ISA(oq_cpu_given_backward)(const oq_fake_quant_op *op) {
    size_t columns = op->columns, size = op->grid.group_size, groups = oq_grid_groups(&op->grid, columns);
#pragma omp parallel for schedule(static) if (op->rows * columns >= OQ_CPU_PARALLEL_MIN)
    for (size_t row = 0; row < op->rows; row++) {
        const oq_given_codes given = op->given;
        const float *d_temp_weight = op->d_temp_weight, top = oq_grid_top(&op->grid);
        for (size_t g = 0; g < groups; g++) {
            oq_group_grid fit = adjusted_grid(op, row * groups + g);
            size_t end = row * columns + smaller((g + 1) * size, columns);
            vec d_log_scale = {0};
            for (size_t i = row * columns + g * size; i < end; i += LANES) {
                vec d_code = load(d_temp_weight + i, end - i) * fit.scale;
                d_log_scale += d_code * (adjusted_codes(&given, top, i, end - i) - fit.zero);
                if (given.d_offset)
                    store(given.d_offset + i, end - i, d_code);
            }
            given.d_log_scale_factor[row * groups + g] = sum_of(d_log_scale);
        }
    }
}
