/* Rounding with error feedback, against least squares solved the slow way in double. */
#include "kernels/cpu/cpu.h"
#include "kernels/device.h"
#include "lib/calibrate/feedback.h"
#include "tests/support/testing.h"
#include "tests/support/tiny_model.h"

#define ROWS ((size_t)5)
#define MAX_COLUMNS ((size_t)300)

typedef struct {
    size_t n;
    oq_grid grid;
    float gram[MAX_COLUMNS * MAX_COLUMNS], energies[MAX_COLUMNS];
    float weight[ROWS * MAX_COLUMNS], drift[ROWS * MAX_COLUMNS];
    double best[ROWS * MAX_COLUMNS]; /* the unrounded optimum */
    uint8_t codes[ROWS * MAX_COLUMNS];
    oq_group_grid grids[ROWS * MAX_COLUMNS];
    uint32_t order[MAX_COLUMNS];
} problem;

/* Inputs of uneven sizes that go up and down with their neighbours. The optimum lies `drift` away from the weights. */
static problem *make_problem(size_t n, oq_grid grid, float drift) {
    problem *p = calloc(1, sizeof *p);
    require(p);
    p->n = n;
    p->grid = grid;
    for (size_t i = 0; i < n * n; i++)
        p->gram[i] = expf(0.3F * (tiny_noise(1, i / n) + tiny_noise(1, i % n))) *
                     powf(0.7F, fabsf((float)(i % n) - floorf((float)i / (float)n)));
    for (size_t i = 0; i < ROWS * n; i++) {
        p->energies[i % n] = p->gram[i % n * (n + 1)];
        p->weight[i] = tiny_noise(2, i);
        p->best[i] = p->weight[i] + drift * tiny_noise(3, i);
        for (size_t k = 0; k < n; k++)
            p->drift[i] += drift * tiny_noise(3, i / n * n + k) * p->gram[k * n + i % n];
        p->grids[i] = oq_fit_group(&grid, (oq_bounds){2.5F, -2.5F});
    }
    return p;
}

/* With tokens to spare there is next to no damping, and the drift is trusted in full. */
static void solve(problem *p, bool search) {
    oq_error err;
    oq_device *device;
    oq_feedback solver;
    oq_feedback_sizes sizes = {0};
    oq_arena arena = {0};
    assert_ok(oq_cpu_open(NULL, &device, &err));
    oq_feedback_widen(&sizes, ROWS, p->n);
    oq_feedback_lay_out(&solver, device, sizes, &arena);
    char *memory = malloc(arena.used);
    solver.host = malloc(oq_feedback_host_bytes(sizes));
    require(memory && solver.host);
    oq_feedback_lay_out(&solver, device, sizes, &(oq_arena){memset(memory, 0xff, arena.used), 0});
    for (size_t i = 0; i < p->n; i++)
        memcpy(solver.gram + i * p->n, p->gram + i * p->n, (i + 1) * sizeof(float));
    oq_feedback_layer layer = {.rows = ROWS,
                               .columns = p->n,
                               .tokens = 1000000000,
                               .grid = p->grid,
                               .search = search,
                               .weight = (const oq_operand *)p->weight,
                               .drift = p->drift,
                               .energies = p->energies,
                               .codes = p->codes,
                               .group_grid = p->grids};
    assert_ok(oq_round_with_feedback(&solver, &layer, &err));
    memcpy(p->order, solver.order, p->n * sizeof *p->order);
    free(memory);
    free(solver.host);
    oq_device_close(device);
}

static oq_group_grid grid_at(const problem *p, size_t row, size_t column) {
    return p->grids[row * oq_grid_groups(&p->grid, p->n) + column / p->grid.group_size];
}

static double miss_at(const problem *p, size_t row, size_t column) {
    oq_group_grid fit = grid_at(p, row, column);
    return p->best[row * p->n + column] - (p->codes[row * p->n + column] - (double)fit.zero) * fit.step;
}

/* Eliminating the columns that are still free leaves, in a column's row, how its optimum follows the rounded ones. */
static void assert_each_code_was_nearest_in_its_turn(const problem *p) {
    size_t n = p->n;
    double *a = calloc(n * n, sizeof *a);
    require(a);
    for (size_t i = 0; i < n * n; i++)
        a[i] = p->gram[p->order[i / n] * n + p->order[i % n]];
    for (size_t j = 0; j < n; j++) {
        for (size_t row = 0; row < ROWS; row++) {
            double miss = 0, code = p->codes[row * n + p->order[j]];
            for (size_t k = j; k < n; k++)
                miss += a[j * n + k] / a[j * n + j] * miss_at(p, row, p->order[k]);
            miss /= grid_at(p, row, p->order[j]).step;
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
    for (size_t row = 0; row < ROWS; row++)
        for (size_t i = 0; i < p->n * p->n; i++)
            sum += miss_at(p, row, i / p->n) * p->gram[i] * miss_at(p, row, i % p->n);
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
        p->codes[i] = (uint8_t)fminf(fmaxf(rintf(p->weight[i] / p->grids[0].step) + p->grids[0].zero, 0), 15);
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
    memset(p->gram, 0, sizeof p->gram);
    memset(p->energies, 0, sizeof p->energies);
    solve(p, true);
    for (size_t i = 0; i < ROWS * p->n; i++)
        require(fabs(miss_at(p, i / p->n, i % p->n)) < 2 * grid_at(p, i / p->n, i % p->n).step);
    free(p);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_code_is_the_nearest_given_those_before_it),
        cmocka_unit_test(feedback_beats_plain_rounding_and_the_search_beats_a_fixed_grid),
        cmocka_unit_test(columns_that_no_token_reached_are_rounded_plainly),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
