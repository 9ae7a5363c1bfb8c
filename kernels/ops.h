/* What each op computes. Forward and backward share one struct; fields that start with d_ are gradients of the loss,
 * and only the backward pass touches them. Matrices are row-major and dense. Every pointer is a device address.
 * An output never overlaps an input unless the op says so. */
#ifndef OQ_KERNELS_OPS_H
#define OQ_KERNELS_OPS_H

#include "kernels/candidates.h"

/* An array in the device's compute type: whatever enters or leaves a matrix product. The type is incomplete, so it
 * cannot be mixed up with the float arrays that hold the residual stream, the parameters and their gradients. */
typedef struct oq_operand oq_operand;

/* For a factor that most callers leave out. */
OQ_SHARED float oq_or_one(float factor) {
    return factor != 0 ? factor : 1;
}

/* A product whose result only guides a search may be fast: a CPU then rounds its operands to 16 bits, if it can. */
typedef enum { OQ_EXACT, OQ_FAST } oq_precision;

/* Learned rounding (Cheng et al. 2023, arXiv:2309.05516), on codes and grids that are already chosen:
 *   code = clamp(round(given code + offset)), scale = given scale * scale_factor, rounded to its stored type
 * A super-block takes the factor of its first group, which also gets the whole gradient. The others' is 0. */
typedef struct {
    const uint8_t *codes;                /* [rows, columns] */
    const oq_group_grid *group_grid;     /* [rows, groups] */
    const oq_super_scales *super_scales; /* if the grid has them, and they are scaled or written */
    const float *offset;                 /* [rows, columns]; NULL means 0 */
    const float *scale_factor;           /* [rows, groups]; NULL means 1, and leaves the scale unrounded */

    float *d_offset; /* optional; may be d_temp_weight itself. The clamp has slope 1 too, so a code can come back. */
    float *d_log_scale_factor;
} oq_given_codes;

/* Fake quantization: original [rows, columns] -> temp_weight [rows, columns]. For each group of a row,
 *   w = original * column_scale * row_scale                                              (LET)
 *   high = gamma * max(w, 0), low = beta * min(w, 0)                                     (LWC)
 *   scale = (high - low) / (2^bits - 1), zero = round(-low / scale), or as oq_fit_group says if symmetric
 *   temp_weight = (clamp(round(w / scale) + zero, 0, 2^bits - 1) - zero) * scale
 * Any other grid is oq_fit_range's, and temp_weight its nearest value. Super-blocks must divide the columns.
 * OmniQuant: Shao et al. 2023, arXiv:2308.13137. If `given.codes` is set, they take the place of w and of the clip. */
typedef struct {
    size_t rows, columns;
    oq_grid grid;
    const void *original;
    oq_float_type original_type;
    const float *column_scale, *row_scale; /* LET; NULL means 1 */
    const float *clip;                     /* LWC's gamma and beta, [rows, groups, 2]; NULL means 1 */
    oq_given_codes given;
    oq_operand *temp_weight;
    uint8_t *codes;                /* optional, [rows, columns]; set together with group_grid */
    oq_group_grid *group_grid;     /* optional, [rows, groups] */
    oq_super_scales *super_scales; /* with codes, for a grid that has them */
    float *remainder;              /* optional, with codes and without given ones: see oq_remainder */

    /* Optional, with 0 bits and no given codes: the weights are rounded to original_type, and written here in that type
     * as well. */
    void *stored;

    /* The backward pass is straight-through (Bengio et al. 2013, arXiv:1308.3432): rounding has slope 1. Each result is
     * optional, and with 0 bits d_clip_logit is NULL. */
    const float *d_temp_weight;
    float *d_clip_logit;                         /* with respect to x, where clip = sigmoid(x) */
    float *d_log_column_scale, *d_log_row_scale; /* added to */
} oq_fake_quant_op;

