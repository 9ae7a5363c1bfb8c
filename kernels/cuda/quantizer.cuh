/* The quantizer's arithmetic on one chunk of a group. It gives the same bits as the CPU kernels, provided that the
 * compiler fuses no multiply-add of its own accord (nvcc --fmad=false). */
#ifndef OQ_KERNELS_CUDA_QUANTIZER_CUH
#define OQ_KERNELS_CUDA_QUANTIZER_CUH

#include <type_traits>

#include "kernels/cuda/reduce.cuh"

namespace oq {

DEVICE chunk column_scales(const oq_fake_quant_op &op, size_t column, size_t left) {
    return op.column_scale ? load(op.column_scale + column, left) : splat(1);
}

DEVICE float row_scale(const oq_fake_quant_op &op, size_t row) {
    return op.row_scale ? op.row_scale[row] : 1;
}

template <class Stored> DEVICE chunk load_folded(const oq_fake_quant_op &op, size_t row, size_t column, size_t left) {
    chunk original = load(as<Stored>(op.original) + row * op.columns + column, left);
    return original * column_scales(op, column, left) * row_scale(op, row);
}

struct span_both {
    DEVICE oq_bounds operator()(oq_bounds a, oq_bounds b) const {
        return {fmaxf(a.high, b.high), fminf(a.low, b.low)};
    }
};

/* Zero always lies in the range, so the zeros that fill a short chunk change nothing. */
DEVICE oq_bounds extremes_of(const chunk &w, oq_bounds so_far = {0, 0}) {
    for (float value : w.at)
        so_far = span_both()(so_far, {value, value});
    return so_far;
}

DEVICE oq_bounds clip_of(const oq_fake_quant_op &op, size_t group) {
    return op.clip ? oq_bounds{op.clip[2 * group], op.clip[2 * group + 1]} : oq_bounds{1, 1};
}

/* To the nearest integer, halves to even; exact below 2^22, and never -0. */
DEVICE float round_even(float x) {
    return (x + 0x1.8p23F) - 0x1.8p23F;
}

/* Lets a NaN through, so that it shows. Nested conditions would compile to branches, and lanes would diverge. */
DEVICE float bounded(float x, float lowest, float highest) {
    x = x < lowest ? lowest : x;
    return x > highest ? highest : x;
}

/* The kernels are templates over this and the two below, so that a plain grid does not pay for their registers. */
struct fitted_group {
    oq_bounds extremes, clip, range;
    oq_group_grid grid;
    float inverse_scale, lowest, highest;

    DEVICE fitted_group(const oq_grid &settings, oq_bounds of_weights, oq_bounds shares)
        : extremes(of_weights), clip(shares), range{extremes.high * clip.high, extremes.low * clip.low} {
        take(settings, oq_fit_group(&settings, range));
    }

    /* A token keeps its whole range. */
    DEVICE fitted_group(const oq_quantize_tokens_op &op, oq_bounds of_token, size_t)
        : extremes(of_token), clip{1, 1}, range(of_token) {
        take({op.bits, op.width, op.symmetric, OQ_F32, OQ_PLAIN_GRID, 0}, oq_fit_token(op.bits, op.symmetric, range));
    }

    DEVICE void take(const oq_grid &settings, oq_group_grid fit) {
        grid = fit;
        inverse_scale = 1 / fit.scale;
        lowest = -fit.zero;
        highest = oq_grid_top(&settings) - fit.zero;
    }

    /* w / scale, correctly rounded, for a third of a division's instructions: the exact remainder corrects the product
     * with the reciprocal. The bounds on the scale keep both clear of overflow. */
    DEVICE float in_steps(float w) const {
        float estimate = w * inverse_scale;
        return fmaf(fmaf(-estimate, grid.scale, w), inverse_scale, estimate);
    }

    DEVICE float clamp(float level) const {
        return bounded(level, lowest, highest);
    }

    DEVICE float level(float x) const {
        return round_even(clamp(x));
    }

    DEVICE bool is_inside(float x) const {
        return clamp(round_even(x)) == round_even(x);
    }

    DEVICE float code(float, float of_level) const {
        return fmaxf(of_level + grid.zero, 0); /* NaN has no code */
    }

    DEVICE float remainder(float x, float its_level) const {
        return oq_remainder(x, its_level);
    }

