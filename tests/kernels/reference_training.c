/* The loss, the optimizer, statistics, scores and the small ops on parameter vectors. */
#include "kernels/philox.h"
#include "tests/kernels/reference.h"

static void loss(oq_device *device, const oq_loss_op *op) {
    (void)device;
    for (size_t t = 0; t < op->tokens; t++) {
        const float *y = op->y + t * op->width, *target = op->target + t * op->width;
        double error = 0, energy = OQ_LOSS_EPSILON;
        for (size_t j = 0; j < op->width; j++) {
            error += pow((double)y[j] - target[j], 2);
            energy += pow(target[j], 2);
        }
        op->token_loss[t] = (float)(error / energy);
        for (size_t j = 0; op->d_y && j < op->width; j++)
            op->d_y[t * op->width + j] =
                (float)(2 * ((double)y[j] - target[j]) / energy * op->weight * op->state->loss_scale);
    }
}

static void adam(oq_device *device, const oq_adam_op *op) {
    (void)device;
    size_t count = op->segments[0].count + op->segments[1].count;
    for (size_t i = 0; i < count; i++)
        if (!isfinite(op->gradient[i])) {
            op->state->loss_scale /= 2;
            op->state->skipped_steps++;
            return;
        }
    double beta1 = OQ_ADAM_BETA1, beta2 = OQ_ADAM_BETA2, steps = ++op->state->steps;
    for (size_t i = 0; i < count; i++) {
        double gradient = (double)op->gradient[i] / op->state->loss_scale;
        double mean = beta1 * op->mean[i] + (1 - beta1) * gradient;
        double square = beta2 * op->mean_square[i] + (1 - beta2) * gradient * gradient;
        double direction = mean / (1 - pow(beta1, steps)) / (sqrt(square / (1 - pow(beta2, steps))) + OQ_ADAM_EPSILON);
        op->parameters[i] -= (float)(op->segments[i >= op->segments[0].count].rate * direction);
        op->mean[i] = (float)mean;
        op->mean_square[i] = (float)square;
    }
}

static void map(oq_device *device, const oq_map_op *op) {
    (void)device;
    for (size_t i = 0; i < op->count; i++) {
        double x = op->x[i];
        op->y[i] = (float)(op->function == OQ_EXP ? exp(x) : reference_sigmoid(x));
    }
}

static void blend(oq_device *device, const oq_blend_op *op) {
    (void)device;
    for (size_t i = 0; i < op->count; i++)
        op->y[i] = (float)((double)op->x_weight * op->x[i] + (double)op->y_weight * op->y[i]);
}

static void gather(oq_device *device, const oq_gather_op *op) {
    (void)device;
    for (size_t i = 0; i < op->count; i++) {
        double sum = 0;
        for (const oq_term *term = op->terms + op->starts[i]; term < op->terms + op->starts[i + 1]; term++)
            sum += (double)term->weight * op->x[term->index];
        op->y[i] = (float)sum;
    }
}

static void column_statistics(oq_device *device, const oq_column_statistics_op *op) {
    (void)device;
    for (size_t j = 0; j < op->columns; j++) {
        float *sum = op->statistics + j, *squares = sum + op->columns, *peak = squares + op->columns;
        double wide_sum = *sum, wide_squares = *squares;
        for (size_t row = 0; row < op->rows; row++) {
            float x = ((const float *)op->x)[row * op->columns + j];
            wide_sum += x;
            wide_squares += (double)x * x;
            *peak = fmaxf(*peak, fabsf(x));
        }
        *sum = (float)wide_sum;
        *squares = (float)wide_squares;
    }
}

static size_t top_of(const float *logits, size_t count) {
    size_t top = 0;
    for (size_t j = 1; j < count; j++)
        if (logits[j] > logits[top])
            top = j;
    return top;
}

/* What turns a capped logit into the logarithm of its probability. */
static double log_sum_exp(const float *logits, size_t count, float cap) {
    double peak = reference_capped(logits[top_of(logits, count)], cap), sum = 0;
    for (size_t j = 0; j < count; j++)
        sum += exp(reference_capped(logits[j], cap) - peak);
    return peak + log(sum);
}

static void score(oq_device *device, const oq_score_op *op) {
    (void)device;
    size_t count = op->vocabulary;
    for (size_t t = 0; t < op->tokens; t++) {
        const float *q = op->logits + t * count;
        int32_t next = op->next[t];
        double q_total = log_sum_exp(q, count, op->cap), kl = 0;
        op->scores[t] =
            (oq_token_score){.surprise = next < 0 ? 0 : (float)(q_total - reference_capped(q[next], op->cap))};
        for (size_t j = 0; op->d_logits && j < count; j++) {
            double miss = next < 0 ? 0 : exp(reference_capped(q[j], op->cap) - q_total) - (j == (size_t)next);
            ((float *)op->d_logits)[t * count + j] = (float)(op->weight * miss * reference_cap_slope(q[j], op->cap));
        }
        if (!op->reference_logits)
            continue;
        const float *p = op->reference_logits + t * count;
        double p_total = log_sum_exp(p, count, op->reference_cap);
        for (size_t j = 0; j < count; j++) {
            double log_p = reference_capped(p[j], op->reference_cap) - p_total;
            double log_q = reference_capped(q[j], op->cap) - q_total;
            kl += exp(log_p) * (log_p - log_q);
            if (op->d_logits)
                ((float *)op->d_logits)[t * count + j] =
                    (float)(op->weight * (exp(log_q) - exp(log_p)) * reference_cap_slope(q[j], op->cap));
        }
        op->scores[t].reference_surprise =
            next < 0 ? 0 : (float)(p_total - reference_capped(p[next], op->reference_cap));
        op->scores[t].kl = (float)kl;
        op->scores[t].agrees = top_of(p, count) == top_of(q, count) ? 1 : 0;
    }
}

static void sample(oq_device *device, const oq_sample_op *op) {
    (void)device;
    for (size_t t = 0; t < op->tokens; t++) {
        const float *logits = op->logits + t * op->vocabulary;
        double total = log_sum_exp(logits, op->vocabulary, op->cap), sum = 0;
        op->ids[t] = 0;
        for (size_t j = 0; j + 1 < op->vocabulary; j++) {
            sum += exp(reference_capped(logits[j], op->cap) - total);
            op->ids[t] += sum <= op->uniforms[t];
        }
    }
}

static void sign_step(oq_device *device, const oq_sign_step_op *op) {
    (void)device;
    for (size_t i = 0; i < op->count; i++)
        if (!op->gradient)
            op->offsets[i] = ldexpf(op->units[i], -12);
        else if (op->gradient[i] != 0 && isfinite(op->gradient[i]))
            op->units[i] = (int16_t)fmin(fmax(op->units[i] - copysign(op->stride, op->gradient[i]), -32767), 32767);
}

/* philox.h is itself tested against published words and against cuRAND. */
static void random_words(oq_device *device, const oq_random_op *op) {
    (void)device;
    for (size_t i = 0; i < op->count; i++)
        op->words[i] = oq_philox_word(op->seed, i);
}

void reference_install_training(oq_backend *ops) {
    ops->loss = loss;
    ops->adam = adam;
    ops->sign_step = sign_step;
    ops->map = map;
    ops->blend = blend;
    ops->gather = gather;
    ops->column_statistics = column_statistics;
    ops->score = score;
    ops->sample = sample;
    ops->random = random_words;
}
