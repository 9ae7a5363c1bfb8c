/* The integer grids of GGUF and MLX, as they store them. Like grid.h, this is shared by all back ends. */
#ifndef OQ_KERNELS_ENGINE_GRID_H
#define OQ_KERNELS_ENGINE_GRID_H

#include "kernels/grid.h"

/* In GGUF's K types this many neighbouring weights form a super-block. Each of its groups' scales and offsets is a
 * small integer times the super-block's own two, which ggml calls d and dmin. */
#define OQ_SUPER_BLOCK ((size_t)256)
#define OQ_MIN_ENGINE_GROUP ((size_t)16)
#define OQ_MIN_SUPER_SCALE 0x1p-24F

typedef struct {
    float scale, offset;
} oq_super_scales;

/* The nearest scale that can be stored. It is never 0, so that `zero` can stand for the offset. */
OQ_SHARED float oq_engine_scale(const oq_grid *grid, oq_super_scales super_scales, float scale) {
    float size = fabsf(scale);
    size = grid->max_sub_scale
               ? super_scales.scale * oq_within(rintf(size / super_scales.scale), 1, (float)grid->max_sub_scale)
               : oq_stored_scale(grid, size);
    return scale < 0 ? -size : size;
}

/* With such a scale, the grid whose middle comes nearest to `centre`. */
OQ_SHARED oq_group_grid oq_engine_grid(const oq_grid *grid, oq_super_scales super_scales, float scale, float centre) {
    float top = oq_grid_top(grid), offset = oq_within(scale * top / 2 - centre, 0, OQ_MAX_SCALE);
    offset = grid->max_sub_scale
                 ? super_scales.offset * oq_within(rintf(offset / super_scales.offset), 0, (float)grid->max_sub_scale)
                 : oq_round_to(grid->scale_type, offset);
    oq_group_grid fit = {scale, grid->symmetric ? (top + 1) / 2 : offset / scale};
    return fit;
}

/* The magnitudes of the outermost levels that face each end of a range, on a mirrored grid. */
OQ_SHARED oq_bounds oq_mirrored_ends(const oq_grid *grid, bool mirrored) {
    float half = (oq_grid_top(grid) + 1) / 2;
    oq_bounds ends = {mirrored ? half : half - 1, mirrored ? half - 1 : half};
    return ends;
}

/* A mirrored grid turns its longer side toward the further end of the range. */
OQ_SHARED float oq_signed_scale(const oq_grid *grid, oq_bounds range) {
    if (!grid->symmetric)
        return oq_exact_scale(grid, range);
    bool mirrored = range.high > -range.low;
    oq_bounds ends = oq_mirrored_ends(grid, mirrored);
    float size = fmaxf(range.high / ends.high, -range.low / ends.low);
    return mirrored ? -size : size;
}

/* Of the smallest scale whose outermost levels, `ends`, cover a range. Rounding it counts as slope 1. */
OQ_SHARED oq_bounds oq_covering_scale_backward(oq_bounds ends, bool mirrored, oq_bounds range, float d_scale) {
    float by_high = range.high / ends.high, by_low = -range.low / ends.low, d_size = mirrored ? -d_scale : d_scale;
    float share = by_high > by_low ? 1 : by_high < by_low ? 0 : 0.5F;
    oq_bounds d_range = {share * d_size / ends.high, (share - 1) * d_size / ends.low};
    return d_range;
}

OQ_SHARED float oq_super_scale_for(const oq_grid *grid, float largest) {
    return oq_round_to(grid->scale_type,
                       oq_within(largest / (float)grid->max_sub_scale, OQ_MIN_SUPER_SCALE, OQ_MAX_SCALE));
}

/* A run is a super-block, or else one group. */
OQ_SHARED size_t oq_run_columns(const oq_grid *grid) {
    return grid->max_sub_scale ? OQ_SUPER_BLOCK : grid->group_size;
}

/* The grid of w = code * scale + bias. With a scale of 0 the group's codes become 0, since then they mean nothing. */
OQ_SHARED oq_group_grid oq_affine_grid(float scale, float bias, uint8_t *codes, size_t count) {
    if (scale == 0)
        memset(codes, 0, count);
    oq_group_grid fit = {scale != 0 ? scale : 1, scale != 0 ? -bias / scale : -bias};
    return fit;
}

#endif
