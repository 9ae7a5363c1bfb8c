/* Reductions across threads. Their order depends only on the launch's shape, so results repeat exactly. */
#ifndef OQ_KERNELS_CUDA_REDUCE_CUH
#define OQ_KERNELS_CUDA_REDUCE_CUH

#include "kernels/cuda/chunk.cuh"

namespace oq {

/* Every launch gets this much shared memory, and no kernel declares any of its own. */
constexpr size_t SHARED_BYTES = MAX_THREADS * sizeof(float);

DEVICE void *shared_block() {
    extern __shared__ uint4 shared_memory[];
    return shared_memory;
}

struct add {
    template <class T> DEVICE T operator()(const T &a, const T &b) const {
        return a + b;
    }
};

struct keep_larger {
    DEVICE float operator()(float a, float b) const {
        return fmaxf(a, b);
    }
};

template <class T> DEVICE T from_lane_across(const T &value, unsigned distance) {
    unsigned parts[sizeof(T) / sizeof(unsigned)];
    memcpy(parts, &value, sizeof value);
    for (unsigned &part : parts)
        part = __shfl_xor_sync(0xffffffffU, part, static_cast<int>(distance));
    T result;
    memcpy(&result, parts, sizeof result);
    return result;
}

/* A team is an aligned run of `lanes` lanes, a power of two. The whole warp must call this, and every lane gets its
 * team's result. */
template <class T, class Combine> DEVICE T team_reduce(T value, unsigned lanes, Combine combine) {
    for (unsigned distance = lanes / 2; distance > 0; distance /= 2)
        value = combine(value, from_lane_across(value, distance));
    return value;
}

/* The whole block must call this, and every thread gets the result. */
template <class T, class Combine> DEVICE T block_reduce(T value, Combine combine) {
    static_assert(MAX_WARPS * sizeof(T) <= SHARED_BYTES);
    value = team_reduce(value, WARP, combine);
    if (blockDim.x == WARP)
        return value;
    T *of_warp = as<T>(shared_block());
    if (threadIdx.x % WARP == 0)
        of_warp[threadIdx.x / WARP] = value;
    __syncthreads(); /* every warp has written */
    value = of_warp[0];
    for (unsigned warp = 1; warp < blockDim.x / WARP; warp++)
        value = combine(value, of_warp[warp]);
    __syncthreads(); /* every warp has read, so the next reduction may write */
    return value;
}

/* A lane's share of one of `rows` rows that take a team each. Past the last row a lane has no elements, and still takes
 * part in the shuffles. */
struct team_row {
    size_t row, first, stride, width;
    unsigned lanes;

    DEVICE team_row(size_t rows, size_t row_width, unsigned team)
        : row(thread_index() / team), first(static_cast<size_t>(threadIdx.x % team) * CHUNK),
          stride(static_cast<size_t>(team) * CHUNK), width(row < rows ? row_width : 0), lanes(team) {
    }

    template <class T, class Combine> DEVICE T reduce(T value, Combine combine) const {
        return team_reduce(value, lanes, combine);
    }
};

/* The same for rows that take a block each. */
struct block_row {
    size_t row = block_index(), first = first_chunk(), stride = chunk_stride(), width;

    DEVICE block_row(size_t, size_t row_width, unsigned) : width(row_width) {
    }

    template <class T, class Combine> DEVICE T reduce(T value, Combine combine) const {
        return block_reduce(value, combine);
    }
};

} // namespace oq

#endif
