/* Small experts would each leave most of the card idle, so one batched product serves them all. Their rows are padded
 * to a common number first. An expert with more rows than that gets a product of its own for the rest. */
#include "kernels/cuda/expert_products.cuh"

/* Of the padded rows. */
#define PADDING_BUDGET OQ_BUDGET(768UL << 20)

namespace oq {
namespace {

/* A product of this many multiplications fills a card by itself. */
constexpr size_t LARGE_PRODUCT = 1UL << 32;

/* x counts an expert's padded rows, and y the experts. */
template <class T, bool Pads> KERNEL pad_rows_kernel(const uint32_t *starts, matrix rows, matrix padded, size_t width) {
    size_t row = starts[blockIdx.y] + block_index();
    bool is_real = row < starts[blockIdx.y + 1];
    T *own = as<T>(const_cast<void *>(rows.data)) + (is_real ? row : 0) * rows.stride;
    T *place =
        as<T>(const_cast<void *>(padded.data)) + blockIdx.y * padded.batch_stride + block_index() * padded.stride;
    for (size_t j = first_chunk(); j < width; j += chunk_stride()) {
        if (Pads)
            store(place + j, width - j, is_real ? load(own + j, width - j) : splat(0));
        else if (is_real)
            store(own + j, width - j, load(place + j, width - j));
    }
}

size_t padded_row_bytes(size_t first_width, size_t second_width, oq_float_type type) {
    return (round_up(first_width, CHUNK) + round_up(second_width, CHUNK)) * oq_float_size(type);
}

/* Room for two arrays of padded rows. */
class padding {
  public:
    size_t height = 0; /* of each expert */

    padding(cuda_device &owner, const oq_expert_rows &all, size_t first_width, size_t second_width)
        : device(owner), experts(all), space(owner) {
        size_t mean = divide_up(start(all.count) - start(0), all.count), most = 0;
        for (size_t expert = 0; expert < all.count; expert++)
            most = larger(most, start(expert + 1) - start(expert));
        size_t room = PADDING_BUDGET / (all.count * padded_row_bytes(first_width, second_width, owner.compute_type));
        if (mean * first_width * second_width < LARGE_PRODUCT)
            height = smaller(round_up(smaller(most, 2 * mean), CHUNK), room / CHUNK * CHUNK);
    }

    /* The rows of an expert that the batch leaves over. */
    size_t first_left(size_t expert) const {
        return smaller(start(expert) + height, start(expert + 1));
    }

    size_t left(size_t expert) const {
        return start(expert + 1) - first_left(expert);
    }

    matrix take(size_t width) {
        size_t stride = round_up(width, CHUNK), each = height * stride;
        return {space.take_bytes(experts.count * each * oq_float_size(device.compute_type)), device.compute_type,
                stride, each};
    }

    template <bool Pads> void move(const matrix &rows, const matrix &padded, size_t width) const {
        launch_shape shape = per_row(height, width);
        shape.block_rows = experts.count;
        with_type(device.compute_type, [&](auto operand) {
            launch(device, "pad_rows", pad_rows_kernel<decltype(operand), Pads>, shape, experts.starts, rows, padded,
                   width);
        });
    }

    matrix padded(const matrix &rows, size_t width) {
        matrix result = take(width);
        move<true>(rows, result, width);
        return result;
    }

  private:
    cuda_device &device;
    const oq_expert_rows &experts;
    scratch space;

    size_t start(size_t expert) const {
        return experts.host_starts[expert];
    }
};

matrix member(const matrix &batch, size_t index) {
    return batch.from(0, index * batch.batch_stride);
}

} // namespace

void multiply_experts_rows(cuda_device &device, const product &what, const oq_expert_rows &experts, const matrix &a,
                           const matrix &weights, const matrix &result) {
    padding rows(device, experts, what.inner, what.columns);
    product all = what, one = what;
    all.rows = rows.height;
    all.batch = experts.count;
    matrix padded_a = rows.padded(a, what.inner);
    matrix padded_result = what.add_to_result ? rows.padded(result, what.columns) : rows.take(what.columns);
    gemm(device, all, padded_a, weights, padded_result);
    rows.move<false>(result, padded_result, what.columns);
    for (size_t expert = 0; expert < experts.count; expert++) {
        one.rows = rows.left(expert);
        gemm(device, one, a.from(rows.first_left(expert)), member(weights, expert),
             result.from(rows.first_left(expert)));
    }
}

void sum_experts_rows(cuda_device &device, const product &what, const oq_expert_rows &experts, const matrix &a,
                      const matrix &b, const matrix &result) {
    padding rows(device, experts, what.rows, what.columns);
    product all = what, one = what;
    all.inner = rows.height;
    all.batch = experts.count;
    matrix padded_a = rows.padded(a, what.rows);
    bool is_square = a.data == b.data && a.stride == b.stride && what.rows == what.columns;
    if (rows.height)
        gemm(device, all, padded_a.transposed(), is_square ? padded_a : rows.padded(b, what.columns), result);
    one.add_to_result |= rows.height != 0;
    for (size_t expert = 0; expert < experts.count; expert++) {
        one.inner = rows.left(expert);
        gemm(device, one, a.from(rows.first_left(expert)), b.from(rows.first_left(expert)), member(result, expert));
    }
}

size_t expert_workspace(const oq_extents &extents, oq_float_type compute_type) {
    size_t rows = 2 * extents.windows * extents.length * extents.top_k + (CHUNK + 2) * extents.experts;
    size_t width = larger(extents.rows, extents.columns);
    return smaller(rows * padded_row_bytes(width, extents.columns, compute_type), PADDING_BUDGET) + 2 * ALIGNMENT;
}

} // namespace oq
