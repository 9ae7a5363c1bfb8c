/* A thread works on a chunk of eight neighbouring elements, which is one 16-byte access for a 16-bit type. Loads and
 * stores take the number of elements left, and go element by element at a ragged end or an unaligned address. */
#ifndef OQ_KERNELS_CUDA_CHUNK_CUH
#define OQ_KERNELS_CUDA_CHUNK_CUH

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "kernels/ops.h"
#include "kernels/sizes.h"

#define DEVICE __device__ __forceinline__
#define KERNEL __global__ void __launch_bounds__(MAX_THREADS)

namespace oq {

constexpr unsigned CHUNK = 8, WARP = 32, MAX_THREADS = 256, MAX_WARPS = MAX_THREADS / WARP;

OQ_SHARED size_t divide_up(size_t count, size_t unit) {
    return (count + unit - 1) / unit;
}

OQ_SHARED size_t round_up(size_t count, size_t unit) {
    return divide_up(count, unit) * unit;
}

/* CUDA's indices have 32 bits. These widen them before anything is multiplied. */
DEVICE size_t block_index() {
    return blockIdx.x;
}

DEVICE size_t thread_index() {
    return block_index() * blockDim.x + threadIdx.x;
}

/* For a block that walks along a row. */
DEVICE size_t first_chunk() {
    return static_cast<size_t>(threadIdx.x) * CHUNK;
}

DEVICE size_t chunk_stride() {
    return static_cast<size_t>(blockDim.x) * CHUNK;
}

DEVICE float widen(float value) {
    return value;
}

DEVICE float widen(__half value) {
    return __half2float(value);
}

DEVICE float widen(__nv_bfloat16 value) {
    return __bfloat162float(value);
}

DEVICE void assign(float &to, float value) {
    to = value;
}

DEVICE void assign(__half &to, float value) {
    to = __float2half_rn(value);
}

DEVICE void assign(__nv_bfloat16 &to, float value) {
    to = __float2bfloat16_rn(value);
}

template <class T> struct alignas(16) packed { T at[CHUNK]; };

using chunk = packed<float>;

template <class Element> DEVICE chunk make_chunk(Element element) {
    chunk result;
    for (unsigned i = 0; i < CHUNK; i++)
        result.at[i] = element(i);
    return result;
}

DEVICE chunk splat(float value) {
    return make_chunk([=](unsigned) { return value; });
}

#define CHUNK_OPERATOR(sign)                                                                                           \
    DEVICE chunk operator sign(const chunk &a, const chunk &b) {                                                       \
        return make_chunk([&](unsigned i) { return a.at[i] sign b.at[i]; });                                           \
    }                                                                                                                  \
    DEVICE chunk operator sign(const chunk &a, float b) {                                                              \
        return make_chunk([&](unsigned i) { return a.at[i] sign b; });                                                 \
    }
CHUNK_OPERATOR(+)
CHUNK_OPERATOR(-)
CHUNK_OPERATOR(*)
#undef CHUNK_OPERATOR

DEVICE float sum_of(const chunk &x) {
    return ((x.at[0] + x.at[1]) + (x.at[2] + x.at[3])) + ((x.at[4] + x.at[5]) + (x.at[6] + x.at[7]));
}

DEVICE float largest_of(const chunk &x, float at_least) {
    for (float value : x.at)
        at_least = fmaxf(at_least, value);
    return at_least;
}

DEVICE bool is_whole(const void *address, size_t left) {
    return left >= CHUNK && reinterpret_cast<uintptr_t>(address) % sizeof(uint4) == 0;
}

/* Going through uint4 is what makes the compiler move 16 bytes at once. */
template <class T> struct words { uint4 at[sizeof(packed<T>) / sizeof(uint4)]; };

/* Elements past `left` are `filler`. Widening is a step of its own, so that a kernel can load ahead. */
template <class T> DEVICE words<T> fetch(const T *from, size_t left, float filler = 0) {
    if (is_whole(from, left))
        return *reinterpret_cast<const words<T> *>(from);
    packed<T> elements;
    for (unsigned i = 0; i < CHUNK; i++) {
        assign(elements.at[i], filler);
        if (i < left)
            elements.at[i] = from[i];
    }
    words<T> result;
    memcpy(&result, &elements, sizeof result);
    return result;
}

template <class T> DEVICE chunk widen(const words<T> &fetched) {
    packed<T> elements;
    memcpy(static_cast<void *>(&elements), &fetched, sizeof elements);
    return make_chunk([&](unsigned i) { return widen(elements.at[i]); });
}

template <class T> DEVICE chunk load(const T *from, size_t left, float filler = 0) {
    return widen(fetch(from, left, filler));
}

template <class T> DEVICE void store(T *to, size_t left, const chunk &value) {
    packed<T> elements;
    for (unsigned i = 0; i < CHUNK; i++)
        assign(elements.at[i], value.at[i]);
    if (is_whole(to, left)) {
        words<T> whole;
        memcpy(&whole, &elements, sizeof whole);
        /* nvcc splits some plain assignments into four stores. */
        for (unsigned i = 0; i < sizeof whole / sizeof(uint4); i++)
            __stwb(reinterpret_cast<uint4 *>(to) + i, whole.at[i]);
        return;
    }
    for (unsigned i = 0; i < CHUNK; i++)
        if (i < left)
            to[i] = elements.at[i];
}

template <class T> DEVICE void store_or_add(T *to, size_t left, const chunk &value, bool add) {
    store(to, left, add ? value + load(to, left) : value);
}

template <class T> DEVICE const T *as(const void *array) {
    return static_cast<const T *>(array);
}

template <class T> DEVICE T *as(void *array) {
    return static_cast<T *>(array);
}

DEVICE float sigmoid(float x) {
    return 1 / (1 + expf(-x));
}

DEVICE float soft_cap(float x, float cap) {
    return cap * tanhf(x / cap);
}

/* The slope of soft_cap, from its result. */
DEVICE chunk soft_cap_slope(const chunk &capped, float cap) {
    chunk tangent = capped * (1 / cap);
    return splat(1) - tangent * tangent;
}

} // namespace oq

#endif