/* The grid that a group's given codes stand on. */
OQ_SHARED oq_group_grid oq_given_grid(const oq_fake_quant_op *op, size_t group) {
    const oq_given_codes *given = &op->given;
    if (!given->scale_factor)
        return given->group_grid[group];
    if (!op->grid.max_sub_scale)
        return oq_rescaled(&op->grid, NULL, given->group_grid[group], given->scale_factor[group]);
    size_t in_run = oq_groups_in_run(&op->grid), run = group / in_run;
    return oq_rescaled(&op->grid, given->super_scales + run, given->group_grid[group],
                       given->scale_factor[run * in_run]);
}

/* The same as an output. The first group of a super-block writes its super-scales too. */
OQ_SHARED void oq_write_given_grid(const oq_fake_quant_op *op, size_t group, oq_group_grid fit) {
    op->group_grid[group] = fit;
    if (!op->grid.max_sub_scale || !op->super_scales || group % oq_groups_in_run(&op->grid))
        return;
    size_t run = group / oq_groups_in_run(&op->grid);
    oq_super_scales was = op->given.super_scales[run];
    op->super_scales[run] =
        op->given.scale_factor ? oq_rescaled_super_block(&op->grid, was, op->given.scale_factor[group]) : was;
}

/* Folds LET (Shao et al. 2023, arXiv:2308.13137) into a bias or a norm's gain: base [rows] -> y [rows].
 *   y = row_scale * (base + original . shift_in - shift_out) */
typedef struct {
    size_t rows, columns;
    const float *base;
    const void *original; /* [rows, columns]; read only with shift_in */
    oq_float_type original_type;
    const float *row_scale, *shift_in, *shift_out; /* each optional */
    oq_float_type round_to;
    float stored_less; /* the result is rounded as the output will hold it: round(y - stored_less) + stored_less */
    float *y;          /* the backward pass reads it */

    const float *d_y;
    float *d_log_row_scale, *d_shift_in, *d_shift_out; /* each optional; added to */
} oq_fold_vector_op;

/* Expert e has the rows from starts[e] up to starts[e + 1]. A count of 0 means that there are no experts. */
typedef struct {
    size_t count;
    const uint32_t *starts;
    const uint32_t *host_starts; /* a copy in ordinary host memory, which is read before the call returns */
} oq_expert_rows;

/* A linear layer: x [tokens, inputs], weight [outputs, inputs] -> y [tokens, outputs].
 *   y = scale * x . weight^T + bias */
typedef struct {
    size_t tokens, inputs, outputs;
    oq_expert_rows experts; /* these have a weight, its gradient and any bias each, and no d_bias or wide_y */
    float scale;            /* 0 stands for 1; any other rules out d_weight */
    const oq_operand *x, *weight;
    const float *bias; /* optional */
    oq_operand *y;
    float *wide_y; /* set instead of y for a result in float; no bias then */

    const oq_operand *d_y;
    oq_operand *d_x; /* optional */
    bool add_to_d_x;
    float *d_weight; /* optional */
    float *d_bias;   /* optional; added to */
    oq_precision precision;
} oq_linear_op;

/* Normalizes each token: x [tokens, width] -> y [tokens, width].
 *   y = (x - m) / sqrt(mean((x - m)^2) + epsilon) * gain + bias
 * RMSNorm (Zhang and Sennrich 2019, arXiv:1910.07467) has m = 0. LayerNorm (Ba et al. 2016, arXiv:1607.06450), which is
 * `centered`, has m = mean(x). */
typedef struct {
    size_t tokens, width;
    bool centered;
    float epsilon;
    const float *x, *gain, *bias; /* bias is optional */
    oq_operand *y;

    const oq_operand *d_y;
    float *d_x; /* optional */
    bool add_to_d_x;
    float *d_gain, *d_bias; /* each optional; added to */
} oq_norm_op;

/* A token's row of qkv holds all query heads, then all key heads, then all value heads. Query head h reads key and
 * value head h / (heads / kv_heads): grouped-query attention (Ainslie et al. 2023, arXiv:2305.13245). */
typedef struct {
    size_t heads, kv_heads, head_size;
} oq_heads;

OQ_SHARED size_t oq_qkv_width(oq_heads shape) {
    return (shape.heads + 2 * shape.kv_heads) * shape.head_size;
}

