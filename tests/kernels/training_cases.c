/* Cases for the loss, the optimizer, statistics, scores and the small ops on parameter vectors. */
#include "tests/kernels/harness.h"

static const size_t counts[] = {1, 7, 64, 1001, 17003};

static const struct {
    size_t rows, columns;
} tables[] = {{1, 1}, {3, 7}, {9, 64}, {4, 257}, {67, 250}, {8, 2311}, {2100, 8}};

static void loss(trial *t) {
    oq_loss_op op = {.tokens = IN_TURN(t, tables).rows, .width = IN_TURN(t, tables).columns};
    describe(t, "%zu x %zu", op.tokens, op.width);
    size_t count = op.tokens * op.width;
    float *target = noise(t, count, 1);
    if (op.tokens > 1)
        memset(target, 0, op.width * sizeof(float));
    op.target = input(t, "target", AS_F32, target, count);
    op.y = input(t, "y", AS_F32, noise(t, count, 1), count);
    op.token_loss = output(t, "token_loss", AS_F32, NULL, op.tokens, (tolerance){0, 2e-6});
    if (t->variant % 2) {
        op.weight = 0.3F;
        op.state = input(t, "state", AS_BYTES, &(oq_optimizer_state){.loss_scale = 96}, sizeof *op.state);
        op.d_y = output(t, "d_y", AS_F32, NULL, count, (tolerance){0, 2e-6});
    }
    t->ops->loss(t->device, &op);
}

/* Three steps, of which the second sometimes overflows. */
static void adam(trial *t) {
    static const uint32_t steps_taken[] = {0, 0, 5, 3000};
    size_t count = IN_TURN(t, counts), first = t->variant % 3 == 0 ? 0 : t->variant % 3 == 1 ? count : count / 3;
    oq_optimizer_state state = {.loss_scale = 48, .steps = ONE_OF(t, steps_taken), .skipped_steps = 2};
    float size = flip(t) ? 1 : OQ_ADAM_EPSILON, history = state.steps ? size : 0;
    describe(t, "%zu + %zu parameters after %u steps", first, count - first, state.steps);
    oq_adam_op op = {.segments = {{first, 0.05F}, {count - first, 0.005F}}};
    op.parameters = output(t, "parameters", AS_F32, noise(t, count, 1), count, (tolerance){4e-6, 0});
    op.mean = output(t, "mean", AS_F32, noise(t, count, history), count, (tolerance){1e-6 * size, 0});
    op.mean_square = output(t, "mean_square", AS_F32, between(t, count, history * history / 2, history * history),
                            count, (tolerance){0, 2e-6});
    op.state = output(t, "state", AS_BYTES, &state, sizeof state, EXACT);
    reserve(t, (oq_extents){.rows = 1, .columns = 1});
    float *device_gradient = output(t, "gradient", AS_F32, NULL, count, EXACT);
    op.gradient = device_gradient;
    for (int step = 0; step < 3; step++) {
        static const float overflows[] = {INFINITY, -INFINITY, NAN};
        float *gradient = noise(t, count, size * state.loss_scale);
        if (step == 1 && t->variant % 2) {
            size_t at = flip(t) ? count - 1 : pick(t, count);
            gradient[at] = ONE_OF(t, overflows);
        }
        t->ops->upload(t->device, device_gradient, gradient, count * sizeof(float));
        t->ops->adam(t->device, &op);
    }
}

static void map(trial *t) {
    oq_map_op op = {.count = IN_TURN(t, counts), .function = t->variant % 2 ? OQ_EXP : OQ_SIGMOID};
    describe(t, "%zu elements", op.count);
    float *x = noise(t, op.count, 8);
    if (op.count > 2) {
        x[1] = -200;
        x[2] = op.function == OQ_EXP ? 80 : 200;
    }
    bool in_place = t->variant % 4 >= 2;
    op.y = output(t, "y", AS_F32, in_place ? x : NULL, op.count, (tolerance){1e-30, 5e-7});
    op.x = in_place ? op.y : input(t, "x", AS_F32, x, op.count);
    t->ops->map(t->device, &op);
}

static void blend(trial *t) {
    oq_blend_op op = {.count = IN_TURN(t, counts), .x_weight = 0.3F, .y_weight = -1.7F};
    describe(t, "%zu elements", op.count);
    op.x = input(t, "x", AS_F32, noise(t, op.count, 1), op.count);
    op.y = output(t, "y", AS_F32, noise(t, op.count, 1), op.count, (tolerance){1e-6, 0});
    t->ops->blend(t->device, &op);
}

static void gather(trial *t) {
    const size_t sources = 50, most_terms = 5;
    oq_gather_op op = {.count = IN_TURN(t, counts)};
    describe(t, "%zu elements", op.count);
    uint32_t *starts = host_zeros(t, (op.count + 1) * sizeof *starts);
    oq_term *terms = host_zeros(t, op.count * most_terms * sizeof *terms);
    for (size_t i = 0; i < op.count; i++)
        starts[i + 1] = starts[i] + (uint32_t)pick(t, most_terms + 1);
    for (size_t i = 0; i < op.count * most_terms; i++) {
        terms[i].index = (uint32_t)pick(t, sources);
        terms[i].weight = uniform(t, -1, 1);
    }
    op.starts = input(t, "starts", AS_BYTES, starts, (op.count + 1) * sizeof *starts);
    op.terms = input(t, "terms", AS_BYTES, terms, op.count * most_terms * sizeof *terms);
    op.x = input(t, "x", AS_F32, noise(t, sources, 1), sources);
    op.y = output(t, "y", AS_F32, NULL, op.count, for_sum(most_terms, 1));
    t->ops->gather(t->device, &op);
}

