/* The quantizer's arithmetic on one chunk of a group. It gives the same bits as the CPU kernels, provided that the
 * compiler fuses no multiply-add of its own accord (nvcc --fmad=false). */
#ifndef OQ_KERNELS_CUDA_QUANTIZER_CUH
#define OQ_KERNELS_CUDA_QUANTIZER_CUH

#include "kernels/cuda/chunk.cuh"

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

struct fitted_group {
    oq_bounds extremes, clip, range;
    oq_group_grid grid;
    float inverse_scale, lowest, highest;

    DEVICE fitted_group(const oq_grid &settings, oq_bounds of_weights, oq_bounds shares)
        : extremes(of_weights), clip(shares), range{extremes.high * clip.high, extremes.low * clip.low} {
        take(settings, oq_fit_group(&settings, range));
    }

    /* A token keeps its whole range. */
    DEVICE fitted_group(const oq_quantize_tokens_op &op, oq_bounds of_token)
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

    DEVICE chunk levels(const chunk &w) const {
        return make_chunk([&](unsigned i) { return round_even(clamp(in_steps(w.at[i]))); });
    }
};

/* Rounds a chunk and writes it at `index` of the outputs. */
template <class T>
DEVICE void write_rounded(const oq_fake_quant_op &op, const fitted_group &fit, const chunk &w, size_t index,
                          size_t left) {
    chunk levels = fit.levels(w);
    store(as<T>(op.temp_weight) + index, left, levels * fit.grid.scale);
    if (!op.codes)
        return;
    for (unsigned i = 0; i < CHUNK; i++)
        if (i < left)
            op.codes[index + i] = static_cast<uint8_t>(fmaxf(levels.at[i] + fit.grid.zero, 0)); /* NaN has no code */
    if (op.remainder)
        store(op.remainder + index, left,
              make_chunk([&](unsigned i) { return oq_remainder(fit.in_steps(w.at[i]), levels.at[i]); }));
}

struct group_sums {
    float d_scale, d_clipped, ties_high, ties_low;
};

DEVICE group_sums operator+(const group_sums &a, const group_sums &b) {
    return {a.d_scale + b.d_scale, a.d_clipped + b.d_clipped, a.ties_high + b.ties_high, a.ties_low + b.ties_low};
}

/* Inside the range the scale feels a weight's rounding error. Outside, the scale and the zero point feel the edge. */
DEVICE group_sums sums_of(const fitted_group &fit, const chunk &w, const chunk &gradient) {
    group_sums sums = {0, 0, 0, 0};
    for (unsigned i = 0; i < CHUNK; i++) {
        float exact = fit.in_steps(w.at[i]), rounded = round_even(exact), level = fit.clamp(rounded);
        bool inside = level == rounded;
        sums.d_scale = fmaf(gradient.at[i], inside ? level - exact : level, sums.d_scale);
        sums.d_clipped += inside ? 0 : gradient.at[i];
        sums.ties_high += w.at[i] == fit.extremes.high ? 1.0F : 0.0F;
        sums.ties_low += w.at[i] == fit.extremes.low ? 1.0F : 0.0F;
    }
    return sums;
}

DEVICE oq_bounds range_gradient(const oq_grid &settings, const fitted_group &fit, const group_sums &sums) {
    return oq_fit_group_backward(&settings, fit.range, sums.d_scale, -fit.grid.scale * sums.d_clipped);
}

DEVICE void write_clip_gradient(const oq_fake_quant_op &op, size_t group, const fitted_group &fit, oq_bounds d_range) {
    if (!op.d_clip_logit)
        return;
    op.d_clip_logit[2 * group] = d_range.high * fit.range.high * (1 - fit.clip.high);
    op.d_clip_logit[2 * group + 1] = d_range.low * fit.range.low * (1 - fit.clip.low);
}

/* What each weight at an extreme gets for moving the range. */
DEVICE oq_bounds extreme_gradient(const fitted_group &fit, const group_sums &sums, oq_bounds d_range) {
    return {fit.extremes.high > 0 ? fit.clip.high * d_range.high / sums.ties_high : 0,
            fit.extremes.low < 0 ? fit.clip.low * d_range.low / sums.ties_low : 0};
}

DEVICE chunk unrounded_gradient(const fitted_group &fit, oq_bounds d_extreme, const chunk &w, const chunk &gradient) {
    return make_chunk([&](unsigned i) {
        float value = w.at[i], rounded = round_even(fit.in_steps(value));
        float d_w = fit.clamp(rounded) == rounded ? gradient.at[i] : 0;
        d_w += value == fit.extremes.high ? d_extreme.high : 0;
        d_w += value == fit.extremes.low ? d_extreme.low : 0;
        return d_w;
    });
}

/* d_w * w: each weight's share of the gradient of the logarithms of its row and column scales. */
DEVICE chunk scale_shares(const fitted_group &fit, oq_bounds d_extreme, const chunk &w, const chunk &gradient) {
    return unrounded_gradient(fit, d_extreme, w, gradient) * w;
}

} // namespace oq

#endif