/* QK-norm (Dehghani et al. 2023, arXiv:2302.05442), as an RMSNorm: x [tokens, qkv width] -> y likewise.
 *   y = x / sqrt(mean(x^2) + epsilon) * gain, within each query and key head
 * The values are copied, or normalized without a gain. The gains do not learn. */
typedef struct {
    size_t tokens;
    oq_heads shape;
    float epsilon;
    bool of_values;
    const float *gain; /* [2, head_size]: the queries', then the keys'; NULL means 1 */
    const oq_operand *x;
    oq_operand *y;

    const oq_operand *d_y;
    oq_operand *d_x;
} oq_head_norm_op;

/* RoPE (Su et al. 2021, arXiv:2104.09864): x [windows, length, qkv width] -> y likewise. In each query and key head,
 * with k = j + rotary_dim / 2 and the angle of pair j at the token's position,
 *   y[j] = x[j] * cos - x[k] * sin, y[k] = x[k] * cos + x[j] * sin
 * The other channels and the values are copied. Rotating back is the backward pass. */
typedef struct {
    size_t windows, length;
    oq_heads shape;
    size_t rotary_dim;        /* even, from 2 to head_size */
    const float *table;       /* [length, rotary_dim]: a position's cosines, then its sines */
    const float *query_scale; /* optional, [length]: multiplies the turned channels of a position's queries */
    bool inverse;
    const oq_operand *x;
    oq_operand *y;
} oq_rope_op;

/* Causal attention (Vaswani et al. 2017, arXiv:1706.03762) within each window:
 * qkv [windows, length, qkv width] -> y [windows, length, heads * head_size]. For each head,
 *   y[i] = the sum over j <= i of softmax_j(cap * tanh(scale * q[i] . k[j] / cap) + key_bias[j]) * v[j]
 * The backward pass recomputes the probabilities. */
typedef struct {
    size_t windows, length;
    oq_heads shape;
    float scale;
    float cap;             /* the soft cap; 0 means none */
    size_t sliding_window; /* query i sees the keys j with i - sliding_window < j <= i; 0 means all up to i */
    const float *key_bias; /* optional, [heads, length]: ALiBi (Press et al. 2021, arXiv:2108.12409) */
    const float *sinks;    /* optional, [heads]: one more score in the softmax, whose value is 0 */
    const oq_operand *qkv;
    oq_operand *y;

    const oq_operand *d_y;
    oq_operand *d_qkv;
} oq_attention_op;

OQ_SHARED float oq_sink(const oq_attention_op *op, size_t head) {
    return op->sinks ? op->sinks[head] : -INFINITY;
}

OQ_SHARED size_t oq_first_key(const oq_attention_op *op, size_t query) {
    return op->sliding_window && query >= op->sliding_window ? query + 1 - op->sliding_window : 0;
}

/* The same attention for one token of each window, at `position`: qkv [windows, qkv width] -> y [windows, heads *
 * head_size]. The token's key and value join those before it in a cache, which has room for `length` positions. */
typedef struct {
    oq_attention_op attention;
    size_t position;
    void *cache;              /* [windows, kv_heads, length, 2, head_size] */
    oq_float_type cache_type; /* f32 or bf16 */
} oq_decode_op;

/* In the cache of one window. */
OQ_SHARED size_t oq_cached_values(oq_heads shape, size_t length) {
    return shape.kv_heads * length * 2 * shape.head_size;
}

/* A depthwise causal convolution within each window: x [windows, length, width] -> y likewise.
 *   y[t][c] = bias[c] + the sum over j < taps of weight[j][c] * x[t - (taps - 1) + j][c]
 * Before a window, x is 0. The weights do not learn. */
typedef struct {
    size_t windows, length, width, taps;
    const float *weight; /* [taps, width] */
    const float *bias;   /* optional */
    const oq_operand *x;
    oq_operand *y;

    /* Optional, for windows of one token that each continue a text: [windows, taps - 1, width], the inputs before it.
     * The forward pass moves them on by that token. */
    float *state;

    const oq_operand *d_y;
    oq_operand *d_x;
} oq_convolution_op;

#define OQ_WIDEST_DELTA_HEAD ((size_t)256)

