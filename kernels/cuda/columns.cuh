/* Reductions down the columns of a matrix, without atomics: one kernel leaves a row of partial results for each slab
 * of rows, and a second combines them in a fixed order. */
#ifndef OQ_KERNELS_CUDA_COLUMNS_CUH
#define OQ_KERNELS_CUDA_COLUMNS_CUH

#include "kernels/cuda/device.cuh"
#include "kernels/cuda/reduce.cuh"

namespace oq {

constexpr size_t MIN_SLAB_ROWS = 8, MAX_SLABS = 512;

struct slabs {
    size_t count, height, rows;

    DEVICE size_t start(size_t slab) const {
        return slab * height;
    }

    DEVICE size_t end(size_t slab) const {
        return smaller(rows, (slab + 1) * height);
    }
};

/* More slabs keep more of the card busy, and fewer leave less to write and combine. */
inline slabs split_rows(size_t rows, size_t most = MAX_SLABS / 2) {
    size_t height = larger(MIN_SLAB_ROWS, divide_up(rows, most));
    return {divide_up(rows, height), height, rows};
}

struct partials {
    float *values; /* null when the result is not wanted */
    size_t count, width, stride;

    DEVICE float *row(size_t index) const {
        return values + index * stride;
    }
};

inline partials take_partials(scratch &space, size_t count, size_t width) {
    size_t stride = round_up(width, CHUNK);
    return {space.take<float>(count * stride), count, width, stride};
}

inline size_t column_workspace(const oq_extents &extents) {
    size_t widest = larger(extents.rows, extents.columns);
    size_t tallest = larger(widest, extents.windows * extents.length * larger(extents.top_k, 1));
    size_t count = smaller(MAX_SLABS, divide_up(tallest, MIN_SLAB_ROWS));
    return round_up(count * round_up(widest, CHUNK) * sizeof(float), ALIGNMENT);
}

/* A block takes 32 columns, and its warps share out the partial rows. Zero must be neutral for `Combine`. */
template <class Combine> KERNEL combine_partials_kernel(partials parts, float *results) {
    size_t column = block_index() * WARP + threadIdx.x % WARP;
    float value = 0, *of_thread = as<float>(shared_block());
    for (size_t part = threadIdx.x / WARP; column < parts.width && part < parts.count; part += blockDim.x / WARP)
        value = Combine()(value, parts.row(part)[column]);
    of_thread[threadIdx.x] = value;
    __syncthreads();
    if (threadIdx.x >= WARP || column >= parts.width)
        return;
    for (unsigned other = threadIdx.x + WARP; other < blockDim.x; other += WARP)
        value = Combine()(value, of_thread[other]);
    results[column] = Combine()(results[column], value);
}

template <class Combine = add> void combine_partials(cuda_device &device, const partials &parts, float *results) {
    unsigned warps = static_cast<unsigned>(smaller(MAX_WARPS, divide_up(parts.count, 4)));
    launch(device, "combine_partials", combine_partials_kernel<Combine>,
           {divide_up(parts.width, WARP), 1, warps * WARP}, parts, results);
}

template <class Combine, class Term> KERNEL reduce_columns_kernel(Term term, slabs split, partials parts) {
    size_t column = thread_index() * CHUNK;
    if (column >= parts.width)
        return;
    chunk total = splat(0);
    for (size_t row = split.start(blockIdx.y); row < split.end(blockIdx.y); row++) {
        chunk next = term(row, column, parts.width - column);
        total = make_chunk([&](unsigned i) { return Combine()(total.at[i], next.at[i]); });
    }
    store(parts.row(blockIdx.y) + column, CHUNK, total);
}

/* Combines into results[column] what `term(row, column, elements left)` gives for every row. */
template <class Combine = add, class Term>
void reduce_columns(cuda_device &device, scratch space, size_t rows, size_t columns, const Term &term, float *results) {
    slabs split = split_rows(rows);
    partials parts = take_partials(space, split.count, columns);
    launch_shape shape = per_chunk(columns);
    shape.block_rows = split.count;
    launch(device, "reduce_columns", reduce_columns_kernel<Combine, Term>, shape, term, split, parts);
    combine_partials<Combine>(device, parts, results);
}

/* The plainest term: the elements of a dense matrix. */
template <class T> struct elements_of {
    const void *matrix;
    size_t columns;

    DEVICE chunk operator()(size_t row, size_t column, size_t left) const {
        return load(as<T>(matrix) + row * columns + column, left);
    }
};

} // namespace oq

#endif
