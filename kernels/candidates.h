/* The grids that error feedback tries for each group. */
#ifndef OQ_KERNELS_CANDIDATES_H
#define OQ_KERNELS_CANDIDATES_H

#include "kernels/group_fit.h"

#define OQ_CANDIDATES 32

/* On a plain grid: 16 scales, each with the two zero points that come
 * nearest to centring the range, or else 32 scales. The fewer the levels, the further down the scales reach. */
OQ_SHARED oq_group_grid oq_plain_candidate(const oq_grid *grid, oq_bounds extremes, int index) {
    float spacing = grid->bits <= 4 ? 0.06F - 0.01F * (float)grid->bits : grid->bits == 5 ? 0.012F : 0.008F;
    float place = (float)(grid->symmetric ? index : index - index % 2) / 2, top = oq_grid_top(grid);
    float unclipped_place = (float)(grid->bits < 6 ? grid->bits - 2 : 4);
    oq_group_grid fit;
    fit.scale = oq_stored_scale(grid, oq_exact_scale(grid, extremes) * (1 + (unclipped_place - place) * spacing));
    float zero = floorf((top - (extremes.high + extremes.low) / fit.scale) / 2) + (float)(index % 2);
    fit.zero = grid->symmetric ? (top + 1) / 2 : zero > top ? top : zero > 0 ? zero : 0;
    return fit;
}

/* On an engine's: 16 scales with either sign, or 8 scales with 4 offsets each. Its groups are short, and so clip less.
 */
OQ_SHARED oq_group_grid oq_engine_candidate(const oq_grid *grid, oq_super_scales super_scales, oq_bounds extremes,
                                            int index) {
    float spacing = grid->bits <= 4 ? 0.06F - 0.01F * (float)grid->bits : grid->bits == 5 ? 0.012F : 0.008F;
    float nth = (float)(index - index % 4) / 4, with_offset = grid->bits < 4 ? 1.25F * nth : 0.9F * nth - 2;
    float place = grid->symmetric ? (float)(index - index % 2) / 2 - 5 : with_offset;
    float scale = oq_exact_scale(grid, extremes) * (1 - place * spacing);
    scale = oq_engine_scale(grid, super_scales, grid->symmetric && index % 2 ? -scale : scale);
    return oq_engine_grid(grid, super_scales, scale,
                          (extremes.high + extremes.low) / 2 + scale * 0.2F * ((float)(index % 4) - 1.5F));
}

/* On a table's, larger scales too, since they put a group's largest weights on other levels: in FP4 on 4 in place of 6
 * (Cook et al. 2025, arXiv:2512.02010). IQ4 tries 16 scales with either sign. FP8 has nothing to gain. */
OQ_SHARED oq_group_grid oq_table_candidate(const oq_grid *grid, float super_scale, oq_bounds extremes, int index) {
    oq_grid_traits traits = oq_describe_grid(grid->kind);
    bool mirrored = traits.signed_scales && index % 2;
    float factor = 1;
    if (traits.levels == OQ_IQ4_LEVELS)
        factor = 0.85F + 0.0125F * (float)(index - index % 2);
    else if (traits.levels == OQ_FP4_LEVELS)
        factor = 0.7F + 0.04F * (float)index;
    float size = oq_stored_table_scale(grid, super_scale, oq_covering_scale(grid->kind, extremes, mirrored) * factor);
    oq_group_grid fit = {mirrored ? -size : size, 0};
    return fit;
}

/* `super_scales` is read only if the grid has them. */
OQ_SHARED oq_group_grid oq_candidate_grid(const oq_grid *grid, const oq_super_scales *super_scales, oq_bounds extremes,
                                          int index) {
    oq_super_scales none = {0, 0};
    if (oq_is_table(grid->kind))
        return oq_table_candidate(grid, grid->max_sub_scale ? super_scales->scale : 0, extremes, index);
    return grid->kind == OQ_PLAIN_GRID
               ? oq_plain_candidate(grid, extremes, index)
               : oq_engine_candidate(grid, grid->max_sub_scale ? *super_scales : none, extremes, index);
}

#endif