/* A token's row holds all query heads, then as many key heads, then all value heads. */
typedef struct {
    size_t key_heads, value_heads, key_size, value_size;
    bool tiled; /* value head h reads key head h % key_heads, and not h / (value_heads / key_heads) */
} oq_delta_heads;

OQ_SHARED size_t oq_delta_width(oq_delta_heads shape) {
    return 2 * shape.key_heads * shape.key_size + shape.value_heads * shape.value_size;
}

/* The n-th of the value heads that read this key head. */
OQ_SHARED size_t oq_value_head(oq_delta_heads shape, size_t key_head, size_t n) {
    return shape.tiled ? n * shape.key_heads + key_head : key_head * (shape.value_heads / shape.key_heads) + n;
}

#define OQ_DELTA_EPSILON 1e-6F

/* The gated delta rule (Yang et al. 2024, arXiv:2412.06464) within each window:
 * qkv [windows, length, delta width] and gates [windows, length, 2, value_heads] -> y [windows, length, value_heads *
 * value_size]. With q and k at unit length, q over the root of key_size, and a state S that starts at 0,
 *   beta = sigmoid(gates[0]), alpha = exp(-exp(log_rate) * softplus(gates[1] + step_bias))
 *   S = alpha * S, e = v - S^T k, S = S + beta * k e^T, y = S^T q
 * The backward pass keeps no states. Given e, a row of S needs no other row, and a column never needs another column,
 * so it sweeps the window four times: columns forward for e, columns back for the gradient of beta * e, and rows both
 * ways for those of q and k. That of log(alpha) is the sum, from its token on, of q . d_q - v . d_v. */
typedef struct {
    size_t windows, length;
    oq_delta_heads shape;
    const float *log_rate, *step_bias; /* [value_heads]; they do not learn */
    const oq_operand *qkv, *gates;
    oq_operand *y;

    /* Optional, in a forward pass: [windows, value_heads, key_size, value_size], where S starts from and is left. */
    float *state;

    const oq_operand *d_y;
    oq_operand *d_qkv, *d_gates;
} oq_delta_rule_op;

typedef struct {
    float beta, alpha;
    float beta_slope, log_alpha_slope; /* with respect to their gates */
} oq_delta_gates;

OQ_SHARED oq_delta_gates oq_open_gates(const oq_delta_rule_op *op, size_t head, float for_beta, float for_alpha) {
    float rate = expf(op->log_rate[head]), step = for_alpha + op->step_bias[head], beta = 1 / (1 + expf(-for_beta));
    float decay = rate * (fmaxf(step, 0) + log1pf(expf(-fabsf(step))));
    /* Subnormal states would be slow. */
    oq_delta_gates gates = {beta, decay > 40 ? 0 : expf(-decay), beta * (1 - beta), -rate / (1 + expf(-step))};
    return gates;
}

typedef enum { OQ_SILU, OQ_GELU, OQ_GELU_TANH, OQ_RELU } oq_activation;

/* An MLP's activation: x [tokens, width] -> y [tokens, width].
 *   y = f(x): x * sigmoid(x) for SiLU, x * Phi(x) for GELU (Hendrycks and Gimpel 2016, arXiv:1606.08415), or max(x, 0)
 * If gated (Shazeer 2020, arXiv:2002.05202), a row of x is twice as wide, gate then up, and y = f(gate) * up.
 * With a limit, SiLU is gpt-oss's: g = min(gate, limit), y = g * sigmoid(sharpness * g) * (clamp(up, -limit, limit) +
 * 1)
 */
typedef struct {
    size_t tokens, width;
    oq_activation function;
    bool gated;
    float limit, sharpness;
    const oq_operand *x;
    oq_operand *y;

    const oq_operand *d_y;
    oq_operand *d_x;
} oq_activation_op;

typedef enum { OQ_SIGMOID_GATE, OQ_SILU_GATE, OQ_PLAIN_GATE } oq_gate_function;

/* One value gates another: x and gate [tokens, width] -> y [tokens, width].
 *   y = x * f(gate): sigmoid(gate), gate * sigmoid(gate), or gate itself */
