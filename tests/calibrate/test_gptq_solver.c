/* Rounding with error feedback, against least squares solved the slow way in double. */
#include "kernels/cpu/cpu.h"
#include "kernels/device.h"
#include "lib/calibrate/stages/gptq_solver.h"
#include "tests/support/testing.h"
#include "tests/support/tiny_model.h"

#define ROWS ((size_t)5)
#define MAX_COLUMNS ((size_t)300)
#define MAX_WEIGHTS ((size_t)9000)

typedef struct {
    size_t rows, n;
    oq_grid grid;
    float hessian[MAX_COLUMNS * MAX_COLUMNS];
    float weight[MAX_WEIGHTS], drift[MAX_WEIGHTS];
    double best[MAX_WEIGHTS]; /* the unrounded optimum */
    uint8_t codes[MAX_WEIGHTS];
    oq_group_grid grids[MAX_WEIGHTS];
    uint32_t order[MAX_COLUMNS];
    size_t tokens; /* 0 for plenty */
    bool drift_of_target;
    float *fisher; /* optional */
} problem;

/* Inputs of uneven sizes that go up and down with their neighbours. The optimum lies `drift` away from the weights. */
static problem *make_rows(size_t rows, size_t n, oq_grid grid, float drift) {
    problem *p = calloc(1, sizeof *p);
    require(p);
    p->rows = rows;
    p->n = n;
    p->grid = grid;
    for (size_t i = 0; i < n * n; i++)
        p->hessian[i] = expf(0.3F * (tiny_noise(1, i / n) + tiny_noise(1, i % n))) *
                        powf(0.7F, fabsf((float)(i % n) - floorf((float)i / (float)n)));
    for (size_t i = 0; i < rows * n; i++) {
        p->weight[i] = tiny_noise(2, i);
        p->best[i] = p->weight[i] + drift * tiny_noise(3, i);
        for (size_t k = 0; k < n; k++)
            p->drift[i] += drift * tiny_noise(3, i / n * n + k) * p->hessian[k * n + i % n];
        p->grids[i] = oq_fit_group(&grid, (oq_bounds){2.5F, -2.5F});
    }
    return p;
}

static problem *make_problem(size_t n, oq_grid grid, float drift) {
    return make_rows(ROWS, n, grid, drift);
}

/* Makes room for `at_once` layers, as a GPU gets it. */
static oq_gptq_solver open_solver(size_t rows, size_t n, size_t at_once, bool two_sided) {
    oq_error err;
    oq_gptq_solver solver = {0};
    assert_ok(oq_cpu_open(NULL, &solver.device, &err));
    solver.device->is_host = at_once == 1;
    oq_solver_widen(&solver, rows, n, at_once, two_sided);
    solver.memory = malloc(solver.bytes);
    solver.host = malloc(oq_solver_host_bytes(&solver));
    require(solver.memory && solver.host);
    memset(solver.memory, 0xff, solver.bytes);
    return solver;
}

static void close_solver(oq_gptq_solver solver) {
    free(solver.memory);
    free(solver.host);
    oq_device_close(solver.device);
}

/* With tokens to spare there is next to no damping, and the drift is trusted in full. */
static void solve(problem *p, bool search) {
    oq_error err;
    oq_gptq_solver solver = open_solver(p->rows, p->n, 1, p->fisher);
    oq_solver_buffers buffers = oq_solver_lay_out(&solver, p->rows, p->n, p->fisher);
    for (size_t i = 0; i < p->n; i++)
        memcpy(buffers.errors + i * p->n, p->hessian + i * p->n, (i + 1) * sizeof(float));
    oq_gptq_layer layer = {.rows = p->rows,
                           .columns = p->n,
                           .tokens = &(double){p->tokens ? (double)p->tokens : 1e9},
                           .grid = p->grid,
                           .search = search,
                           .hessian = buffers.errors,
                           .weight = (const oq_operand *)p->weight,
                           .drift = p->drift,
                           .drift_of_target = p->drift_of_target,
                           .fisher = p->fisher,
                           .codes = p->codes,
                           .group_grid = p->grids};
    assert_ok(oq_gptq_solve(&solver, &layer, &err));
    memcpy(p->order, buffers.inputs.order, p->n * sizeof *p->order);
    close_solver(solver);
}

