/* The way back through rounding, for a group of weights or a token.
 *
 * An element inside the range passes its gradient on, and the scale feels its rounding error. A clipped element feels
 * nothing, while the scale and the zero point feel the edge of the grid. The extreme elements also move the range. */
#ifndef OQ_KERNELS_CPU_STRAIGHT_THROUGH_H
#define OQ_KERNELS_CPU_STRAIGHT_THROUGH_H

#include "kernels/cpu/vector/tables.h"

typedef struct {
    oq_bounds extremes;
    float scale, lowest, highest; /* the last two in steps */
    oq_level_set set;
    bool is_shifted; /* the zero point is added before rounding, since it may be a fraction */
    float shift;
} levels;

INLINE levels levels_of(const oq_grid *grid, oq_group_grid fit, oq_bounds extremes) {
    return (levels){extremes, fit.scale, -fit.zero, oq_grid_top(grid) - fit.zero, OQ_INTEGERS, false, 0};
}

INLINE levels engine_levels(const oq_grid *grid, oq_group_grid fit, oq_bounds extremes) {
    return (levels){extremes, fit.scale, 0, oq_grid_top(grid), OQ_INTEGERS, true, fit.zero};
}

INLINE levels table_levels(oq_level_set set, oq_group_grid fit, oq_bounds extremes) {
    oq_level_traits type = oq_describe_levels(set);
    return (levels){extremes, fit.scale, type.lowest - type.margin, type.highest + type.margin, set, false, 0};
}

/* What `lowest` and `highest` bound. */
INLINE vec place_at(levels fit, vec in_steps) {
    return fit.set != OQ_INTEGERS ? in_steps : round_even(fit.is_shifted ? in_steps + fit.shift : in_steps);
}

INLINE vec level_at(levels fit, vec in_steps) {
    if (fit.set != OQ_INTEGERS)
        return nearest_levels(fit.set, in_steps);
    vec place = clamp(place_at(fit, in_steps), fit.lowest, fit.highest);
    return fit.is_shifted ? place - fit.shift : place;
}

INLINE mask is_inside(levels fit, vec in_steps) {
    vec place = place_at(fit, in_steps);
    return (place >= fit.lowest) & (place <= fit.highest);
}

/* Each is still to be summed over its lanes. */
typedef struct {
    vec d_scale, d_clipped, ties_high, ties_low;
} rounding_sums;

INLINE rounding_sums rounding_sums_of(levels fit, const float *x, const float *d_y, size_t count) {
    rounding_sums sums = {0};
    for (size_t i = 0; i < count; i += LANES) {
        vec value = load(x + i, count - i), gradient = load(d_y + i, count - i), in_steps = value / fit.scale;
        vec level = level_at(fit, in_steps);
        mask inside =
            fit.set == OQ_INTEGERS && !fit.is_shifted ? level == round_even(in_steps) : is_inside(fit, in_steps);
        sums.d_scale += gradient * (level - where(inside, in_steps));
        sums.d_clipped += where(~inside, gradient);
        sums.ties_high += where(value == fit.extremes.high, splat(1));
        sums.ties_low += where(value == fit.extremes.low, splat(1));
    }
    return sums;
}

/* What each element at an extreme gets. An end that is pinned at zero belongs to no element. */
INLINE oq_bounds shared_among_ties(levels fit, const rounding_sums *sums, oq_bounds d_extremes) {
    return (oq_bounds){fit.extremes.high > 0 ? d_extremes.high / sum_of(sums->ties_high) : 0,
                       fit.extremes.low < 0 ? d_extremes.low / sum_of(sums->ties_low) : 0};
}

INLINE vec unrounded_gradient(levels fit, oq_bounds d_tied, vec x, vec d_y) {
    return where(is_inside(fit, x / fit.scale), d_y) +
           (where(x == fit.extremes.high, splat(d_tied.high)) + where(x == fit.extremes.low, splat(d_tied.low)));
}

#endif
