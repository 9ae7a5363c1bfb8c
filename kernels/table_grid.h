/* How a group gets its scale, on a grid whose levels come from a table. Like grid.h, this is shared by all back ends.
 */
#ifndef OQ_KERNELS_TABLE_GRID_H
#define OQ_KERNELS_TABLE_GRID_H

#include "kernels/engine_grid.h"

/* Its power of two is exact in f16. */
#define OQ_MAX_TABLE_SCALE 0x1p15F

/* A grid with signed scales turns its longer side, which is the negative one, toward the further end of the range. */
OQ_SHARED bool oq_is_mirrored(oq_grid_kind kind, oq_bounds range) {
    return oq_describe_grid(kind).signed_scales && range.high > -range.low;
}

/* The magnitudes of the outermost levels that face each end of a range. */
OQ_SHARED oq_bounds oq_outermost_levels(oq_grid_kind kind, bool mirrored) {
    oq_level_traits levels = oq_describe_levels(oq_levels_of(kind));
    oq_bounds ends = {mirrored ? -levels.lowest : levels.highest, mirrored ? levels.highest : -levels.lowest};
    return ends;
}

/* The magnitude of the smallest scale that clips nothing. */
OQ_SHARED float oq_covering_scale(oq_grid_kind kind, oq_bounds range, bool mirrored) {
    oq_bounds ends = oq_outermost_levels(kind, mirrored);
    return fmaxf(range.high / ends.high, -range.low / ends.low);
}

OQ_SHARED float oq_exact_table_scale(oq_grid_kind kind, oq_bounds range) {
    return oq_covering_scale(kind, range, oq_is_mirrored(kind, range));
}

OQ_SHARED oq_bounds oq_table_scale_backward(oq_grid_kind kind, oq_bounds range, float d_scale) {
    bool mirrored = oq_is_mirrored(kind, range);
    return oq_covering_scale_backward(oq_outermost_levels(kind, mirrored), mirrored, range, d_scale);
}

/* As in compressed-tensors, MXFP4 clips a group whose largest value comes to less than 7. FP8 has levels to spare. */
OQ_SHARED float oq_power_for(oq_grid_kind kind, float size) {
    return oq_levels_of(kind) == OQ_FP4_LEVELS ? oq_power_of_two_below(size * (12.0F / 7) * (1 + 0x1p-22F))
                                               : oq_power_of_two_above(size);
}

/* The magnitude that is stored for this one. `super_scale` is read only if the grid has them. */
OQ_SHARED float oq_stored_table_scale(const oq_grid *grid, float super_scale, float size) {
    oq_scale_coding coding = oq_describe_grid(grid->kind).scales;
    oq_super_scales super_scales = {super_scale, 0};
    if (coding == OQ_FLOAT_SCALES)
        return oq_engine_scale(grid, super_scales, size);
    size = oq_within(size, OQ_MIN_SCALE, OQ_MAX_TABLE_SCALE);
    return coding == OQ_E4M3_SCALES ? oq_round_mantissa(size, 3) : oq_power_for(grid->kind, size);
}

OQ_SHARED oq_group_grid oq_fit_table_group(const oq_grid *grid, float super_scale, oq_bounds range) {
    float size = oq_stored_table_scale(grid, super_scale, oq_exact_table_scale(grid->kind, range));
    oq_group_grid fit = {oq_is_mirrored(grid->kind, range) ? -size : size, 0};
    return fit;
}

/* The grid of some of a token's activations, as compressed-tensors fits it. `stored` is the number that calibration
 * left in the file, or 0 for none: FP8's own scale, or NVFP4's global one, which divides. */
OQ_SHARED oq_group_grid oq_fit_table_token(oq_grid_kind kind, oq_bounds extremes, float stored) {
    oq_scale_coding coding = oq_describe_grid(kind).scales;
    float size = oq_exact_table_scale(kind, extremes);
    oq_group_grid fit = {size < OQ_MIN_TOKEN_SCALE ? 1 : size, 0};
    if (coding == OQ_E8M0_SCALES) {
        fit.scale = oq_power_for(kind, fit.scale);
    } else if (stored == 0) {
        fit.scale = coding == OQ_E4M3_SCALES ? oq_round_mantissa(fit.scale, 3) : fit.scale;
    } else if (coding == OQ_E4M3_SCALES) {
        float local = oq_from_e4m3(oq_to_e4m3(stored * size));
        fit.scale = (local != 0 ? local : 0.125F) / stored;
    } else {
        fit.scale = stored;
    }
    return fit;
}

/* As oq_remainder, in units of the gap to the next level on that side. */
OQ_SHARED float oq_table_remainder(oq_level_set set, float x, float code) {
    float level = oq_level_of_code(set, code), next = code + (x < level ? -1.0F : 1.0F);
    next = next < 0 || next > oq_describe_levels(set).top ? 2 * code - next : next;
    return oq_remainder((x - level) / fabsf(oq_level_of_code(set, next) - level), 0);
}

#endif