static oq_group_grid grid_at(const problem *p, size_t row, size_t column) {
    return p->grids[row * oq_grid_groups(&p->grid, p->n) + column / p->grid.group_size];
}

static double miss_at(const problem *p, size_t row, size_t column) {
    oq_group_grid fit = grid_at(p, row, column);
    return p->best[row * p->n + column] - (p->codes[row * p->n + column] - (double)fit.zero) * fit.scale;
}

/* Eliminating the columns that are still free leaves, in a column's row, how its optimum follows the rounded ones. */
static void assert_each_code_was_nearest_in_its_turn(const problem *p) {
    size_t n = p->n;
    double *a = calloc(n * n, sizeof *a);
    require(a);
    for (size_t i = 0; i < n * n; i++)
        a[i] = p->hessian[p->order[i / n] * n + p->order[i % n]];
    for (size_t j = 0; j < n; j++) {
        for (size_t row = 0; row < p->rows; row++) {
            double miss = 0, code = p->codes[row * n + p->order[j]];
            for (size_t k = j; k < n; k++)
                miss += a[j * n + k] / a[j * n + j] * miss_at(p, row, p->order[k]);
            miss /= grid_at(p, row, p->order[j]).scale;
            if (!(fabs(miss) < 0.55 || (miss < 0 && code == 0) || (miss > 0 && code == oq_grid_top(&p->grid))))
                stop_test("groups of %zu, row %zu, place %zu: %g steps off", p->grid.group_size, row, j, miss);
        }
        for (size_t i = j + 1; i < n; i++)
            for (size_t k = n; k-- > j;)
                a[i * n + k] -= a[i * n + j] / a[j * n + j] * a[j * n + k];
    }
    free(a);
}

static double output_error(const problem *p) {
    double sum = 0;
    for (size_t row = 0; row < p->rows; row++)
        for (size_t i = 0; i < p->n * p->n; i++)
            sum += miss_at(p, row, i / p->n) * p->hessian[i] * miss_at(p, row, i % p->n);
    return sum;
}

static void each_code_is_the_nearest_given_those_before_it(void **state) {
    (void)state;
    static const size_t shapes[][2] = {{1, 1}, {9, 1}, {50, 7}, {192, 64}, {300, 128}, {300, 140}, {300, 300}};
    for (size_t trial = 0; trial < 2 * OQ_COUNT(shapes); trial++) {
        const size_t *shape = shapes[trial / 2];
        problem *p = make_problem(
            shape[0], (oq_grid){2 + (int)(trial % 3), shape[1], trial % 4 == 3, OQ_F16, OQ_PLAIN_GRID, 0}, 0.3F);
        solve(p, trial % 2 && shape[1] > 1);
        assert_each_code_was_nearest_in_its_turn(p);
        free(p);
    }
}

static void feedback_beats_plain_rounding_and_the_search_beats_a_fixed_grid(void **state) {
    (void)state;
    problem *p = make_problem(256, (oq_grid){4, 32, false, OQ_F16, OQ_PLAIN_GRID, 0}, 0);
    for (size_t i = 0; i < ROWS * p->n; i++)
        p->codes[i] = (uint8_t)fminf(fmaxf(rintf(p->weight[i] / p->grids[0].scale) + p->grids[0].zero, 0), 15);
    double plain = output_error(p);
    solve(p, false);
    double fixed = output_error(p);
    solve(p, true);
    require(fixed < 0.7 * plain && output_error(p) < 0.8 * fixed);
    free(p);
}

static void columns_that_no_token_reached_are_rounded_plainly(void **state) {
    (void)state;
    problem *p = make_problem(40, (oq_grid){4, 16, false, OQ_F16, OQ_PLAIN_GRID, 0}, 0);
    memset(p->hessian, 0, sizeof p->hessian);
    solve(p, true);
    for (size_t i = 0; i < ROWS * p->n; i++)
        require(fabs(miss_at(p, i / p->n, i % p->n)) < 2 * grid_at(p, i / p->n, i % p->n).scale);
    free(p);
}

