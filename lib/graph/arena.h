/* Hands out aligned pieces of one allocation. With no base it only measures, so the code that lays memory out is also
 * the code that predicts its size. */
#ifndef OQ_GRAPH_ARENA_H
#define OQ_GRAPH_ARENA_H

#include <stddef.h>

typedef struct {
    char *base;
    size_t used;
} oq_arena;

typedef struct {
    oq_arena device, host;
} oq_arenas;

static inline size_t oq_aligned(size_t bytes) {
    return (bytes + 255) / 256 * 256;
}

/* The address `offset` bytes into `base`, or NULL while measuring. */
static inline void *oq_offset(void *base, size_t offset) {
    return base ? (char *)base + offset : NULL;
}

static inline void *oq_take(oq_arena *arena, size_t count, size_t size) {
    void *piece = oq_offset(arena->base, arena->used);
    arena->used += oq_aligned(count * size);
    return piece;
}

#endif