typedef struct {
    size_t tokens, width;
    oq_gate_function function;
    bool is_scalar; /* the gate is [tokens], for whole rows */
    const oq_operand *x, *gate;
    oq_operand *y;

    const oq_operand *d_y;
    oq_operand *d_x, *d_gate;
} oq_gate_op;

/* In each row of `width`, run r starts at first + r * stride. */
typedef struct {
    size_t width, first, stride;
} oq_runs;

/* Copies `count` runs of `size` neighbouring channels in each of `rows` rows, from x to y.
 *   y[run r] = scale * x[run r], or y plus that
 * A stride of 0 in x repeats one run, and in y sums them all. With x and y swapped, it is its own backward pass. */
typedef struct {
    size_t rows, count, size;
    oq_runs from, to;
    float scale; /* 0 stands for 1 */
    bool add;
    const oq_operand *x;
    oq_operand *y;
} oq_copy_runs_op;

/* A residual connection (He et al. 2015, arXiv:1512.03385), on arrays of [count].
 *   y = (stream + branch_scale * branch) * factor */
typedef struct {
    size_t count;
    float branch_scale;  /* 0 stands for 1 */
    const float *factor; /* one number; NULL means 1 */
    const float *stream;
    const oq_operand *branch;
    float *y;

    const float *d_y;
    float *d_stream; /* optional */
    bool add_to_d_stream;
    oq_operand *d_branch;
} oq_residual_op;

/* From float to the compute type or back: x [count] -> y [count].
 *   y = x, or y + x */
typedef struct {
    size_t count;
    bool to_operand; /* x is float and y an operand; otherwise the reverse */
    bool add;
    const void *x;
    void *y;
} oq_convert_op;

/* Dynamic per-token quantization (Yao et al. 2022, arXiv:2206.01861): x [rows, width] -> y [rows, width].
 *   y = (clamp(round(x / scale) + zero) - zero) * scale
 * Each row's grid is fitted to its extremes and zero: see oq_fit_token. With 0 bits it copies. The backward pass is
 * straight-through, and carries the scale's gradient back to the extremes, as fake_quant's does for weights. Elements
 * that tie for an extreme share it equally. On a table's grid, see oq_fit_table_token. */
typedef struct {
    size_t rows, width;
    int bits; /* 0, or 2 to 8 */
    bool symmetric;
    const oq_operand *x;
    oq_operand *y;

    const oq_operand *d_y;
    oq_operand *d_x;
    bool add_to_d_x;

    oq_grid_kind kind; /* the plain one, or a table's */

    /* Optional, for a table's grid, and in the forward pass alone: what calibration has stored. Row r takes number
     * r % n_static, and is copied if that is 0. */
    const float *static_scales;
    size_t n_static;
} oq_quantize_tokens_op;

OQ_SHARED float oq_static_scale(const oq_quantize_tokens_op *op, size_t row) {
    return op->static_scales ? op->static_scales[row % op->n_static] : 0;
}

#define OQ_MAX_EXPERTS ((size_t)1024)

/* The top-k experts of each token, in a sparse mixture of experts (Shazeer et al. 2017, arXiv:1701.06538). Sorted by
 * expert, and within an expert by token, the choices make tokens * top_k rows. */
typedef struct {
    size_t tokens, experts, top_k; /* top_k <= experts <= OQ_MAX_EXPERTS */
    uint32_t *expert, *row;        /* [tokens, top_k], the likeliest first */
    float *weight, *d_weight;      /* likewise */
    uint32_t *starts;              /* [experts + 1]: each expert's first row, and then the number of rows */
} oq_routing;

/* Experts are ranked by their logits, which every device holds alike. A NaN ranks with the lowest. */
OQ_SHARED float oq_expert_merit(float logit) {
    return logit > -INFINITY ? logit : -INFINITY;
}

#define OQ_MAX_EXPERT_GROUPS ((size_t)64)

/* What some routers do beyond a softmax. All zeros do nothing more. */
typedef struct {
    bool sigmoid;              /* a score is sigmoid(logit), as in DeepSeek-V3 (arXiv:2412.19437) */
    size_t groups, top_groups; /* with that: experts come only from the groups whose best two have the highest sum */
    float scale;               /* and every weight is multiplied by this */
} oq_scoring;

