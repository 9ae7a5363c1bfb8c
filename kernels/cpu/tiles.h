/* How the matrix products cut their dimensions into parts. */
#ifndef OQ_KERNELS_CPU_TILES_H
#define OQ_KERNELS_CPU_TILES_H

#include "kernels/sizes.h"

typedef struct {
    size_t first, count;
} span;

static inline span span_at(size_t first, size_t most, size_t end) {
    return (span){first, smaller(most, end - first)};
}

static inline size_t parts_of(size_t size, size_t largest) {
    return (size + largest - 1) / largest;
}

/* Even parts of at most `most`, each a multiple of `unit`, and at least `fewest` if the size allows. */
static inline size_t part_size(size_t size, size_t most, size_t unit, size_t fewest) {
    return parts_of(size, larger(parts_of(size, most), fewest) * unit) * unit;
}

#endif
