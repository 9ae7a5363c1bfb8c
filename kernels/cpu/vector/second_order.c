/* What the second-order start needs besides matrix products. */
#include "kernels/cpu/vector/simd.h"

static void reorder(oq_device *device, const oq_reorder_op *op) {
    (void)device;
    const uint32_t *order = op->order;
#pragma omp parallel for schedule(static) if (op->rows * op->columns >= OQ_CPU_PARALLEL_MIN)
    for (size_t i = 0; i < op->rows; i++) {
        const float *x = op->x;
        float *y = op->y + i * op->y_stride;
        size_t row = op->symmetric && order ? order[i] : i;
        for (size_t j = 0; j < op->columns; j++) {
            size_t column = order ? order[j] : j;
            y[j] = op->symmetric && column > row ? x[column * op->x_stride + row] : x[row * op->x_stride + column];
        }
    }
}

static float token_weight(const oq_weigh_op *op, size_t token) {
    vec energy = {0};
    for (size_t j = 0; j < op->size_width; j += LANES) {
        vec value = load(op->size + token * op->size_width + j, op->size_width - j);
        energy += value * value;
    }
    return op->unit / sqrtf((sum_of(energy) + OQ_LOSS_EPSILON) / (float)op->size_width);
}

static void weigh(oq_device *device, const oq_weigh_op *op) {
    (void)device;
#pragma omp parallel for schedule(static) if (op->tokens * op->width >= OQ_CPU_PARALLEL_MIN)
    for (size_t token = 0; token < op->tokens; token++) {
        const float *x = op->x, *minus = op->minus, weight = op->size ? token_weight(op, token) : 1;
        for (size_t i = token * op->width, end = i + op->width; i < end; i += LANES) {
            vec value = load(x + i, end - i);
            store((float *)op->y + i, end - i, (minus ? value - load(minus + i, end - i) : value) * weight);
        }
    }
}

#define CANDIDATE_VECTORS (OQ_CANDIDATES / OQ_LANES)

/* One row, with a candidate grid in each lane. */
typedef struct {
    vec step[CANDIDATE_VECTORS], zero[CANDIDATE_VECTORS], cost[CANDIDATE_VECTORS];
    vec target[OQ_PANEL_COLUMNS][CANDIDATE_VECTORS]; /* what each column is rounded from */
} trials;

INLINE void run_trials(const oq_round_panel_op *op, const float *wanted, trials *t, size_t vectors) {
    size_t columns = op->columns;
    float top = oq_grid_top(&op->grid);
    for (size_t v = 0; v < vectors; v++) {
        t->cost[v] = splat(0);
        for (size_t j = 0; j < columns; j++)
            t->target[j][v] = splat(wanted[j]);
    }
    for (size_t j = columns; j--;) {
        const float *feedback = op->feedback + j * columns;
        vec miss[CANDIDATE_VECTORS];
        for (size_t v = 0; v < vectors; v++) {
            vec code = round_even(clamp(t->target[j][v] / t->step[v] + t->zero[v], 0, top));
            vec rounded = (code - t->zero[v]) * t->step[v], error = t->target[j][v] - rounded;
            t->cost[v] += error * error * feedback[j];
            miss[v] = wanted[j] - rounded;
        }
        for (size_t i = j; i--;) /* the next column first, so that its rounding can start */
            for (size_t v = 0; v < vectors; v++)
                t->target[i][v] += miss[v] * feedback[i];
    }
}

static void write_trial(const oq_round_panel_op *op, size_t row, const trials *t, size_t best) {
    size_t v = best / LANES, lane = best % LANES, first = row * op->layer_columns;
    float step = t->step[v][lane], zero = t->zero[v][lane], top = oq_grid_top(&op->grid);
    float targets[OQ_PANEL_COLUMNS];
    uint8_t codes[OQ_PANEL_COLUMNS];
    for (size_t j = 0; j < op->columns; j++)
        targets[j] = t->target[j][v][lane];
    for (size_t j = 0; j < op->columns; j += LANES) {
        vec code = round_even(clamp(load(targets + j, op->columns - j) / step + zero, 0, top));
        store_codes(codes + j, op->columns - j, code);
        add_to(op->error + first + j, op->columns - j, (code - zero) * -step);
    }
    for (size_t j = 0; j < op->columns; j++)
        op->codes[first + op->order[j]] = codes[j];
}

static void round_row(const oq_round_panel_op *op, size_t row) {
    const float *wanted = op->wanted + row * op->columns;
    oq_group_grid *chosen = op->group_grid + row * oq_grid_groups(&op->grid, op->layer_columns) + op->group;
    oq_bounds extremes = extremes_of(wanted, op->columns);
    trials t;
    for (size_t i = 0; i < OQ_CANDIDATES; i++) {
        oq_group_grid fit =
            op->search ? oq_candidate_grid(&op->grid, oq_panel_units(op, row), extremes, (int)i) : *chosen;
        t.step[i / LANES][i % LANES] = fit.step;
        t.zero[i / LANES][i % LANES] = fit.zero;
    }
    size_t best = 0;
    if (op->search) {
        run_trials(op, wanted, &t, CANDIDATE_VECTORS);
        for (size_t i = 1; i < OQ_CANDIDATES; i++)
            best = t.cost[i / LANES][i % LANES] < t.cost[best / LANES][best % LANES] ? i : best;
        *chosen = (oq_group_grid){t.step[best / LANES][best % LANES], t.zero[best / LANES][best % LANES]};
    } else {
        run_trials(op, wanted, &t, 1);
    }
    write_trial(op, row, &t, best);
}

static void round_panel(oq_device *device, const oq_round_panel_op *op) {
    (void)device;
#pragma omp parallel for schedule(static)
    for (size_t row = 0; row < op->rows; row++)
        round_row(op, row);
}

void FOR_THIS_ISA(oq_cpu_install_second_order)(oq_backend *ops) {
    ops->reorder = reorder;
    ops->weigh = weigh;
    ops->round_panel = round_panel;
}
