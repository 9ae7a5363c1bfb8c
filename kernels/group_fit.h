/* How a group of weights gets its grid, of whichever kind, and the way back. Every back end uses these functions. */
#ifndef OQ_KERNELS_GROUP_FIT_H
#define OQ_KERNELS_GROUP_FIT_H

#include "kernels/table_grid.h"

/* The larger of `so_far` and what a group needs. LWC's clipping does not count: under super-scales that it had
 * narrowed, error feedback could no longer give the widest group its whole range. */
OQ_SHARED oq_super_scales oq_widen_super_block(const oq_grid *grid, oq_super_scales so_far, oq_bounds extremes) {
    float size =
        oq_is_table(grid->kind) ? oq_exact_table_scale(grid->kind, extremes) : fabsf(oq_signed_scale(grid, extremes));
    oq_super_scales wider = {fmaxf(so_far.scale, size), fmaxf(so_far.offset, -extremes.low)};
    return wider;
}

OQ_SHARED oq_super_scales oq_super_scales_for(const oq_grid *grid, oq_super_scales largest) {
    oq_super_scales stored = {oq_super_scale_for(grid, largest.scale),
                              oq_is_table(grid->kind) ? 0 : oq_super_scale_for(grid, largest.offset)};
    return stored;
}

/* `super_scales` count only if the grid has them. */
OQ_SHARED oq_group_grid oq_fit_range(const oq_grid *grid, oq_super_scales super_scales, oq_bounds range) {
    if (grid->kind == OQ_PLAIN_GRID)
        return oq_fit_group(grid, range);
    if (oq_is_table(grid->kind))
        return oq_fit_table_group(grid, super_scales.scale, range);
    float scale = oq_engine_scale(grid, super_scales, oq_signed_scale(grid, range));
    return oq_engine_grid(grid, super_scales, scale, (range.high + range.low) / 2);
}

/* `d_scale` is at a fixed zero point, and `d_clipped` is the sum of the clipped weights' gradients. */
OQ_SHARED oq_bounds oq_fit_range_backward(const oq_grid *grid, oq_bounds range, oq_group_grid fit, float d_scale,
                                          float d_clipped) {
    if (grid->kind == OQ_PLAIN_GRID)
        return oq_fit_group_backward(grid, range, d_scale, -fit.scale * d_clipped);
    if (oq_is_table(grid->kind))
        return oq_table_scale_backward(grid->kind, range, d_scale);
    if (grid->symmetric)
        return oq_covering_scale_backward(oq_mirrored_ends(grid, fit.scale < 0), fit.scale < 0, range, d_scale);
    float d_high = (d_scale + fit.zero * d_clipped) / oq_grid_top(grid);
    oq_bounds d_range = {d_high, d_clipped - d_high};
    return d_range;
}

/* Fits the grids of a run's groups to their extremes. */
OQ_SHARED oq_super_scales oq_fit_run(const oq_grid *grid, const float *weights, oq_group_grid *fits) {
    oq_bounds ranges[OQ_SUPER_BLOCK / OQ_MIN_ENGINE_GROUP];
    oq_super_scales super_scales = {0, 0};
    size_t size = grid->group_size, groups = oq_run_columns(grid) / size;
    for (size_t g = 0; g < groups; g++) {
        oq_bounds range = {0, 0};
        for (size_t j = g * size; j < (g + 1) * size; j++) {
            range.high = weights[j] > range.high ? weights[j] : range.high;
            range.low = weights[j] < range.low ? weights[j] : range.low;
        }
        ranges[g] = range;
        super_scales = oq_widen_super_block(grid, super_scales, range);
    }
    if (grid->max_sub_scale)
        super_scales = oq_super_scales_for(grid, super_scales);
    for (size_t g = 0; g < groups; g++)
        fits[g] = oq_fit_range(grid, super_scales, ranges[g]);
    return super_scales;
}

/* ---- Scales that learn ---- */

/* The groups of a super-block keep their small integers, and learn together through their super-scales. */
OQ_SHARED size_t oq_groups_in_run(const oq_grid *grid) {
    return oq_run_columns(grid) / grid->group_size;
}

OQ_SHARED oq_super_scales oq_rescaled_super_block(const oq_grid *grid, oq_super_scales was, float factor) {
    oq_super_scales now = {
        oq_round_to(grid->scale_type, oq_within(was.scale * factor, OQ_MIN_SUPER_SCALE, OQ_MAX_SCALE)),
        oq_round_to(grid->scale_type, oq_within(was.offset * factor, OQ_MIN_SUPER_SCALE, OQ_MAX_SCALE))};
    return now;
}

/* A scale keeps its sign, and an offset follows it. `super_scales` is read only if the grid has them. */
OQ_SHARED oq_group_grid oq_rescaled(const oq_grid *grid, const oq_super_scales *super_scales, oq_group_grid fit,
                                    float factor) {
    float offset = fit.zero * fit.scale;
    if (grid->max_sub_scale) {
        oq_super_scales now = oq_rescaled_super_block(grid, *super_scales, factor);
        fit.scale = now.scale * rintf(fit.scale / super_scales->scale);
        if (grid->kind == OQ_OFFSET_GRID)
            fit.zero = now.offset * rintf(offset / super_scales->offset) / fit.scale;
        return fit;
    }
    fit.scale = copysignf(oq_stored_scale(grid, fabsf(fit.scale) * factor), fit.scale);
    if (grid->kind == OQ_OFFSET_GRID)
        fit.zero = oq_round_to(grid->scale_type, fminf(offset * factor, OQ_MAX_SCALE)) / fit.scale;
    return fit;
}

#endif
