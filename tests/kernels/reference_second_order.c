/* The ops of the second-order start. Whatever decides a code is computed in float, since codes must match exactly.
 * Only products come in batches here; tests/calibrate/test_gptq_solver.c compares the others' with single calls. */
#include "tests/kernels/reference.h"

static double entry(oq_matrix m, size_t row, size_t column) {
    return ((const float *)m.data)[m.transposed ? column * m.stride + row : row * m.stride + column];
}

static void product(oq_device *device, const oq_product_op *op) {
    (void)device;
    const uint32_t *starts = op->experts.starts;
    for (size_t n = 0; n == 0 || n < op->batch.count + op->experts.count; n++) {
        oq_matrix a = op->a, b = op->b;
        a.data = (const char *)a.data + n * op->batch.bytes;
        b.data = (const char *)b.data + n * op->batch.bytes;
        float *all = op->y + n * (starts ? op->rows * op->y_stride : op->batch.bytes / sizeof(float));
        for (size_t i = 0; i < op->rows * op->columns; i++) {
            double sum = 0;
            for (size_t k = starts ? starts[n] : 0; k < (starts ? starts[n + 1] : op->inner); k++)
                sum += entry(a, i / op->columns, k) * entry(b, k, i % op->columns);
            float *y = all + i / op->columns * op->y_stride + i % op->columns;
            *y = (float)(op->scale * sum + (op->add ? *y : 0));
        }
    }
}

static void reorder(oq_device *device, const oq_reorder_op *op) {
    (void)device;
    for (size_t i = 0; i < op->rows; i++)
        for (size_t j = 0; j < op->columns; j++) {
            size_t row = op->order && op->symmetric ? op->order[i] : i, column = op->order ? op->order[j] : j;
            oq_matrix x = {op->x, op->x_stride, op->symmetric && row < column};
            float value = (float)entry(x, row, column), *y = &op->y[i * op->y_stride + j];
            *y = op->factors ? *y + value * op->factors[j] : value;
        }
}

/* By elimination, which leaves L's columns divided by their pivots, and applied to the identity gives their inverse. */
static void factor_tile(oq_device *device, const oq_factor_tile_op *op) {
    (void)device;
    size_t n = op->width;
    double *a = op->scratch, *inverse = a + n * n;
    for (size_t i = 0; i < n * n; i++) {
        size_t row = i / n, column = i % n;
        a[i] = row == column ? (double)op->tile[i] + op->dampings[row] : op->tile[row > column ? i : column * n + row];
        inverse[i] = row == column;
        op->feedback[i] = 0;
    }
    for (size_t j = 0; j < n; j++) {
        op->feedback[j * n + j] = (float)a[j * n + j];
        for (size_t i = j + 1; i < n; i++) {
            double share = a[i * n + j] / a[j * n + j];
            op->feedback[i * n + j] = (float)share;
            for (size_t k = 0; k < n; k++) {
                a[i * n + k] -= share * a[j * n + k];
                inverse[i * n + k] -= share * inverse[j * n + k];
            }
        }
        for (size_t k = 0; k < n; k++)
            op->inverse[j * n + k] = (float)(inverse[j * n + k] / sqrt(a[j * n + j]));
    }
}

static void weigh(oq_device *device, const oq_weigh_op *op) {
    (void)device;
    const float *x = op->x, *minus = op->minus;
    for (size_t t = 0; t < op->tokens; t++) {
        double weight = op->sizes[0] ? op->unit : 1;
        for (size_t k = 0; k < OQ_MAX_SIZES && op->sizes[k]; k++) {
            double energy = OQ_LOSS_EPSILON;
            for (size_t j = 0; j < op->size_width; j++)
                energy += pow(op->sizes[k][t * op->size_width + j], 2);
            weight *= sqrt((double)op->size_width / energy);
        }
        for (size_t i = t * op->width; i < (t + 1) * op->width; i++)
            ((float *)op->y)[i] = (float)(((double)x[i] - (minus ? minus[i] : 0)) * weight *
                                          (op->factors ? op->factors[i % op->width] : 1));
    }
}

typedef struct {
    oq_group_grid fit;
    float cost, codes[OQ_PANEL_COLUMNS], levels[OQ_PANEL_COLUMNS];
} attempt;

static float nearest_code(const oq_grid *grid, oq_group_grid fit, float weight) {
    if (oq_is_table(grid->kind))
        return reference_code(oq_levels_of(grid->kind), weight / fit.scale);
    return fminf(fmaxf(nearbyintf(weight / fit.scale + fit.zero), 0), ldexpf(1, grid->bits) - 1);
}

static attempt round_on(const oq_round_panel_op *op, const float *wanted, oq_group_grid fit) {
    attempt a = {.fit = fit};
    for (size_t i = op->columns; i--;) {
        float target = wanted[i];
        for (size_t j = op->columns - 1; j > i; j--)
            target += (wanted[j] - a.levels[j] * fit.scale) * op->feedback[j * op->columns + i];

        a.codes[i] = nearest_code(&op->grid, fit, target);
        a.levels[i] = oq_is_table(op->grid.kind) ? reference_level(oq_levels_of(op->grid.kind), a.codes[i])
                                                 : a.codes[i] - fit.zero;
        float error = target - a.levels[i] * fit.scale;
        a.cost += error * error * op->feedback[i * op->columns + i];
    }
    return a;
}

/* The candidates themselves are tested in test_numbers.c. */
static attempt search(const oq_round_panel_op *op, size_t row, const float *wanted) {
    const oq_super_scales *super_scales =
        op->grid.max_sub_scale ? op->super_scales + row * (op->layer_columns / 256) + op->order[0] / 256 : NULL;
    oq_bounds extremes = {0, 0};
    for (size_t j = 0; j < op->columns; j++)
        extremes = (oq_bounds){fmaxf(extremes.high, wanted[j]), fminf(extremes.low, wanted[j])};
    attempt best = round_on(op, wanted, oq_candidate_grid(&op->grid, super_scales, extremes, 0));
    for (int i = 1; i < OQ_CANDIDATES; i++) {
        attempt other = round_on(op, wanted, oq_candidate_grid(&op->grid, super_scales, extremes, i));
        best = other.cost < best.cost ? other : best;
    }
    return best;
}

static void round_panel(oq_device *device, const oq_round_panel_op *op) {
    (void)device;
    for (size_t row = 0; row < op->rows; row++) {
        oq_group_grid *fit =
            &op->group_grid[row * oq_grid_groups(&op->grid, op->layer_columns) + op->order[0] / op->grid.group_size];
        const float *wanted = op->wanted + row * op->columns;
        attempt a = op->search ? search(op, row, wanted) : round_on(op, wanted, *fit);
        *fit = a.fit;
        for (size_t j = 0, first = row * op->layer_columns; j < op->columns; j++) {
            op->codes[first + op->order[j]] = (uint8_t)a.codes[j];
            op->error[first + j] -= a.levels[j] * fit->scale;
        }
    }
}

void reference_install_second_order(oq_backend *ops) {
    ops->product = product;
    ops->reorder = reorder;
    ops->weigh = weigh;
    ops->factor_tile = factor_tile;
    ops->round_panel = round_panel;
}
