/* The integer grid w = (code - zero) * scale, and how a group of weights gets its scale and zero point.
 * Every back end uses these functions, compiled without fused multiply-adds, so all choose the same codes. */
#ifndef OQ_KERNELS_GRID_H
#define OQ_KERNELS_GRID_H

#include <stdbool.h>

#include "kernels/float_types.h"

/* Within these bounds a bf16 scale is exact in f16 too, so every format can hold the same grid. */
#define OQ_MIN_SCALE 0x1p-17F
#define OQ_MAX_SCALE 65280.0F

/* Engines' own grids go beyond whole zero points and positive scales; see engine_grid.h. The fake-quant op treats them
 * all as plain, unless it is given their codes. */
typedef enum {
    OQ_PLAIN_GRID,
    OQ_MIRRORED_GRID, /* symmetric, with scales of either sign */
    OQ_OFFSET_GRID,   /* w = code * scale - offset, with the offset in scale_type too; `zero` is then offset / scale */
} oq_grid_kind;

typedef struct {
    int bits;                 /* 2 to 8; 0 leaves the weights in floating point */
    size_t group_size;        /* consecutive inputs that share a scale; the last group of a row may be shorter */
    bool symmetric;           /* the zero point is 2^(bits-1) */
    oq_float_type scale_type; /* scales are rounded to this type before any code is chosen */
    oq_grid_kind kind;
    int max_sub_scale; /* unless 0, scales and offsets are whole multiples, up to this, of two super-scales */
} oq_grid;

OQ_SHARED float oq_grid_top(const oq_grid *grid) {
    return (float)((1 << grid->bits) - 1);
}

OQ_SHARED size_t oq_grid_groups(const oq_grid *grid, size_t columns) {
    return (columns + grid->group_size - 1) / grid->group_size;
}

/* The range that a group keeps, or the loss's gradient with respect to its ends. low <= 0 <= high for a range. */
typedef struct {
    float high, low;
} oq_bounds;

typedef struct {
    float scale, zero;
} oq_group_grid;

OQ_SHARED float oq_exact_scale(const oq_grid *grid, oq_bounds range) {
    float span = grid->symmetric ? 2 * (range.high > -range.low ? range.high : -range.low) : range.high - range.low;
    return span / oq_grid_top(grid);
}

OQ_SHARED float oq_stored_scale(const oq_grid *grid, float scale) {
    return oq_round_to(grid->scale_type, scale < OQ_MIN_SCALE   ? OQ_MIN_SCALE
                                         : scale > OQ_MAX_SCALE ? OQ_MAX_SCALE
                                                                : scale);
}

OQ_SHARED oq_group_grid oq_fit_group(const oq_grid *grid, oq_bounds range) {
    float top = oq_grid_top(grid);
    oq_group_grid fit;
    fit.scale = oq_stored_scale(grid, oq_exact_scale(grid, range));
    fit.zero = grid->symmetric ? (top + 1) / 2 : rintf((0 - range.low) / fit.scale);
    fit.zero = fit.zero > top ? top : fit.zero;
    return fit;
}

#define OQ_MIN_TOKEN_SCALE 1e-30F

/* The grid of one token's activations, as compressed-tensors fits it. Its scale is never stored, so never rounded. */
OQ_SHARED oq_group_grid oq_fit_token(int bits, bool symmetric, oq_bounds extremes) {
    oq_grid grid = {bits, 1, symmetric, OQ_F32, OQ_PLAIN_GRID, 0};
    float top = oq_grid_top(&grid), scale = oq_exact_scale(&grid, extremes);
    oq_group_grid fit;
    fit.scale = scale < OQ_MIN_TOKEN_SCALE ? 1 : scale;
    fit.zero = symmetric ? (top + 1) / 2 : rintf((0 - extremes.low) / fit.scale);
    fit.zero = fit.zero > top ? top : fit.zero;
    return fit;
}

#define OQ_MAX_REMAINDER 0.49F

/* How far, in steps, a weight lay from its level. As an offset it leaves the code as it is, even for a clipped one. */
OQ_SHARED float oq_remainder(float in_steps, float level) {
    float miss = in_steps - level;
    return miss < -OQ_MAX_REMAINDER ? -OQ_MAX_REMAINDER : miss > OQ_MAX_REMAINDER ? OQ_MAX_REMAINDER : miss;
}

/* A symmetric scale follows the end that lies further out. `slope` is one over the top code, or 0 for a fixed scale. */
OQ_SHARED oq_bounds oq_symmetric_scale_backward(oq_bounds range, float slope, float d_scale) {
    float share = range.high > -range.low ? 1 : range.high < -range.low ? 0 : 0.5F;
    oq_bounds d_range = {2 * slope * share * d_scale, 2 * slope * (share - 1) * d_scale};
    return d_range;
}

/* Carries gradients from a group's scale and zero point back to its range. Each rounding counts as slope 1; giving
 * the zero point that slope too is what lets the two ends move apart. */
OQ_SHARED oq_bounds oq_fit_group_backward(const oq_grid *grid, oq_bounds range, float d_scale, float d_zero) {
    float exact = oq_exact_scale(grid, range), scale = oq_fit_group(grid, range).scale;
    float slope = exact >= OQ_MIN_SCALE && exact <= OQ_MAX_SCALE ? 1 / oq_grid_top(grid) : 0;
    if (grid->symmetric)
        return oq_symmetric_scale_backward(range, slope, d_scale);
    oq_bounds d_range;
    d_range.high = slope * (d_scale + d_zero * range.low / (scale * scale));
    d_range.low = -d_range.high - d_zero / scale;
    return d_range;
}

/* The same for a token. Its scale has no bounds and cannot be squared, so the zero point's gradient comes divided by
 * -scale: `d_clipped` is the sum of the gradients of the clipped elements. */
OQ_SHARED oq_bounds oq_fit_token_backward(int bits, bool symmetric, oq_bounds extremes, float d_scale,
                                          float d_clipped) {
    oq_grid grid = {bits, 1, symmetric, OQ_F32, OQ_PLAIN_GRID, 0};
    float scale = oq_exact_scale(&grid, extremes), slope = 1 / oq_grid_top(&grid);
    oq_bounds d_extremes = {0, 0};
    if (scale < OQ_MIN_TOKEN_SCALE)
        return d_extremes;
    if (symmetric)
        return oq_symmetric_scale_backward(extremes, slope, d_scale);
    d_extremes.high = slope * (d_scale - d_clipped * (extremes.low / scale));
    d_extremes.low = d_clipped - d_extremes.high;
    return d_extremes;
}

#endif