    DEVICE oq_bounds range_gradient(const oq_grid &settings, float d_scale, float d_clipped) const {
        return oq_fit_group_backward(&settings, range, d_scale, -grid.scale * d_clipped);
    }

    DEVICE oq_bounds range_gradient(const oq_quantize_tokens_op &op, float d_scale, float d_clipped) const {
        return oq_fit_token_backward(op.bits, op.symmetric, range, d_scale, d_clipped);
    }

    DEVICE void write_grid(const oq_fake_quant_op &op, size_t group) const {
        op.group_grid[group] = grid;
    }
};

struct widest {
    DEVICE oq_super_scales operator()(oq_super_scales a, oq_super_scales b) const {
        return {fmaxf(a.scale, b.scale), fmaxf(a.offset, b.offset)};
    }
};

/* What groups on all other grids share. */
struct general_group {
    oq_bounds extremes, clip, range;
    oq_super_scales super_scales = {0, 0};
    oq_group_grid grid;

    /* A grid with super-scales has narrow groups, and a warp holds just one super-block of them. */
    DEVICE general_group(const oq_grid &settings, oq_bounds of_weights, oq_bounds shares)
        : extremes(of_weights), clip(shares), range{extremes.high * clip.high, extremes.low * clip.low} {
        static_assert(WARP * CHUNK == OQ_SUPER_BLOCK);
        if (settings.max_sub_scale)
            super_scales = oq_super_scales_for(
                &settings, team_reduce(oq_widen_super_block(&settings, super_scales, extremes), WARP, widest()));
        grid = oq_fit_range(&settings, super_scales, range);
    }

    DEVICE general_group(oq_bounds of_token, oq_group_grid fit)
        : extremes(of_token), clip{1, 1}, range(of_token), grid(fit) {
    }

    DEVICE float in_steps(float w) const {
        return w / grid.scale;
    }

    DEVICE oq_bounds range_gradient(const oq_grid &settings, float d_scale, float d_clipped) const {
        return oq_fit_range_backward(&settings, range, grid, d_scale, d_clipped);
    }

    DEVICE void write_grid(const oq_fake_quant_op &op, size_t group) const {
        op.group_grid[group] = grid;
        if (op.grid.max_sub_scale && group * op.grid.group_size % OQ_SUPER_BLOCK == 0)
            op.super_scales[group * op.grid.group_size / OQ_SUPER_BLOCK] = super_scales;
    }
};

/* Integers, with a zero point that may be a fraction. */
struct engine_group : general_group {
    float top;

    DEVICE engine_group(const oq_grid &settings, oq_bounds of_weights, oq_bounds shares)
        : general_group(settings, of_weights, shares), top(oq_grid_top(&settings)) {
    }

    DEVICE float level(float x) const {
        return round_even(bounded(x + grid.zero, 0, top)) - grid.zero;
    }

    DEVICE bool is_inside(float x) const {
        float place = round_even(x + grid.zero);
        return bounded(place, 0, top) == place;
    }

    DEVICE float code(float x, float) const {
        return fmaxf(round_even(bounded(x + grid.zero, 0, top)), 0); /* NaN has no code */
    }

    DEVICE float remainder(float x, float its_level) const {
        return oq_remainder(x, its_level);
    }
};

struct table_group : general_group {
    oq_level_set set;

    DEVICE table_group(const oq_grid &settings, oq_bounds of_weights, oq_bounds shares)
        : general_group(settings, of_weights, shares), set(oq_levels_of(settings.kind)) {
    }

    DEVICE table_group(const oq_quantize_tokens_op &op, oq_bounds of_token, size_t row)
        : general_group(of_token, oq_fit_table_token(op.kind, of_token, oq_static_scale(&op, row))),
          set(oq_levels_of(op.kind)) {
    }

    DEVICE float level(float x) const {
        return oq_nearest_level(set, x);
    }

    DEVICE bool is_inside(float x) const {
        return oq_is_among_levels(set, x);
    }

    DEVICE float code(float, float of_level) const {
        return oq_code_of_level(set, of_level);
    }

    DEVICE float remainder(float x, float its_level) const {
        return oq_table_remainder(set, x, code(x, its_level));
    }