/* Top-k routing: logits [tokens, experts] -> routing.
 *   expert = the top_k of the token's logits, weight = softmax(logits)[expert]
 * The lowest index wins a tie, and a token whose logits are not finite still gets different experts within range. The
 * backward pass reads the logits, the experts and their weights as the forward pass left them, and routing.d_weight. */
typedef struct {
    oq_routing routing;
    bool normalize; /* a token's top-k weights are scaled to sum to 1 */
    const oq_operand *logits;

    oq_operand *d_logits;

    oq_scoring scoring;
    const float *choice_bias;  /* optional, [experts]: added to sigmoids for choosing, but not in the weights */
    const float *expert_scale; /* optional, [experts]: multiplies weights that are normalized */
} oq_route_op;

/* Copies each token to its experts: x [tokens, width] -> y [tokens * top_k, width].
 *   y[row[t][k]] = x[t] */
typedef struct {
    oq_routing routing;
    size_t width;
    const oq_operand *x;
    oq_operand *y;

    const oq_operand *d_y;
    oq_operand *d_x;
    bool add_to_d_x;
} oq_dispatch_op;

/* Mixes the experts' results: x [tokens * top_k, width] -> y [tokens, width].
 *   y[t] = the sum over k of weight[t][k] * x[row[t][k]]
 * The backward pass also writes routing.d_weight. */
typedef struct {
    oq_routing routing;
    size_t width;
    const oq_operand *x;
    oq_operand *y;

    const oq_operand *d_y;
    oq_operand *d_x;
} oq_combine_op;

/* Lives on the device, so that a training step never waits for the host. */
typedef struct {
    float loss_scale; /* multiplies every gradient, to keep it within a 16-bit compute type's range */
    uint32_t steps, skipped_steps;
} oq_optimizer_state;

#define OQ_LOSS_EPSILON 1e-12F

/* A block's relative squared error: y and target [tokens, width] -> token_loss [tokens].
 *   token_loss = sum((y - target)^2) / (sum(target^2) + OQ_LOSS_EPSILON) */
typedef struct {
    size_t tokens, width;
    const float *y, *target;
    float *token_loss;

    /* With d_y, also the gradient of weight * state->loss_scale * sum(token_loss). */
    float weight;
    const oq_optimizer_state *state;
    float *d_y;
} oq_loss_op;

#define OQ_ADAM_BETA1 0.9F
#define OQ_ADAM_BETA2 0.999F
#define OQ_ADAM_EPSILON 1e-11F /* one weight of a large block has a gradient near 1e-8 */
#define OQ_ADAM_SEGMENTS 2

/* One step of Adam (Kingma and Ba 2014, arXiv:1412.6980), on arrays as long as the segments together. At step t,
 *   g = gradient / loss_scale
 *   mean = beta1 * mean + (1 - beta1) * g, mean_square = beta2 * mean_square + (1 - beta2) * g^2
 *   parameters -= rate * mean / (1 - beta1^t) / (sqrt(mean_square / (1 - beta2^t)) + epsilon)
 * If any gradient is not finite, it instead halves the loss scale (Micikevicius et al. 2017, arXiv:1710.03740) and
 * counts a skipped step. */
typedef struct {
    struct {
        size_t count;
        float rate;
    } segments[OQ_ADAM_SEGMENTS]; /* consecutive runs of the arrays; a count may be 0 */
    const float *gradient;
    float *parameters, *mean, *mean_square;
    oq_optimizer_state *state;
} oq_adam_op;

#define OQ_OFFSET_UNIT 0x1p-12F

/* Signed gradient descent (Bernstein et al. 2018, arXiv:1802.04434) on offsets [count], whose whole state is 16 bits.
 *   units = clamp(units - stride * sign(gradient), -32767, 32767)
 * A gradient that is not finite counts as 0. Without any, the op reads the state out: offsets = units * OQ_OFFSET_UNIT.
 */
typedef struct {
    size_t count;
    int stride;
    const float *gradient;
    int16_t *units;
    float *offsets;
} oq_sign_step_op;