static void column_statistics(trial *t) {
    oq_column_statistics_op op = {.rows = IN_TURN(t, tables).rows, .columns = IN_TURN(t, tables).columns};
    describe(t, "%zu x %zu", op.rows, op.columns);
    tolerance allowed = for_sum(op.rows, 1);
    allowed.relative *= 1 + sqrt((double)op.rows) / 8; /* squares have one sign, so their sum keeps growing */
    op.x = input(t, "x", AS_OPERAND, noise(t, op.rows * op.columns, 1), op.rows * op.columns);
    op.statistics = output(t, "statistics", AS_F32, between(t, 3 * op.columns, 0, 3), 3 * op.columns, allowed);
    reserve(t, (oq_extents){.windows = 1, .length = op.rows, .rows = 1, .columns = op.columns});
    t->ops->column_statistics(t->device, &op);
}

/* A capped logit is a float that is as large as the cap, and a few roundings from the truth. */
static void score_with_caps(trial *t, float cap, float reference_cap) {
    oq_score_op op = {.tokens = 6, .vocabulary = IN_TURN(t, counts), .cap = cap, .reference_cap = reference_cap};
    double allowed = 1e-6 + 4 * rounding_error(OQ_F32) * (cap + reference_cap);
    describe(t, "a vocabulary of %zu", op.vocabulary);
    size_t size = op.vocabulary, count = op.tokens * size;
    float *reference = noise(t, count, 3), *logits = noise(t, count, t->variant % 2 ? 0.01F : 2);
    int32_t *next = host_zeros(t, op.tokens * sizeof *next);
    for (size_t i = 0; i < count; i++)
        logits[i] += reference[i] + (i / size == 3 ? 100.0F : i / size == 4 ? -120.0F : 0);
    for (size_t token = 0; token < op.tokens; token++)
        next[token] = token == 2 ? -1 : (int32_t)pick(t, size);
    /* Two ties for first place: the lower id is the reference's choice in one token, and the higher in the other. */
    logits[size / 3] = logits[size - 1] = logits[size + size / 3] = logits[2 * size - 1] = 16;
    reference[size / 3] = reference[2 * size - 1] = 16;
    op.logits = input(t, "logits", AS_F32, logits, count);
    if (t->variant % 3)
        op.reference_logits = input(t, "reference_logits", AS_F32, reference, count);
    op.next = input(t, "next", AS_BYTES, next, op.tokens * sizeof *next);
    op.scores = output(t, "scores", AS_F32, NULL, 4 * op.tokens, (tolerance){allowed, 1e-6});
    if (t->variant % 3 == 2 || t->variant % 6 == 0) {
        op.weight = 48;
        op.d_logits = output(t, "d_logits", AS_OPERAND, NULL, count, (tolerance){allowed * op.weight, 0});
    }
    t->ops->score(t->device, &op);
}

static void score(trial *t) {
    score_with_caps(t, 0, 0);
}

static void score_capped(trial *t) {
    static const float caps[][2] = {{30, 30}, {5, 0}, {2, 11}, {0, 8}};
    score_with_caps(t, IN_TURN(t, caps)[0], IN_TURN(t, caps)[1]);
}

static void sign_step(trial *t) {
    static const float gradients[] = {1, -1, 0x1p-100F, -0x1p-100F, 0, NAN, INFINITY};
    static const int16_t starts[] = {0, 5, -2000, 32767, -32767, 32700};
    oq_sign_step_op op = {.count = IN_TURN(t, counts), .stride = (int)pick(t, 300)};
    describe(t, "%zu offsets", op.count);
    int16_t *units = host_zeros(t, op.count * sizeof *units);
    float *gradient = host_zeros(t, op.count * sizeof *gradient);
    for (size_t i = 0; i < op.count; i++) {
        units[i] = ONE_OF(t, starts);
        gradient[i] = ONE_OF(t, gradients);
    }
    op.units = output(t, "units", AS_BYTES, units, op.count * sizeof *units, EXACT);
    op.offsets = output(t, "offsets", AS_F32, NULL, op.count, EXACT);
    op.gradient = input(t, "gradient", AS_BYTES, gradient, op.count * sizeof *gradient);
    t->ops->sign_step(t->device, &op);
    op.gradient = NULL;
    t->ops->sign_step(t->device, &op);
}

/* The longest run comes back to the first of cuRAND's subsequences. Each seed is used twice in a row. */
static void random_words(trial *t) {
    static const size_t lengths[] = {1, 6, 1001, 4 * 65536 + 7};
    oq_random_op op = {.count = IN_TURN(t, lengths), .seed = t->variant / 2 * 0x0123456789abcdefU};
    describe(t, "%zu words", op.count);
    op.words = output(t, "words", AS_BYTES, NULL, op.count * sizeof *op.words, EXACT);
    t->ops->random(t->device, &op);
}

const op_case training_cases[] = {
    {"loss", loss, 2 * OQ_COUNT(tables)},
    {"adam", adam, 6 * OQ_COUNT(counts)},
    {"sign_step", sign_step, OQ_COUNT(counts)},
    {"map", map, 4 * OQ_COUNT(counts)},
    {"blend", blend, OQ_COUNT(counts)},
    {"gather", gather, OQ_COUNT(counts)},
    {"column_statistics", column_statistics, 2 * OQ_COUNT(tables)},
    {"score", score, 6 * OQ_COUNT(counts)},
    {"score_capped", score_capped, 3 * OQ_COUNT(counts)},
    {"random", random_words, 7},
    {0},
};
