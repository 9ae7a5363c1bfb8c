/* From logits to surprise, KL divergence and top-1 agreement. */
#include "kernels/cpu/vector/simd.h"

/* A vocabulary is too long to sum in float, so each run of this many is added to a double. */
#define RUN ((size_t)512)

typedef struct {
    const float *logits;
    float peak;
    size_t top;
    double sum; /* of exp(logit - peak) */
} distribution;

static distribution distribution_of(const float *logits, size_t count) {
    vec peak = splat(-INFINITY);
    for (size_t j = 0; j < count; j += LANES)
        peak = maximum(load_or(logits + j, count - j, -INFINITY), peak);
    distribution d = {logits, largest_of(peak), 0, 0};
    while (d.top + 1 < count && logits[d.top] != d.peak)
        d.top++;
    for (size_t start = 0; start < count; start += RUN) {
        vec sum = {0};
        for (size_t j = start; j < smaller(start + RUN, count); j += LANES)
            sum += exponential(load_or(logits + j, count - j, -INFINITY) - d.peak);
        d.sum += sum_of(sum);
    }
    return d;
}

static float surprise(const distribution *d, int32_t next) {
    return next < 0 ? 0 : (float)(log(d->sum) - (d->logits[next] - d->peak));
}

static float divergence(const distribution *p, const distribution *q, size_t count) {
    double total = 0;
    for (size_t start = 0; start < count; start += RUN) {
        vec sum = {0};
        for (size_t j = start; j < smaller(start + RUN, count); j += LANES) {
            vec from = load_or(p->logits + j, count - j, p->peak) - p->peak;
            vec to = load_or(q->logits + j, count - j, q->peak) - q->peak;
            sum += exponential(from) * (from - to);
        }
        total += sum_of(sum);
    }
    return (float)(total / p->sum + log(q->sum / p->sum));
}

static void divergence_gradient(const distribution *p, const distribution *q, size_t count, float weight, float *d) {
    float p_weight = (float)(weight / p->sum), q_weight = (float)(weight / q->sum);
    for (size_t j = 0; j < count; j += LANES)
        store(d + j, count - j,
              q_weight * exponential(load(q->logits + j, count - j) - q->peak) -
                  p_weight * exponential(load(p->logits + j, count - j) - p->peak));
}

static void score(oq_device *device, const oq_score_op *op) {
    (void)device;
    size_t count = op->vocabulary;
#pragma omp parallel for schedule(static)
    for (size_t token = 0; token < op->tokens; token++) {
        distribution model = distribution_of(op->logits + token * count, count);
        oq_token_score result = {.surprise = surprise(&model, op->next[token])};
        if (op->reference_logits) {
            distribution reference = distribution_of(op->reference_logits + token * count, count);
            result.reference_surprise = surprise(&reference, op->next[token]);
            result.kl = divergence(&reference, &model, count);
            result.agrees = reference.top == model.top ? 1 : 0;
            if (op->d_logits)
                divergence_gradient(&reference, &model, count, op->weight, (float *)op->d_logits + token * count);
        }
        op->scores[token] = result;
    }
}

void FOR_THIS_ISA(oq_cpu_install_score)(oq_backend *ops) {
    ops->score = score;
}
