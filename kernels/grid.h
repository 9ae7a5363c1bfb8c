/* A grid is the values that a group of weights may take, w = level * scale. Its kind says which levels there are and
 * how a scale is stored. The levels are the integers code - zero, or else a table of levels.h.
 * Every back end uses these functions, compiled without fused multiply-adds, so all choose the same codes. */
#ifndef OQ_KERNELS_GRID_H
#define OQ_KERNELS_GRID_H

#include "kernels/levels.h"

/* Within these bounds a bf16 scale is exact in f16 too, so every format can hold the same grid. */
#define OQ_MIN_SCALE 0x1p-17F
#define OQ_MAX_SCALE 65280.0F

typedef enum {
    OQ_PLAIN_GRID,
    OQ_MIRRORED_GRID, /* symmetric, with scales of either sign */
    OQ_OFFSET_GRID,   /* w = code * scale - offset, with the offset in scale_type too; `zero` is then offset / scale */
    OQ_IQ4_GRID,
    OQ_NVFP4_GRID,
    OQ_MXFP4_GRID,
    OQ_FP8_GRID,
    OQ_SHARED_FP8_GRID, /* in the file, one scale serves a whole tensor or a square block */
} oq_grid_kind;

typedef enum {
    OQ_FLOAT_SCALES, /* in the grid's scale_type, or whole multiples of a super-scale in that type */
    OQ_E4M3_SCALES,  /* with three bits of mantissa */
    OQ_E8M0_SCALES,  /* powers of two */
} oq_scale_coding;

typedef struct {
    oq_level_set levels;
    oq_scale_coding scales;
    bool signed_scales;

    /* The file has a scale that many rows share. It is a power of two, which moves only exponents, so that each row can
     * be calibrated without knowing it. */
    bool has_outer_scale;
} oq_grid_traits;

OQ_SHARED oq_grid_traits oq_describe_grid(oq_grid_kind kind) {
    const oq_grid_traits plain = {OQ_INTEGERS, OQ_FLOAT_SCALES, false, false};
    const oq_grid_traits mirrored = {OQ_INTEGERS, OQ_FLOAT_SCALES, true, false};
    const oq_grid_traits iq4 = {OQ_IQ4_LEVELS, OQ_FLOAT_SCALES, true, false};
    const oq_grid_traits nvfp4 = {OQ_FP4_LEVELS, OQ_E4M3_SCALES, false, true};
    const oq_grid_traits mxfp4 = {OQ_FP4_LEVELS, OQ_E8M0_SCALES, false, false};
    const oq_grid_traits fp8 = {OQ_FP8_LEVELS, OQ_FLOAT_SCALES, false, false};
    const oq_grid_traits shared_fp8 = {OQ_FP8_LEVELS, OQ_E8M0_SCALES, false, true};
    switch (kind) { /* an array would lie in a GPU's slow memory */
    case OQ_MIRRORED_GRID:
        return mirrored;
    case OQ_IQ4_GRID:
        return iq4;
    case OQ_NVFP4_GRID:
        return nvfp4;
    case OQ_MXFP4_GRID:
        return mxfp4;
    case OQ_FP8_GRID:
        return fp8;
    case OQ_SHARED_FP8_GRID:
        return shared_fp8;
    default:
        return plain;
    }
}

OQ_SHARED oq_level_set oq_levels_of(oq_grid_kind kind) {
    return oq_describe_grid(kind).levels;
}

/* Whether the levels come from a table. Such a grid is symmetric, and its groups' zero points are 0. */
OQ_SHARED bool oq_is_table(oq_grid_kind kind) {
    return oq_levels_of(kind) != OQ_INTEGERS;
}

typedef struct {
    int bits;                 /* 2 to 8; 0 leaves the weights in floating point */
    size_t group_size;        /* consecutive inputs that share a scale; the last group of a row may be shorter */
    bool symmetric;           /* the zero point is 2^(bits-1) */
    oq_float_type scale_type; /* scales are rounded to this type before any code is chosen */
    oq_grid_kind kind;
    int max_sub_scale; /* unless 0, scales and offsets are whole multiples, up to this, of two super-scales */
} oq_grid;

/* The last code. The first is for code that only integers reach. */
OQ_SHARED float oq_grid_top(const oq_grid *grid) {
    return (float)((1 << grid->bits) - 1);
}

OQ_SHARED float oq_last_code(const oq_grid *grid) {
    return oq_is_table(grid->kind) ? oq_describe_levels(oq_levels_of(grid->kind)).top : oq_grid_top(grid);
}

/* Whether a scale is stored finely enough to follow a gradient. */
OQ_SHARED bool oq_scales_learn(const oq_grid *grid) {
    return oq_describe_grid(grid->kind).scales == OQ_FLOAT_SCALES;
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

/* The code of the nearest level. */
OQ_SHARED float oq_encode(const oq_grid *grid, oq_group_grid fit, float weight) {
    return oq_is_table(grid->kind) ? oq_code_of_level(oq_levels_of(grid->kind), weight / fit.scale)
                                   : rintf(oq_within(weight / fit.scale + fit.zero, 0, oq_grid_top(grid)));
}

OQ_SHARED float oq_decode(const oq_grid *grid, oq_group_grid fit, float code) {
    return (oq_is_table(grid->kind) ? oq_level_of_code(oq_levels_of(grid->kind), code) : code - fit.zero) * fit.scale;
}

/* ---- How a group on a plain grid gets its scale and zero point ---- */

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