OQ_SHARED int16_t oq_step_units(int units, int stride, float gradient) {
    units += gradient < 0 && gradient > -INFINITY ? stride : 0;
    units -= gradient > 0 && gradient < INFINITY ? stride : 0;
    return (int16_t)(units > INT16_MAX ? INT16_MAX : units < -INT16_MAX ? -INT16_MAX : units);
}

typedef enum { OQ_EXP, OQ_SIGMOID } oq_map_function;

/* x [count] -> y [count], which may be the same array.
 *   y = f(x) */
typedef struct {
    size_t count;
    oq_map_function function;
    const float *x;
    float *y;
} oq_map_op;

/* x and y [count] -> y.
 *   y = x_weight * x + y_weight * y */
typedef struct {
    size_t count;
    float x_weight, y_weight;
    const float *x;
    float *y;
} oq_blend_op;

typedef struct {
    uint32_t index;
    float weight;
} oq_term;

/* A sparse matrix, in compressed rows, times the vector x -> y [count].
 *   y[i] = the sum of weight * x[index] over terms[starts[i] .. starts[i + 1]), in that order */
typedef struct {
    size_t count;
    const uint32_t *starts;
    const oq_term *terms;
    const float *x;
    float *y;
} oq_gather_op;

/* Adds a batch to running statistics: x [rows, columns] -> statistics [3, columns]. Down each column,
 *   statistics[0] += sum(x), statistics[1] += sum(x^2), statistics[2] = max(statistics[2], max(|x|)) */
typedef struct {
    size_t rows, columns;
    const oq_operand *x;
    float *statistics;
} oq_column_statistics_op;

typedef struct {
    float surprise; /* -log p(next token), or 0 where there is no next token */
    float reference_surprise;
    float kl;     /* KL(reference || model), in nats */
    float agrees; /* 1 if both put the same token first (the lowest id on a tie), else 0 */
} oq_token_score;

/* Scores predictions: logits and reference_logits [tokens, vocabulary] -> scores [tokens].
 *   q = softmax(logits), p = softmax(reference_logits)
 *   surprise = -log q[next], reference_surprise = -log p[next], kl = sum(p * log(p / q)) */
typedef struct {
    size_t tokens, vocabulary;
    const float *logits, *reference_logits; /* without a reference, only `surprise` is meaningful */
    float cap, reference_cap;               /* unless 0, each logit x first becomes cap * tanh(x / cap) */
    const int32_t *next;                    /* -1 for none */
    oq_token_score *scores;

    /* With d_logits, also the gradient of weight * sum(kl), or without a reference of weight * sum(surprise). */
    float weight;
    oq_operand *d_logits;
} oq_score_op;

/* Draws tokens: logits [tokens, vocabulary] -> ids [tokens].
 *   id = the first for which the sum of softmax(logits) up to it exceeds the token's uniform number
 * Whatever the logits, it is within the vocabulary. */
typedef struct {
    size_t tokens, vocabulary;
    const float *logits;
    float cap;             /* as for the scores */
    const float *uniforms; /* [tokens], from 0 up to 1 */
    int32_t *ids;
} oq_sample_op;

/* Repeats an op on arrays that each lie `bytes` further on. A count of 0 is one op too. See batch.h. */
typedef struct {
    size_t count, bytes;
} oq_batch;

/* A matrix within a larger one, whose rows start `stride` elements apart. */
typedef struct {
    const void *data;
    size_t stride;
    bool transposed;
} oq_matrix;

/* A general matrix product (GEMM): a [rows, inner], b [inner, columns] -> y [rows, columns].
 *   y = scale * a . b, or y plus that
 * The three may be parts of one matrix, if y shares no element with the others. */
typedef struct {
    size_t rows, columns, inner;
    oq_matrix a, b;
    bool of_operands; /* a and b are in the compute type, and not float */
    float scale;
    bool add;
    bool lower; /* only the lower triangle of y is wanted, and the rest may become anything */
    float *y;
    size_t y_stride;

    oq_batch batch;
    /* Instead of a batch, for operands of which `a` alone is transposed: each expert takes its rows of the inner
     * dimension, and has a y of its own, one after another. */
    oq_expert_rows experts;
    oq_precision precision; /* of operands; floats are always exact */
} oq_product_op;

