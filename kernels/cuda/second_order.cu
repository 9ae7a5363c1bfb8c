/* What the second-order start needs. */
#include "kernels/cuda/gemm.cuh"
#include "kernels/cuda/quantizer.cuh"
#include "kernels/cuda/reduce.cuh"

namespace oq {
namespace {

oq_float_type input_type(const oq_device *device, bool of_operands) {
    return of_operands ? device->compute_type : OQ_F32;
}

void multiply(oq_device *base, const oq_product_op *op) {
    oq_float_type type = input_type(base, op->of_operands);
    gemm(cuda(base), {"gemm product", op->rows, op->columns, op->inner, 1, op->scale, op->add},
         {op->a.data, type, op->a.stride, 0, op->a.transposed}, {op->b.data, type, op->b.stride, 0, op->b.transposed},
         {op->y, OQ_F32, op->y_stride});
}

template <class T> KERNEL reorder_kernel(oq_reorder_op op) {
    size_t i = block_index(), row = op.symmetric && op.order ? op.order[i] : i;
    for (size_t j = threadIdx.x; j < op.columns; j += blockDim.x) {
        size_t column = op.order ? op.order[j] : j;
        size_t index = op.symmetric && column > row ? column * op.x_stride + row : row * op.x_stride + column;
        op.y[i * op.y_stride + j] = widen(as<T>(op.x)[index]);
    }
}

void reorder(oq_device *base, const oq_reorder_op *op) {
    with_type(input_type(base, op->of_operands), [&](auto input) {
        launch(cuda(base), "reorder", reorder_kernel<decltype(input)>, per_row(op->rows, op->columns * CHUNK), *op);
    });
}

DEVICE float token_weight(const oq_weigh_op &op) {
    float energy = 0;
    for (size_t j = first_chunk(); j < op.size_width; j += chunk_stride()) {
        chunk value = load(op.size + block_index() * op.size_width + j, op.size_width - j);
        energy += sum_of(value * value);
    }
    return op.unit / sqrtf((block_reduce(energy, add()) + OQ_LOSS_EPSILON) / static_cast<float>(op.size_width));
}

template <class Input, class T> KERNEL weigh_kernel(oq_weigh_op op) {
    float weight = op.size ? token_weight(op) : 1;
    for (size_t j = first_chunk(); j < op.width; j += chunk_stride()) {
        size_t index = block_index() * op.width + j, left = op.width - j;
        chunk value = load(as<Input>(op.x) + index, left);
        if (op.minus)
            value = value - load(as<Input>(op.minus) + index, left);
        store(as<T>(op.y) + index, left, value * weight);
    }
}

void weigh(oq_device *base, const oq_weigh_op *op) {
    with_type(base->compute_type, [&](auto operand) {
        using T = decltype(operand);
        launch(cuda(base), "weigh", op->of_operands ? weigh_kernel<T, T> : weigh_kernel<float, T>,
               per_row(op->tokens, op->width), *op);
    });
}

struct trial {
    float cost;
    unsigned lane;
};

struct keep_cheaper {
    DEVICE trial operator()(trial a, trial b) const {
        return a.cost < b.cost || (a.cost == b.cost && a.lane < b.lane) ? a : b;
    }
};

/* Leaves in `target` what each column is rounded from. The order of the sums is the CPU's, and so are the codes. */
DEVICE float run_trial(const oq_round_panel_op &op, const float *wanted, oq_group_grid fit, float *target) {
    float cost = 0, top = oq_grid_top(&op.grid);
    for (size_t j = 0; j < op.columns; j++)
        target[j] = wanted[j];
    for (size_t j = op.columns; j--;) {
        const float *feedback = op.feedback + j * op.columns;
        float rounded = (round_even(bounded(target[j] / fit.step + fit.zero, 0, top)) - fit.zero) * fit.step;
        float error = target[j] - rounded, miss = wanted[j] - rounded;
        cost += error * error * feedback[j];
        for (size_t i = 0; i < j; i++)
            target[i] += miss * feedback[i];
    }
    return fminf(cost, INFINITY); /* a NaN must lose, or the lanes would not agree on the winner */
}

/* A searching row takes a warp, with a candidate in each lane. Any other takes one thread. */
KERNEL round_panel_kernel(oq_round_panel_op op) {
    static_assert(OQ_CANDIDATES == WARP);
    size_t row = op.search ? thread_index() / WARP : thread_index(), first = row * op.layer_columns;
    if (row >= op.rows)
        return;
    const float *wanted = op.wanted + row * op.columns;
    oq_group_grid *chosen = op.group_grid + row * oq_grid_groups(&op.grid, op.layer_columns) + op.group;
    unsigned lane = threadIdx.x % WARP;
    oq_bounds extremes = {0, 0};
    for (size_t j = 0; j < op.columns; j++)
        extremes = span_both()(extremes, {wanted[j], wanted[j]});
    oq_group_grid fit =
        op.search ? oq_candidate_grid(&op.grid, oq_panel_units(&op, row), extremes, static_cast<int>(lane)) : *chosen;
    float target[OQ_PANEL_COLUMNS], cost = run_trial(op, wanted, fit, target);
    if (op.search && team_reduce(trial{cost, lane}, WARP, keep_cheaper()).lane != lane)
        return;
    *chosen = fit;
    for (size_t j = 0; j < op.columns; j++) {
        float code = round_even(bounded(target[j] / fit.step + fit.zero, 0, oq_grid_top(&op.grid)));
        op.error[first + j] -= (code - fit.zero) * fit.step;
        op.codes[first + op.order[j]] = static_cast<uint8_t>(fmaxf(code, 0)); /* NaN has no code */
    }
}

void round_panel(oq_device *base, const oq_round_panel_op *op) {
    launch(cuda(base), "round_panel", round_panel_kernel, per_element(op->search ? op->rows * WARP : op->rows), *op);
}

} // namespace

void install_second_order(oq_backend *ops) {
    ops->product = multiply;
    ops->reorder = reorder;
    ops->weigh = weigh;
    ops->round_panel = round_panel;
}

} // namespace oq
