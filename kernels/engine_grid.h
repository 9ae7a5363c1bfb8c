/* The grids of GGUF and MLX, as they store them. Like grid.h, this is shared by all back ends. */
#ifndef OQ_KERNELS_ENGINE_GRID_H
#define OQ_KERNELS_ENGINE_GRID_H

#include "kernels/grid.h"

/* This many neighbouring weights share their units. */
#define OQ_UNIT_COLUMNS ((size_t)256)
#define OQ_MIN_ENGINE_GROUP ((size_t)16)
#define OQ_MIN_UNIT 0x1p-24F

typedef struct {
    float step, offset;
} oq_units;

OQ_SHARED float oq_within(float value, float low, float high) {
    return value > high ? high : value > low ? value : low;
}

/* The nearest step that can be stored. It is never 0, so that `zero` can stand for the offset. */
OQ_SHARED float oq_engine_step(const oq_grid *grid, oq_units units, float step) {
    float size = fabsf(step);
    size = grid->most_units ? units.step * oq_within(rintf(size / units.step), 1, (float)grid->most_units)
                            : oq_stored_step(grid, size);
    return step < 0 ? -size : size;
}

/* With such a step, the grid whose middle comes nearest to `centre`. */
OQ_SHARED oq_group_grid oq_engine_grid(const oq_grid *grid, oq_units units, float step, float centre) {
    float top = oq_grid_top(grid), offset = oq_within(step * top / 2 - centre, 0, OQ_MAX_STEP);
    offset = grid->most_units ? units.offset * oq_within(rintf(offset / units.offset), 0, (float)grid->most_units)
                              : oq_round_to(grid->step_type, offset);
    oq_group_grid fit = {step, grid->symmetric ? (top + 1) / 2 : offset / step};
    return fit;
}

/* A mirrored grid turns its longer side toward the further end of the range. */
OQ_SHARED float oq_signed_step(const oq_grid *grid, oq_bounds range) {
    if (!grid->symmetric)
        return oq_exact_step(grid, range);
    float half = (oq_grid_top(grid) + 1) / 2;
    float size = fmaxf(fmaxf(range.high, -range.low) / half, fminf(range.high, -range.low) / (half - 1));
    return range.high > -range.low ? -size : size;
}

OQ_SHARED float oq_unit_for(const oq_grid *grid, float largest) {
    return oq_round_to(grid->step_type, oq_within(largest / (float)grid->most_units, OQ_MIN_UNIT, OQ_MAX_STEP));
}

/* How many weights oq_fit_run takes. */
OQ_SHARED size_t oq_run_columns(const oq_grid *grid) {
    return grid->most_units ? OQ_UNIT_COLUMNS : grid->group_size;
}

/* Fits the grids of a run's groups to their extremes, or to the shares of those that `keep` gives. */
OQ_SHARED oq_units oq_fit_run(const oq_grid *grid, const float *weights, const float *keep, oq_group_grid *fits) {
    oq_bounds ranges[OQ_UNIT_COLUMNS / OQ_MIN_ENGINE_GROUP];
    oq_units units = {0, 0};
    size_t size = grid->group_size, groups = oq_run_columns(grid) / size;
    for (size_t g = 0; g < groups; g++) {
        oq_bounds range = {0, 0};
        for (size_t j = g * size; j < (g + 1) * size; j++) {
            range.high = weights[j] > range.high ? weights[j] : range.high;
            range.low = weights[j] < range.low ? weights[j] : range.low;
        }
        range.high *= keep ? keep[2 * g] : 1;
        range.low *= keep ? keep[2 * g + 1] : 1;
        ranges[g] = range;
        units.step = fmaxf(units.step, fabsf(oq_signed_step(grid, range)));
        units.offset = fmaxf(units.offset, -range.low);
    }
    if (grid->most_units) {
        units.step = oq_unit_for(grid, units.step);
        units.offset = oq_unit_for(grid, units.offset);
    }
    for (size_t g = 0; g < groups; g++)
        fits[g] = oq_engine_grid(grid, units, oq_engine_step(grid, units, oq_signed_step(grid, ranges[g])),
                                 (ranges[g].high + ranges[g].low) / 2);
    return units;
}

OQ_SHARED float oq_nearest_code(const oq_grid *grid, oq_group_grid fit, float weight) {
    return rintf(oq_within(weight / fit.step + fit.zero, 0, oq_grid_top(grid)));
}

/* The grid of w = code * step + bias. With a step of 0 the group's codes become 0, since then they mean nothing. */
OQ_SHARED oq_group_grid oq_affine_grid(float step, float bias, uint8_t *codes, size_t count) {
    if (step == 0)
        memset(codes, 0, count);
    oq_group_grid fit = {step != 0 ? step : 1, step != 0 ? -bias / step : -bias};
    return fit;
}

#endif