    template <class Settings> DEVICE oq_bounds range_gradient(const Settings &settings, float d_scale, float) const {
        return oq_table_scale_backward(settings.kind, range, d_scale);
    }
};

/* Calls `action` with a null pointer to the type that fits a token on such a grid. */
template <class Action> void with_token(oq_grid_kind kind, Action action) {
    if (oq_is_table(kind))
        action(static_cast<table_group *>(nullptr));
    else
        action(static_cast<fitted_group *>(nullptr));
}

/* The same for a group of weights. */
template <class Action> void with_group(oq_grid_kind kind, Action action) {
    if (kind == OQ_PLAIN_GRID || oq_is_table(kind))
        with_token(kind, action);
    else
        action(static_cast<engine_group *>(nullptr));
}

template <class Group> DEVICE chunk levels_of(const Group &fit, const chunk &w) {
    return make_chunk([&](unsigned i) { return fit.level(fit.in_steps(w.at[i])); });
}

/* Rounds a chunk and writes it at `index` of the outputs. */
template <class T, class Group>
DEVICE void write_rounded(const oq_fake_quant_op &op, const Group &fit, const chunk &w, size_t index, size_t left) {
    chunk levels = levels_of(fit, w);
    store(as<T>(op.temp_weight) + index, left, levels * fit.grid.scale);
    if (!op.codes)
        return;
    for (unsigned i = 0; i < CHUNK; i++)
        if (i < left)
            op.codes[index + i] = static_cast<uint8_t>(fit.code(fit.in_steps(w.at[i]), levels.at[i]));
    if (op.remainder)
        store(op.remainder + index, left,
              make_chunk([&](unsigned i) { return fit.remainder(fit.in_steps(w.at[i]), levels.at[i]); }));
}

struct group_sums {
    float d_scale, d_clipped, ties_high, ties_low;
};

DEVICE group_sums operator+(const group_sums &a, const group_sums &b) {
    return {a.d_scale + b.d_scale, a.d_clipped + b.d_clipped, a.ties_high + b.ties_high, a.ties_low + b.ties_low};
}

/* Inside the range the scale feels a weight's rounding error. Outside, the scale and the zero point feel the edge. */
template <class Group> DEVICE group_sums sums_of(const Group &fit, const chunk &w, const chunk &gradient) {
    group_sums sums = {0, 0, 0, 0};
    for (unsigned i = 0; i < CHUNK; i++) {
        float exact = fit.in_steps(w.at[i]), level = fit.level(exact);
        bool inside = fit.is_inside(exact);
        sums.d_scale = fmaf(gradient.at[i], inside ? level - exact : level, sums.d_scale);
        sums.d_clipped += inside ? 0 : gradient.at[i];
        sums.ties_high += w.at[i] == fit.extremes.high ? 1.0F : 0.0F;
        sums.ties_low += w.at[i] == fit.extremes.low ? 1.0F : 0.0F;
    }
    return sums;
}

template <class Group>
DEVICE void write_clip_gradient(const oq_fake_quant_op &op, size_t group, const Group &fit, oq_bounds d_range) {
    if (!op.d_clip_logit)
        return;
    op.d_clip_logit[2 * group] = d_range.high * fit.range.high * (1 - fit.clip.high);
    op.d_clip_logit[2 * group + 1] = d_range.low * fit.range.low * (1 - fit.clip.low);
}

/* What each weight at an extreme gets for moving the range. */
template <class Group> DEVICE oq_bounds extreme_gradient(const Group &fit, const group_sums &sums, oq_bounds d_range) {
    return {fit.extremes.high > 0 ? fit.clip.high * d_range.high / sums.ties_high : 0,
            fit.extremes.low < 0 ? fit.clip.low * d_range.low / sums.ties_low : 0};
}

template <class Group>
DEVICE chunk unrounded_gradient(const Group &fit, oq_bounds d_extreme, const chunk &w, const chunk &gradient) {
    return make_chunk([&](unsigned i) {
        float value = w.at[i], d_w = fit.is_inside(fit.in_steps(value)) ? gradient.at[i] : 0;
        d_w += value == fit.extremes.high ? d_extreme.high : 0;
        d_w += value == fit.extremes.low ? d_extreme.low : 0;
        return d_w;
    });
}

/* d_w * w: each weight's share of the gradient of the logarithms of its row and column scales. */
template <class Group>
DEVICE chunk scale_shares(const Group &fit, oq_bounds d_extreme, const chunk &w, const chunk &gradient) {
    return unrounded_gradient(fit, d_extreme, w, gradient) * w;
}

} // namespace oq

#endif
