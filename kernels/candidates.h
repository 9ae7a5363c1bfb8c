/* The grids that error feedback tries for each group. */
#ifndef OQ_KERNELS_CANDIDATES_H
#define OQ_KERNELS_CANDIDATES_H

#include "kernels/engine_grid.h"

#define OQ_CANDIDATES 32

/* On a plain grid: 16 steps, each with the two zero points that come
 * nearest to centring the range, or else 32 steps. The fewer the levels, the further down the steps reach. */
OQ_SHARED oq_group_grid oq_plain_candidate(const oq_grid *grid, oq_bounds extremes, int index) {
    float spacing = grid->bits <= 4 ? 0.06F - 0.01F * (float)grid->bits : grid->bits == 5 ? 0.012F : 0.008F;
    float place = (float)(grid->symmetric ? index : index - index % 2) / 2, top = oq_grid_top(grid);
    float unclipped_place = (float)(grid->bits < 6 ? grid->bits - 2 : 4);
    oq_group_grid fit;
    fit.step = oq_stored_step(grid, oq_exact_step(grid, extremes) * (1 + (unclipped_place - place) * spacing));
    float zero = floorf((top - (extremes.high + extremes.low) / fit.step) / 2) + (float)(index % 2);
    fit.zero = grid->symmetric ? (top + 1) / 2 : zero > top ? top : zero > 0 ? zero : 0;
    return fit;
}

/* On an engine's: 16 steps with either sign, or 8 steps with 4 offsets each. Its groups are short, and so clip less. */
OQ_SHARED oq_group_grid oq_engine_candidate(const oq_grid *grid, oq_units units, oq_bounds extremes, int index) {
    float spacing = grid->bits <= 4 ? 0.06F - 0.01F * (float)grid->bits : grid->bits == 5 ? 0.012F : 0.008F;
    float place = grid->symmetric ? (float)(index - index % 2) / 2 - 5 : 1.25F * (float)(index - index % 4) / 4;
    float step = oq_exact_step(grid, extremes) * (1 - place * spacing);
    step = oq_engine_step(grid, units, grid->symmetric && index % 2 ? -step : step);
    return oq_engine_grid(grid, units, step,
                          (extremes.high + extremes.low) / 2 + step * 0.2F * ((float)(index % 4) - 1.5F));
}

/* `units` is read only if the grid has them. */
OQ_SHARED oq_group_grid oq_candidate_grid(const oq_grid *grid, const oq_units *units, oq_bounds extremes, int index) {
    oq_units none = {0, 0};
    return grid->kind == OQ_PLAIN_GRID ? oq_plain_candidate(grid, extremes, index)
                                       : oq_engine_candidate(grid, grid->most_units ? *units : none, extremes, index);
}

#endif