/* With few tokens the damping and the trust in the drift both matter. On a fine grid a mistake in either moves codes by
 * many steps, and a last digit by one or two. */
static void the_target_alone_gives_the_codes_that_the_miss_does(void **state) {
    (void)state;
    oq_grid grid = {8, 64, false, OQ_F16, OQ_PLAIN_GRID, 0};
    problem *by_miss = make_problem(192, grid, 0.3F), *by_target = make_problem(192, grid, 0.3F);
    by_miss->tokens = by_target->tokens = 1000;
    by_target->drift_of_target = true;
    for (size_t i = 0, n = by_target->n; i < ROWS * n; i++)
        for (size_t k = 0; k < n; k++)
            by_target->drift[i] += by_target->weight[i / n * n + k] * by_target->hessian[k * n + i % n];
    solve(by_miss, false);
    solve(by_target, false);
    for (size_t i = 0; i < ROWS * by_miss->n; i++)
        require(abs(by_miss->codes[i] - by_target->codes[i]) <= 2);
    free(by_miss);
    free(by_target);
}

/* Outputs that matter mostly in three directions. */
static float *make_fisher(size_t rows) {
    float *fisher = calloc(rows * rows, sizeof *fisher);
    require(fisher);
    for (size_t i = 0; i < rows * rows; i++) {
        fisher[i] = i / rows == i % rows ? 0.2F : 0;
        for (uint64_t k = 0; k < 3; k++)
            fisher[i] += tiny_noise(20 + k, i / rows) * tiny_noise(20 + k, i % rows);
    }
    return fisher;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Row `order[i]` is in place i. With the least damping, and after Gaussian elimination. */
static double *eliminate_fisher(const problem *p, const size_t *order) {
    size_t m = p->rows;
    double *a = calloc(m * m, sizeof *a);
    require(a);
    for (size_t i = 0; i < m; i++)
        a[i] = p->fisher[i * (m + 1)];
    qsort(a, m, sizeof *a, ascending);
    double median = a[m / 2];
    for (size_t i = 0; i < m; i++)
        for (size_t k = 0; k < m; k++)
            a[i * m + k] = p->fisher[order[i] * m + order[k]];
    for (size_t i = 0; i < m; i++)
        a[i * (m + 1)] += 0.01 * (a[i * (m + 1)] + median);
    for (size_t j = 0; j < m; j++)
        for (size_t i = j + 1; i < m; i++)
            for (size_t k = m; k-- > j;)
                a[i * m + k] -= a[i * m + j] / a[j * m + j] * a[j * m + k];
    return a;
}

/* Moves each row's optimum to where it was once the turns before its own had been rounded. */
static void follow_earlier_turns(problem *p) {
    size_t m = p->rows, count = 0, *order = calloc(m, sizeof *order);
    double *errors = calloc(2 * m, sizeof *errors), *aims = errors + m;
    require(order && errors);
    for (size_t turn = 0; turn < OQ_TURNS; turn++)
        for (size_t row = turn; row < m; row += OQ_TURNS)
            order[count++] = row;
    double *a = eliminate_fisher(p, order);
    for (size_t column = 0; column < p->n; column++)
        for (size_t i = m; i--;) {
            errors[i] = miss_at(p, order[i], column);
            aims[i] = 0;
            for (size_t k = i + 1; k < m; k++)
                aims[i] -=
                    a[i * m + k] / a[i * m + i] * (order[k] % OQ_TURNS == order[i] % OQ_TURNS ? aims : errors)[k];
            p->best[order[i] * p->n + column] -= aims[i];
        }
    free(a);
    free(errors);
    free(order);
}

static void two_sided_codes_are_the_nearest_given_the_turns_before(void **state) {
    (void)state;
    static const size_t shapes[][3] = {{1, 8, 4}, {5, 32, 16}, {21, 192, 64}, {30, 280, 140}, {1043, 8, 4}};
    for (size_t i = 0; i < OQ_COUNT(shapes); i++) {
        oq_grid grid = {4, shapes[i][2], false, OQ_F16, OQ_PLAIN_GRID, 0};
        problem *p = make_rows(shapes[i][0], shapes[i][1], grid, 0.3F);
        p->fisher = make_fisher(p->rows);
        solve(p, i % 2);
        follow_earlier_turns(p);
        assert_each_code_was_nearest_in_its_turn(p);
        free(p->fisher);
        free(p);
    }
}

static void a_fisher_matrix_that_overflowed_is_left_out(void **state) {
    (void)state;
    oq_grid grid = {4, 16, false, OQ_F16, OQ_PLAIN_GRID, 0};
    problem *with = make_rows(20, 32, grid, 0.3F), *without = make_rows(20, 32, grid, 0.3F);
    with->fisher = make_fisher(20);
    with->fisher[(size_t)7 * 21] = NAN;
    solve(with, true);
    solve(without, true);
    assert_memory_equal(with->codes, without->codes, sizeof with->codes);
    free(with->fisher);
    free(with);
    free(without);
}

enum { COPIES = 5 };

typedef struct {
    uint8_t codes[COPIES * ROWS * MAX_COLUMNS];
    oq_group_grid grids[COPIES * ROWS * MAX_COLUMNS];
} rounded_copies;

/* Each copy has inputs of its own, and so its own order. */
static void round_copies(size_t n, oq_grid grid, size_t at_once, rounded_copies *result) {
    static float hessians[COPIES * MAX_COLUMNS * MAX_COLUMNS], weights[COPIES * ROWS * MAX_COLUMNS];
    static oq_super_scales super_scales[COPIES * ROWS];
    static const double tokens[COPIES] = {0, 10, 1e6, 300, 5000};
    for (size_t i = 0; i < COPIES * n * n; i++) {
        size_t copy = i / (n * n), row = i / n % n, column = i % n;
        hessians[i] =
            expf(tiny_noise(copy, row) + tiny_noise(copy, column)) * powf(0.7F, fabsf((float)row - (float)column));
    }
    for (size_t i = 0; i < COPIES * ROWS * n; i++) {
        weights[i] = tiny_noise(9, i);
        super_scales[i / n] = (oq_super_scales){0.01F * (2 + tiny_noise(7, i / n) / 2), 0.05F};
    }
    oq_error err;
    oq_gptq_solver solver = open_solver(ROWS, n, at_once, false);
    oq_gptq_layer layer = {ROWS,
                           n,
                           tokens,
                           grid,
                           true,
                           hessians,
                           (const oq_operand *)weights,
                           .codes = result->codes,
                           .group_grid = result->grids,
                           .super_scales = super_scales,
                           .copies = COPIES,
                           .copy_rows = ROWS};
    assert_ok(oq_gptq_solve(&solver, &layer, &err));
    close_solver(solver);
}

static void a_batch_of_layers_gets_the_codes_of_one_at_a_time(void **state) {
    (void)state;
    static const size_t columns[] = {96, 100, 200, 256};
    static const oq_grid grids[] = {{3, 32, false, OQ_F16, OQ_PLAIN_GRID, 0},
                                    {4, 32, true, OQ_F16, OQ_PLAIN_GRID, 0},
                                    {4, 40, false, OQ_BF16, OQ_PLAIN_GRID, 0},
                                    {4, 32, false, OQ_F16, OQ_OFFSET_GRID, 63}};
    static rounded_copies alone, together;
    for (size_t i = 0; i < OQ_COUNT(columns); i++) {
        round_copies(columns[i], grids[i], 1, &alone);
        round_copies(columns[i], grids[i], 3, &together);
        assert_memory_equal(&alone, &together, sizeof alone);
        require(alone.grids[COPIES * ROWS * oq_grid_groups(&grids[i], columns[i]) - 1].scale != 0);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_code_is_the_nearest_given_those_before_it),
        cmocka_unit_test(feedback_beats_plain_rounding_and_the_search_beats_a_fixed_grid),
        cmocka_unit_test(the_target_alone_gives_the_codes_that_the_miss_does),
        cmocka_unit_test(two_sided_codes_are_the_nearest_given_the_turns_before),
        cmocka_unit_test(a_fisher_matrix_that_overflowed_is_left_out),
        cmocka_unit_test(a_batch_of_layers_gets_the_codes_of_one_at_a_time),
        cmocka_unit_test(columns_that_no_token_reached_are_rounded_plainly),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
