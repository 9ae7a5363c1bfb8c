/* RMSNorm and LayerNorm. A block takes one token, and reads its row again from cache for each stage. */
#include "kernels/cuda/columns.cuh"

namespace oq {
namespace {

struct moments {
    float mean, inverse_deviation;

    /* Elements past `left` come out as 0. */
    DEVICE chunk normalised(const float *x, size_t left) const {
        return (load(x, left, mean) - mean) * inverse_deviation;
    }
};

DEVICE moments moments_of(const oq_norm_op &op, const float *x) {
    float width = static_cast<float>(op.width), mean = 0, squares = 0;
    if (op.centered) {
        for (size_t j = first_chunk(); j < op.width; j += chunk_stride())
            mean += sum_of(load(x + j, op.width - j));
        mean = block_reduce(mean, add()) / width;
    }
    for (size_t j = first_chunk(); j < op.width; j += chunk_stride()) {
        chunk deviation = load(x + j, op.width - j, mean) - mean;
        squares += sum_of(deviation * deviation);
    }
    return {mean, 1 / sqrtf(block_reduce(squares, add()) / width + op.epsilon)};
}

template <class T> KERNEL norm_forward_kernel(oq_norm_op op) {
    size_t start = block_index() * op.width;
    moments m = moments_of(op, op.x + start);
    for (size_t j = first_chunk(); j < op.width; j += chunk_stride()) {
        size_t left = op.width - j;
        chunk y = m.normalised(op.x + start + j, left) * load(op.gain + j, left);
        store(as<T>(op.y) + start + j, left, op.bias ? y + load(op.bias + j, left) : y);
    }
}

void norm_forward(oq_device *base, const oq_norm_op *op) {
    with_type(base->compute_type, [&](auto operand) {
        launch(cuda(base), "norm_forward", norm_forward_kernel<decltype(operand)>, per_row(op->tokens, op->width), *op);
    });
}

/* With n the normalised input and e = d_y * gain: d_x = (e - mean(e) - n * mean(e * n)) / deviation, where mean(e)
 * drops out for RMSNorm. It also leaves each token's moments for the gain's gradient. */
template <class T> KERNEL norm_backward_kernel(oq_norm_op op, moments *of_token) {
    size_t start = block_index() * op.width;
    const float *x = op.x + start;
    const T *d_y = as<T>(op.d_y) + start;
    moments m = moments_of(op, x);
    if (threadIdx.x == 0)
        of_token[block_index()] = m;
    if (!op.d_x)
        return;
    float width = static_cast<float>(op.width), sum = 0, along = 0;
    for (size_t j = first_chunk(); j < op.width; j += chunk_stride()) {
        chunk e = load(d_y + j, op.width - j) * load(op.gain + j, op.width - j);
        sum += sum_of(e);
        along += sum_of(e * m.normalised(x + j, op.width - j));
    }
    float mean_e = op.centered ? block_reduce(sum, add()) / width : 0, mean_along = block_reduce(along, add()) / width;
    for (size_t j = first_chunk(); j < op.width; j += chunk_stride()) {
        size_t left = op.width - j;
        chunk e = load(d_y + j, left) * load(op.gain + j, left);
        chunk gradient = (e - mean_e - m.normalised(x + j, left) * mean_along) * m.inverse_deviation;
        store_or_add(op.d_x + start + j, left, gradient, op.add_to_d_x);
    }
}

template <class T> struct gain_gradient {
    elements_of<T> d_y;
    const float *x;
    const moments *of_token;

    DEVICE chunk operator()(size_t token, size_t column, size_t left) const {
        return d_y(token, column, left) * of_token[token].normalised(x + token * d_y.columns + column, left);
    }
};

void norm_backward(oq_device *base, const oq_norm_op *op) {
    cuda_device &device = cuda(base);
    scratch space(device);
    moments *of_token = space.take<moments>(op->tokens);
    with_type(device.compute_type, [&](auto operand) {
        using T = decltype(operand);
        elements_of<T> d_y = {op->d_y, op->width};
        if (op->d_x || op->d_gain)
            launch(device, "norm_backward", norm_backward_kernel<T>, per_row(op->tokens, op->width), *op, of_token);
        if (op->d_gain)
            reduce_columns(device, space, op->tokens, op->width, gain_gradient<T>{d_y, op->x, of_token}, op->d_gain);
        if (op->d_bias)
            reduce_columns(device, space, op->tokens, op->width, d_y, op->d_bias);
    });
}

} // namespace

size_t norm_workspace(const oq_extents &extents) {
    return round_up(extents.windows * extents.length * sizeof(moments), ALIGNMENT) + column_workspace(extents);
}

void install_norm(oq_backend *ops) {
    ops->norm_forward = norm_forward;
    ops->norm_backward = norm_backward;
}

} // namespace oq
