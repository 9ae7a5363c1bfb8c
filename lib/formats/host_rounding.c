#include "lib/formats/host_rounding.h"

#include <assert.h>

#include "kernels/group_fit.h"
#include "lib/io/tensor.h"

typedef struct {
    const oq_grid *grid;
    oq_super_scales super_scales;
    const float *weights, *importance;
} group;

static double cost_of(const group *g, oq_group_grid fit) {
    double cost = 0;
    for (size_t i = 0; i < g->grid->group_size; i++) {
        double miss = oq_decode(g->grid, fit, oq_encode(g->grid, fit, g->weights[i])) - g->weights[i];
        cost += g->importance[i] * miss * miss;
    }
    return cost;
}

/* The weighted least-squares line through the weights, over the codes that `fit` gives them. */
static oq_group_grid refit(const group *g, oq_group_grid fit) {
    double total = 0, codes = 0, weights = 0, squares = 0, products = 0;
    for (size_t i = 0; i < g->grid->group_size; i++) {
        double share = g->importance[i], code = oq_encode(g->grid, fit, g->weights[i]);
        total += share;
        codes += share * code;
        weights += share * g->weights[i];
        squares += share * code * code;
        products += share * code * g->weights[i];
    }
    double slope = (total * products - codes * weights) / (total * squares - codes * codes);
    float scale = slope > 0 ? oq_engine_scale(g->grid, g->super_scales, (float)slope) : fit.scale;
    return oq_engine_grid(g->grid, g->super_scales, scale,
                          (float)((weights - scale * codes) / total) + scale * oq_grid_top(g->grid) / 2);
}

/* A symmetric grid has only its scale to choose, and tries slightly longer ones. */
static oq_group_grid improve(const group *g, oq_group_grid first) {
    oq_group_grid best = first, tried = first;
    double least = cost_of(g, best);
    for (int i = 1; i <= (g->grid->symmetric ? 8 : 2); i++) {
        if (g->grid->symmetric)
            tried.scale = oq_engine_scale(g->grid, g->super_scales, first.scale * (1 + (float)i / 64));
        else
            tried = refit(g, tried);
        double cost = cost_of(g, tried);
        best = cost < least ? tried : best;
        least = fmin(cost, least);
    }
    return best;
}

/* Such groups may be as long as a row. Ties fall as in the fake-quant op. */
static void round_long_groups(const oq_layer *layer, oq_float_rows rows, uint8_t *codes, oq_group_grid *grids) {
    oq_grid grid = oq_layer_grid(layer);
    size_t size = grid.group_size, groups = rows.count * layer->columns / size;
#pragma omp parallel for schedule(static)
    for (size_t g = 0; g < groups; g++) {
        oq_bounds range = {0, 0};
        for (size_t i = g * size; i < (g + 1) * size; i++) {
            float weight = oq_load_float(rows.weights, rows.type, i);
            range = (oq_bounds){fmaxf(range.high, weight), fminf(range.low, weight)};
        }
        grids[g] = oq_fit_group(&grid, range);
        for (size_t i = g * size; i < (g + 1) * size; i++)
            codes[i] =
                (uint8_t)oq_within(rintf(oq_load_float(rows.weights, rows.type, i) / grids[g].scale) + grids[g].zero, 0,
                                   oq_grid_top(&grid));
    }
}

void oq_round_rows(const oq_layer *layer, oq_float_rows rows, uint8_t *codes, oq_group_grid *grids,
                   oq_super_scales *super_scales) {
    const oq_grid *grid = &layer->grid;
    assert(!oq_is_table(grid->kind));
    if (grid->kind == OQ_PLAIN_GRID && !rows.importance) {
        round_long_groups(layer, rows, codes, grids);
        return;
    }
    size_t length = oq_run_columns(grid), size = grid->group_size, runs = rows.count * layer->columns / length;
    assert(length <= OQ_SUPER_BLOCK);
#pragma omp parallel for schedule(static)
    for (size_t run = 0; run < runs; run++) {
        float weights[OQ_SUPER_BLOCK];
        size_t first = run * length;
        oq_group_grid *fits = grids + first / size;
        oq_convert_floats(weights, OQ_F32, (const char *)rows.weights + first * oq_float_size(rows.type), rows.type,
                          length);
        super_scales[run] = oq_fit_run(grid, weights, fits);
        for (size_t i = 0; rows.importance && i < length; i += size)
            fits[i / size] =
                improve(&(group){grid, super_scales[run], weights + i, rows.importance + first % layer->columns + i},
                        fits[i / size]);
        for (size_t i = 0; i < length; i++)
            codes[first + i] = (uint8_t)oq_encode(grid, fits[i / size], weights[i]);
    }
}
