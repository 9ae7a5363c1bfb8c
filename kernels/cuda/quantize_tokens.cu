/* Rounding each row of an activation to a grid of its own, and the way back. A narrow row takes a team of lanes and a
 * wide one a block, which reads it again from cache for each stage. */
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/quantizer.cuh"
#include "kernels/cuda/reduce.cuh"

namespace oq {
namespace {

template <class T, class Row, class Group> DEVICE Group fit_row(const oq_quantize_tokens_op &op, const Row &own) {
    oq_bounds extremes = {0, 0};
    for (size_t j = own.first; j < own.width; j += own.stride)
        extremes = extremes_of(load(as<T>(op.x) + own.row * op.width + j, op.width - j), extremes);
    return {op, own.reduce(extremes, span_both()), own.row};
}

template <class T, class Row, class Group>
KERNEL quantize_tokens_forward_kernel(oq_quantize_tokens_op op, unsigned team) {
    Row own(op.rows, op.width, team);
    Group fit = fit_row<T, Row, Group>(op, own);
    bool is_copied = std::is_same_v<Group, table_group> && op.static_scales && oq_static_scale(&op, own.row) == 0;
    for (size_t j = own.first; j < own.width; j += own.stride) {
        size_t index = own.row * op.width + j, left = op.width - j;
        chunk x = load(as<T>(op.x) + index, left);
        store(as<T>(op.y) + index, left, is_copied ? x : levels_of(fit, x) * fit.grid.scale);
    }
}

template <class T, class Row, class Group>
KERNEL quantize_tokens_backward_kernel(oq_quantize_tokens_op op, unsigned team) {
    Row own(op.rows, op.width, team);
    const T *x = as<T>(op.x), *d_y = as<T>(op.d_y);
    Group fit = fit_row<T, Row, Group>(op, own);
    group_sums sums = {0, 0, 0, 0};
    for (size_t j = own.first; j < own.width; j += own.stride) {
        size_t index = own.row * op.width + j, left = op.width - j;
        sums = sums + sums_of(fit, load(x + index, left), load(d_y + index, left));
    }
    sums = own.reduce(sums, add());
    oq_bounds d_range = fit.range_gradient(op, sums.d_scale, sums.d_clipped);
    oq_bounds d_extreme = extreme_gradient(fit, sums, d_range);
    for (size_t j = own.first; j < own.width; j += own.stride) {
        size_t index = own.row * op.width + j, left = op.width - j;
        chunk gradient = unrounded_gradient(fit, d_extreme, load(x + index, left), load(d_y + index, left));
        store_or_add(as<T>(op.d_x) + index, left, gradient, op.add_to_d_x);
    }
}

template <class T> KERNEL pass_tokens_kernel(const oq_operand *from, oq_operand *to, size_t count, bool adding) {
    size_t i = thread_index() * CHUNK;
    if (i < count)
        store_or_add(as<T>(to) + i, count - i, load(as<T>(from) + i, count - i), adding);
}

void pass_tokens(oq_device *base, const oq_operand *from, oq_operand *to, size_t count, bool adding) {
    with_type(base->compute_type, [&](auto operand) {
        launch(cuda(base), "pass_tokens", pass_tokens_kernel<decltype(operand)>, per_chunk(count), from, to, count,
               adding);
    });
}

using row_kernel = void (*)(oq_quantize_tokens_op, unsigned);

void launch_rows(oq_device *base, const char *name, row_kernel narrow, row_kernel wide,
                 const oq_quantize_tokens_op &op) {
    unsigned team = team_for(op.width);
    if (divide_up(op.width, CHUNK) <= team)
        launch(cuda(base), name, narrow, per_element(op.rows * team), op, team);
    else
        launch(cuda(base), name, wide, per_row(op.rows, op.width), op, team);
}

void quantize_tokens_forward(oq_device *base, const oq_quantize_tokens_op *op) {
    if (op->bits == 0)
        return pass_tokens(base, op->x, op->y, op->rows * op->width, false);
    with_type(base->compute_type, [&](auto operand) {
        using T = decltype(operand);
        with_token(op->kind, [&](auto *group) {
            using Group = std::remove_pointer_t<decltype(group)>;
            launch_rows(base, "quantize_tokens_forward", quantize_tokens_forward_kernel<T, team_row, Group>,
                        quantize_tokens_forward_kernel<T, block_row, Group>, *op);
        });
    });
}

void quantize_tokens_backward(oq_device *base, const oq_quantize_tokens_op *op) {
    if (op->bits == 0)
        return pass_tokens(base, op->d_y, op->d_x, op->rows * op->width, op->add_to_d_x);
    with_type(base->compute_type, [&](auto operand) {
        using T = decltype(operand);
        with_token(op->kind, [&](auto *group) {
            using Group = std::remove_pointer_t<decltype(group)>;
            launch_rows(base, "quantize_tokens_backward", quantize_tokens_backward_kernel<T, team_row, Group>,
                        quantize_tokens_backward_kernel<T, block_row, Group>, *op);
        });
    });
}

} // namespace

void install_quantize_tokens(oq_backend *ops) {
    ops->quantize_tokens_forward = quantize_tokens_forward;
    ops->quantize_tokens_backward = quantize_tokens_backward;
}

} // namespace oq