/* Permutes the columns of weights, or both sides of a Hessian: x -> y [rows, columns].
 *   y[i][j] = x[i][order[j]]
 *   y[i][j] = x[order[i]][order[j]] if `symmetric`, where only the lower triangle is read */
typedef struct {
    size_t rows, columns;
    const void *x;
    size_t x_stride;
    bool of_operands, symmetric;
    const uint32_t *order; /* NULL means 0, 1, 2 and so on */
    const float *factors;  /* optional: y[i][j] instead gains that value times factors[j] */
    float *y;
    size_t y_stride;

    oq_batch batch; /* for `order` and `factors` */
    size_t x_bytes, y_bytes;
} oq_reorder_op;

#define OQ_MAX_SIZES 3

/* Weighs each token as the block's loss does, before it enters a Hessian: x [tokens, width] -> y [tokens, width].
 *   y = (x - minus) * factors * unit / the product of rms(size) over the sizes */
typedef struct {
    size_t tokens, width;
    const void *x, *minus; /* minus is optional */
    bool of_operands;
    const float *factors; /* optional, [width] */
    const float
        *sizes[OQ_MAX_SIZES]; /* [tokens, size_width] each, up to the first NULL; with none, `unit` is left out */
    size_t size_width;
    float unit;
    oq_operand *y;
} oq_weigh_op;

#define OQ_PANEL_COLUMNS ((size_t)128)

/* The Cholesky factor L of a damped tile on the Hessian's diagonal: tile -> inverse and feedback, all [width, width],
 * for a width of up to OQ_PANEL_COLUMNS.
 *   L . L^T = tile + diag(dampings) */
typedef struct {
    size_t width;
    const float *tile; /* only the lower triangle is read */
    const float *dampings;
    float *inverse;  /* of L */
    float *feedback; /* L[i][j] / L[j][j] below the diagonal, and L[j][j]^2 on it */
    double *scratch; /* two matrices */
    oq_batch batch;
} oq_factor_tile_op;

/* Rounding with error feedback: GPTQ (Frantar et al. 2022, arXiv:2210.17323) in the form of LDLQ (Chee et al. 2023,
 * arXiv:2307.13304). wanted [rows, columns] -> codes, for up to OQ_PANEL_COLUMNS columns of one group. From the last
 * column to the first,
 *   rounded[i] = the level nearest to wanted[i] + the sum over j > i of (wanted[j] - rounded[j]) * feedback[j][i]
 * and its squared rounding error costs feedback[i][i]. With `search`, each row takes the cheapest of OQ_CANDIDATES
 * grids, the first on a tie. */
typedef struct {
    size_t rows, columns;
    oq_grid grid;
    bool search;
    const float *wanted;
    const float *feedback; /* [columns, columns]; only the lower triangle is read */

    /* The rest belongs to the whole layer. */
    size_t layer_columns;
    const uint32_t *order;               /* [columns]: where each lies in the layer */
    oq_group_grid *group_grid;           /* written with `search`, and read without */
    const oq_super_scales *super_scales; /* if the grid has them */
    uint8_t *codes;
    float *error; /* `columns` in each row of `layer_columns`; the rounded weights are subtracted from them */

    oq_batch batch;
    size_t batch_rows; /* from one layer to the next, in `group_grid`, `super_scales` and `codes` */
} oq_round_panel_op;

OQ_SHARED oq_group_grid *oq_panel_grid(const oq_round_panel_op *op, size_t row) {
    return op->group_grid + row * oq_grid_groups(&op->grid, op->layer_columns) + op->order[0] / op->grid.group_size;
}

OQ_SHARED const oq_super_scales *oq_panel_super_scales(const oq_round_panel_op *op, size_t row) {
    return op->grid.max_sub_scale ? op->super_scales + (row * op->layer_columns + op->order[0]) / OQ_SUPER_BLOCK
                                  : op->super_scales;
}

/* seed -> words [count]: the first words of cuRAND's Philox4x32-10 generator (Salmon et al. 2011). */
typedef struct {
    size_t count;
    uint64_t seed;
    uint32_t *words;
} oq_random_op;

#endif
