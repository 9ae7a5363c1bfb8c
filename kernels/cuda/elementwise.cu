/* RoPE, activations, residual sums and other ops that need no reduction. */
#include "kernels/cuda/device.cuh"

namespace oq {
namespace {

template <class T> KERNEL rope_kernel(oq_rope_op op) {
    size_t size = op.shape.head_size, half = op.rotary_dim / 2, width = oq_qkv_width(op.shape);
    size_t heads = op.shape.heads + op.shape.kv_heads;
    const float *cosines = op.table + block_index() % op.length * op.rotary_dim, *sines = cosines + half;
    const T *x = as<T>(op.x) + block_index() * width;
    T *y = as<T>(op.y) + block_index() * width;
    auto chunks_per_half = static_cast<unsigned>(divide_up(half, CHUNK));
    for (unsigned task = threadIdx.x; task < heads * chunks_per_half; task += blockDim.x) {
        size_t head = task / chunks_per_half, j = static_cast<size_t>(task % chunks_per_half) * CHUNK;
        size_t at = head * size + j, left = half - j;
        chunk cosine = load(cosines + j, left), sine = load(sines + j, left) * (op.inverse ? -1.0F : 1.0F);
        chunk first = load(x + at, left), second = load(x + at + half, left);
        store(y + at, left, first * cosine - second * sine);
        store(y + at + half, left, second * cosine + first * sine);
    }
    auto chunks_per_rest = static_cast<unsigned>(divide_up(size - op.rotary_dim, CHUNK));
    for (unsigned task = threadIdx.x; task < heads * chunks_per_rest; task += blockDim.x) {
        size_t head = task / chunks_per_rest, j = op.rotary_dim + static_cast<size_t>(task % chunks_per_rest) * CHUNK;
        store(y + head * size + j, size - j, load(x + head * size + j, size - j));
    }
    for (size_t j = heads * size + first_chunk(); j < width; j += chunk_stride())
        store(y + j, width - j, load(x + j, width - j));
}

void rope(oq_device *base, const oq_rope_op *op) {
    with_type(base->compute_type, [&](auto operand) {
        launch(cuda(base), "rope", rope_kernel<decltype(operand)>,
               per_row(op->windows * op->length, oq_qkv_width(op->shape)), *op);
    });
}

/* Every activation is x times a gate between 0 and 1. */
struct gate {
    chunk value, slope;
};

DEVICE gate gate_of(oq_activation function, const chunk &x) {
    if (function == OQ_RELU)
        return {make_chunk([&](unsigned i) { return x.at[i] > 0 ? 1.0F : 0.0F; }), splat(0)};
    if (function == OQ_GELU)
        return {make_chunk([&](unsigned i) { return 0.5F * erfcf(-0.70710678F * x.at[i]); }),
                make_chunk([&](unsigned i) { return 0.39894228F * expf(-0.5F * x.at[i] * x.at[i]); })};
    /* Both others are sigmoids, since (1 + tanh(u)) / 2 = sigmoid(2u). */
    float linear = function == OQ_SILU ? 1 : 1.59576912F, cubic = function == OQ_SILU ? 0 : 1.59576912F * 0.044715F;
    chunk inner = x * (x * cubic * x + linear);
    chunk value = make_chunk([&](unsigned i) { return sigmoid(inner.at[i]); });
    return {value, value * (splat(1) - value) * (x * (3 * cubic) * x + linear)};
}

template <class T> KERNEL activation_forward_kernel(oq_activation_op op) {
    const T *inputs = as<T>(op.x) + block_index() * op.width * (op.gated ? 2 : 1);
    for (size_t j = first_chunk(); j < op.width; j += chunk_stride()) {
        size_t left = op.width - j;
        chunk x = load(inputs + j, left), up = op.gated ? load(inputs + op.width + j, left) : splat(1);
        store(as<T>(op.y) + block_index() * op.width + j, left, x * gate_of(op.function, x).value * up);
    }
}

template <class T> KERNEL activation_backward_kernel(oq_activation_op op) {
    size_t start = block_index() * op.width * (op.gated ? 2 : 1);
    const T *inputs = as<T>(op.x) + start;
    for (size_t j = first_chunk(); j < op.width; j += chunk_stride()) {
        size_t left = op.width - j;
        chunk x = load(inputs + j, left), up = op.gated ? load(inputs + op.width + j, left) : splat(1);
        chunk d_y = load(as<T>(op.d_y) + block_index() * op.width + j, left);
        gate g = gate_of(op.function, x);
        store(as<T>(op.d_x) + start + j, left, d_y * up * (g.value + x * g.slope));
        if (op.gated)
            store(as<T>(op.d_x) + start + op.width + j, left, d_y * (x * g.value));
    }
}

void activation_forward(oq_device *base, const oq_activation_op *op) {
    with_type(base->compute_type, [&](auto operand) {
        launch(cuda(base), "activation_forward", activation_forward_kernel<decltype(operand)>,
               per_row(op->tokens, op->width), *op);
    });
}

void activation_backward(oq_device *base, const oq_activation_op *op) {
    with_type(base->compute_type, [&](auto operand) {
        launch(cuda(base), "activation_backward", activation_backward_kernel<decltype(operand)>,
               per_row(op->tokens, op->width), *op);
    });
}

template <class T> KERNEL residual_forward_kernel(oq_residual_op op) {
    size_t i = thread_index() * CHUNK;
    if (i < op.count)
        store(op.y + i, op.count - i, load(op.stream + i, op.count - i) + load(as<T>(op.branch) + i, op.count - i));
}

template <class T> KERNEL residual_backward_kernel(oq_residual_op op) {
    size_t i = thread_index() * CHUNK;
    if (i >= op.count)
        return;
    size_t left = op.count - i;
    chunk d_y = load(op.d_y + i, left);
    store(as<T>(op.d_branch) + i, left, d_y);
    if (op.d_stream)
        store_or_add(op.d_stream + i, left, d_y, op.add_to_d_stream);
}

void residual_forward(oq_device *base, const oq_residual_op *op) {
    with_type(base->compute_type, [&](auto operand) {
        launch(cuda(base), "residual_forward", residual_forward_kernel<decltype(operand)>, per_chunk(op->count), *op);
    });
}

void residual_backward(oq_device *base, const oq_residual_op *op) {
    with_type(base->compute_type, [&](auto operand) {
        launch(cuda(base), "residual_backward", residual_backward_kernel<decltype(operand)>, per_chunk(op->count), *op);
    });
}

template <class From, class To> KERNEL convert_kernel(oq_convert_op op) {
    size_t i = thread_index() * CHUNK;
    if (i < op.count)
        store_or_add(as<To>(op.y) + i, op.count - i, load(as<From>(op.x) + i, op.count - i), op.add);
}

void convert(oq_device *base, const oq_convert_op *op) {
    with_type(base->compute_type, [&](auto operand) {
        using T = decltype(operand);
        launch(cuda(base), "convert", op->to_operand ? convert_kernel<float, T> : convert_kernel<T, float>,
               per_chunk(op->count), *op);
    });
}

KERNEL map_kernel(oq_map_op op) {
    size_t i = thread_index();
    if (i < op.count)
        op.y[i] = op.function == OQ_EXP ? expf(op.x[i]) : sigmoid(op.x[i]);
}

void map(oq_device *base, const oq_map_op *op) {
    launch(cuda(base), "map", map_kernel, per_element(op->count), *op);
}

KERNEL blend_kernel(oq_blend_op op) {
    size_t i = thread_index() * CHUNK;
    if (i < op.count)
        store(op.y + i, op.count - i,
              load(op.x + i, op.count - i) * op.x_weight + load(op.y + i, op.count - i) * op.y_weight);
}

void blend(oq_device *base, const oq_blend_op *op) {
    launch(cuda(base), "blend", blend_kernel, per_chunk(op->count), *op);
}

KERNEL gather_kernel(oq_gather_op op) {
    size_t i = thread_index();
    if (i >= op.count)
        return;
    float sum = 0;
    for (uint32_t term = op.starts[i]; term < op.starts[i + 1]; term++)
        sum += op.terms[term].weight * op.x[op.terms[term].index];
    op.y[i] = sum;
}

void gather(oq_device *base, const oq_gather_op *op) {
    launch(cuda(base), "gather", gather_kernel, per_element(op->count), *op);
}

} // namespace

cudaError_t probe_kernels() {
    cudaFuncAttributes attributes;
    return cudaFuncGetAttributes(&attributes, map_kernel);
}

void install_elementwise(oq_backend *ops) {
    ops->rope = rope;
    ops->activation_forward = activation_forward;
    ops->activation_backward = activation_backward;
    ops->residual_forward = residual_forward;
    ops->residual_backward = residual_backward;
    ops->convert = convert;
    ops->map = map;
    ops->blend = blend;
    ops->gather = gather;
}

} // namespace oq
