/* From logits to surprise, KL divergence and top-1 agreement, or to a token. */
#include "kernels/cpu/vector/simd.h"

/* A vocabulary is too long to sum in float, so each run of this many is added to a double. */
#define RUN ((size_t)512)

typedef struct {
    const float *logits;
    float cap, peak;
    size_t top;
    double sum; /* of exp(logit - peak) */
} distribution;

/* The logits from `index` on, after the cap. Lanes past `left` are `filler`. */
INLINE vec logits_at(const distribution *d, size_t index, size_t left, float filler) {
    if (d->cap == 0)
        return load_or(d->logits + index, left, filler);
    float capped[OQ_LANES];
    store(capped, LANES, soft_cap(load(d->logits + index, left), d->cap));
    return load_or(capped, left, filler);
}

/* Of exp(logit - peak), over the run from `start` in a vocabulary of `count`. */
INLINE float sum_of_run(const distribution *d, size_t start, size_t count) {
    vec sum = {0};
    for (size_t j = start; j < smaller(start + RUN, count); j += LANES)
        sum += exponential(logits_at(d, j, count - j, -INFINITY) - d->peak);
    return sum_of(sum);
}

/* The cap keeps the order of the logits, so the top is found without it: its rounding could make ties. */
static distribution distribution_of(const float *logits, size_t count, float cap) {
    vec peak = splat(-INFINITY);
    for (size_t j = 0; j < count; j += LANES)
        peak = maximum(load_or(logits + j, count - j, -INFINITY), peak);
    distribution d = {logits, cap, largest_of(peak), 0, 0};
    while (d.top + 1 < count && logits[d.top] != d.peak)
        d.top++;
    d.peak = logits_at(&d, d.top, 1, 0)[0];
    for (size_t start = 0; start < count; start += RUN)
        d.sum += sum_of_run(&d, start, count);
    return d;
}

static float surprise(const distribution *d, int32_t next) {
    return next < 0 ? 0 : (float)(log(d->sum) - (logits_at(d, (size_t)next, 1, 0)[0] - d->peak));
}

static float divergence(const distribution *p, const distribution *q, size_t count) {
    double total = 0;
    for (size_t start = 0; start < count; start += RUN) {
        vec sum = {0};
        for (size_t j = start; j < smaller(start + RUN, count); j += LANES) {
            vec from = logits_at(p, j, count - j, p->peak) - p->peak;
            vec to = logits_at(q, j, count - j, q->peak) - q->peak;
            sum += exponential(from) * (from - to);
        }
        total += sum_of(sum);
    }
    return (float)(total / p->sum + log(q->sum / p->sum));
}

static void divergence_gradient(const distribution *p, const distribution *q, size_t count, float weight, float *d) {
    float p_weight = (float)(weight / p->sum), q_weight = (float)(weight / q->sum);
    for (size_t j = 0; j < count; j += LANES) {
        vec logits = logits_at(q, j, count - j, 0);
        vec gradient =
            q_weight * exponential(logits - q->peak) - p_weight * exponential(logits_at(p, j, count - j, 0) - p->peak);
        store(d + j, count - j, q->cap != 0 ? gradient * soft_cap_slope(logits, q->cap) : gradient);
    }
}

static void surprise_gradient(const distribution *q, int32_t next, size_t count, float weight, float *d) {
    float q_weight = next < 0 ? 0 : (float)(weight / q->sum);
    for (size_t j = 0; j < count; j += LANES) {
        vec logits = logits_at(q, j, count - j, 0), gradient = q_weight * exponential(logits - q->peak);
        if (next >= 0 && (size_t)next - j < LANES)
            gradient[(size_t)next - j] -= weight;
        store(d + j, count - j, q->cap != 0 ? gradient * soft_cap_slope(logits, q->cap) : gradient);
    }
}

static void score(oq_device *device, const oq_score_op *op) {
    (void)device;
    size_t count = op->vocabulary;
#pragma omp parallel for schedule(static)
    for (size_t token = 0; token < op->tokens; token++) {
        distribution model = distribution_of(op->logits + token * count, count, op->cap);
        oq_token_score result = {.surprise = surprise(&model, op->next[token])};
        if (op->reference_logits) {
            distribution reference = distribution_of(op->reference_logits + token * count, count, op->reference_cap);
            result.reference_surprise = surprise(&reference, op->next[token]);
            result.kl = divergence(&reference, &model, count);
            result.agrees = reference.top == model.top ? 1 : 0;
            if (op->d_logits)
                divergence_gradient(&reference, &model, count, op->weight, (float *)op->d_logits + token * count);
        } else if (op->d_logits) {
            surprise_gradient(&model, op->next[token], count, op->weight, (float *)op->d_logits + token * count);
        }
        op->scores[token] = result;
    }
}

/* Whole runs are skipped first, and then single tokens. */
static size_t draw(const distribution *d, size_t count, float uniform) {
    double left = uniform * d->sum;
    size_t id = 0;
    for (; id + RUN < count; id += RUN) {
        float run = sum_of_run(d, id, count);
        if (run > left)
            break;
        left -= run;
    }
    for (size_t last = smaller(id + RUN, count) - 1; id < last; id++) {
        left -= expf(logits_at(d, id, 1, 0)[0] - d->peak);
        if (left < 0)
            break;
    }
    return id;
}

static void sample(oq_device *device, const oq_sample_op *op) {
    (void)device;
#pragma omp parallel for schedule(static)
    for (size_t token = 0; token < op->tokens; token++) {
        distribution d = distribution_of(op->logits + token * op->vocabulary, op->vocabulary, op->cap);
        op->ids[token] = (int32_t)draw(&d, op->vocabulary, op->uniforms[token]);
    }
}

void FOR_THIS_ISA(oq_cpu_install_score)(oq_backend *ops) {
    ops->sample = sample;
    ops->score = score;
}
