/* Biases and norm gains with LET folded in. */
#include "kernels/cuda/columns.cuh"

namespace oq {
namespace {

DEVICE void write_folded(const oq_fold_vector_op &op, size_t row, float shifted) {
    float value = op.base[row] + shifted - (op.shift_out ? op.shift_out[row] : 0);
    value = op.row_scale ? value * op.row_scale[row] : value;
    op.y[row] = oq_round_to(op.round_to, value - op.stored_less) + op.stored_less;
}

KERNEL fold_vector_kernel(oq_fold_vector_op op) {
    if (thread_index() < op.rows)
        write_folded(op, thread_index(), 0);
}

template <class Stored> KERNEL fold_shifted_vector_kernel(oq_fold_vector_op op) {
    const Stored *weights = as<Stored>(op.original) + block_index() * op.columns;
    float shifted = 0;
    for (size_t j = first_chunk(); j < op.columns; j += chunk_stride())
        shifted += sum_of(load(weights + j, op.columns - j) * load(op.shift_in + j, op.columns - j));
    shifted = block_reduce(shifted, add());
    if (threadIdx.x == 0)
        write_folded(op, block_index(), shifted);
}

void fold_vector_forward(oq_device *base, const oq_fold_vector_op *op) {
    if (!op->shift_in) {
        launch(cuda(base), "fold_vector", fold_vector_kernel, per_element(op->rows), *op);
        return;
    }
    with_type(op->original_type, [&](auto stored) {
        launch(cuda(base), "fold_shifted_vector", fold_shifted_vector_kernel<decltype(stored)>,
               per_row(op->rows, op->columns), *op);
    });
}

DEVICE float d_unscaled(const oq_fold_vector_op &op, size_t row) {
    return op.row_scale ? op.d_y[row] * op.row_scale[row] : op.d_y[row];
}

KERNEL fold_vector_backward_kernel(oq_fold_vector_op op) {
    size_t row = thread_index();
    if (row >= op.rows)
        return;
    if (op.d_log_row_scale)
        op.d_log_row_scale[row] += op.d_y[row] * op.y[row];
    if (op.d_shift_out)
        op.d_shift_out[row] -= d_unscaled(op, row);
}

template <class Stored> struct shift_gradient {
    oq_fold_vector_op op;

    DEVICE chunk operator()(size_t row, size_t column, size_t left) const {
        return load(as<Stored>(op.original) + row * op.columns + column, left) * d_unscaled(op, row);
    }
};

void fold_vector_backward(oq_device *base, const oq_fold_vector_op *op) {
    cuda_device &device = cuda(base);
    if (op->d_log_row_scale || op->d_shift_out)
        launch(device, "fold_vector_backward", fold_vector_backward_kernel, per_element(op->rows), *op);
    if (op->d_shift_in)
        with_type(op->original_type, [&](auto stored) {
            reduce_columns(device, scratch(device), op->rows, op->columns, shift_gradient<decltype(stored)>{*op},
                           op->d_shift_in);
        });
}

} // namespace

void install_fold_vector(oq_backend *ops) {
    ops->fold_vector_forward = fold_vector_forward;
    ops->fold_vector_backward = fold_vector_backward;
}

} // namespace oq
