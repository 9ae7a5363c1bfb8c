#include "lib/calibrate/feedback.h"

#include <stdlib.h>

#include "kernels/sizes.h"

#define TILE (OQ_PANEL_COLUMNS * OQ_PANEL_COLUMNS)

typedef struct {
    float group_energy, energy;
    uint32_t group, column;
} ranked_column;

typedef struct {
    double factor[TILE], inverse[TILE];
    float tile[TILE];
    ranked_column columns[]; /* then a word for each */
} host_memory;

typedef struct {
    const oq_feedback *solver;
    const oq_feedback_layer *layer;
    oq_device *device;
    host_memory *host;
    size_t n;
    double own_damping, common_damping;
} rounding;

void oq_feedback_widen(oq_feedback_sizes *sizes, size_t rows, size_t columns) {
    sizes->columns = larger(sizes->columns, columns);
    sizes->rows_and_columns = larger(sizes->rows_and_columns, rows + columns);
    sizes->gram = larger(sizes->gram, columns * columns);
    sizes->weights = larger(sizes->weights, rows * columns);
    sizes->system = larger(sizes->system, (rows + columns) * columns);
}

void oq_feedback_lay_out(oq_feedback *solver, oq_device *device, oq_feedback_sizes sizes, oq_arena *arena) {
    solver->device = device;
    solver->gram = oq_take(arena, larger(sizes.gram, sizes.weights), sizeof(float));
    solver->system = oq_take(arena, sizes.system, sizeof(float));
    solver->panel = oq_take(arena, sizes.rows_and_columns * OQ_PANEL_COLUMNS, sizeof(float));
    solver->inverses = oq_take(arena, sizes.columns * OQ_PANEL_COLUMNS, sizeof(float));
    solver->triangles = oq_take(arena, sizes.columns * OQ_PANEL_COLUMNS, sizeof(float));
    solver->order = oq_take(arena, sizes.columns, sizeof(uint32_t));
}

size_t oq_feedback_host_bytes(oq_feedback_sizes sizes) {
    return sizeof(host_memory) + sizes.columns * (sizeof(ranked_column) + sizeof(uint32_t));
}

#define COMPARE(a, b) (((a) > (b)) - ((a) < (b)))

static int weakest_first(const void *first, const void *second) {
    const ranked_column *a = first, *b = second;
    return a->group_energy != b->group_energy ? COMPARE(a->group_energy, b->group_energy)
           : a->group != b->group             ? COMPARE(a->group, b->group)
           : a->energy != b->energy           ? COMPARE(a->energy, b->energy)
                                              : COMPARE(a->column, b->column);
}

/* X^T X is only an estimate, and the poorer the fewer tokens there are for each column. Damping draws it toward its
 * diagonal, and keeps a column that no token reached in play. The median is deaf to a few huge columns. */
static void choose_damping(rounding *r) {
    ranked_column *columns = r->host->columns;
    qsort(columns, r->n, sizeof *columns, weakest_first);
    double scarcity = (double)r->n / (double)r->layer->tokens;
    r->own_damping = 1e-3 + 1.5 * scarcity;
    r->common_damping = (1e-3 + 0.15 * sqrt(scarcity) + 1.5 * scarcity) * columns[r->n / 2].energy +
                        1e-10 * columns[r->n - 1].energy + 1e-20;
}

/* The strongest columns go last, so that they are rounded first, while the others can still make up for them. A group
 * stays together, so that its grid can be chosen when its turn comes. */
static oq_status choose_order(rounding *r, oq_error *err) {
    ranked_column *columns = r->host->columns;
    void *words = columns + r->n;
    size_t size = r->layer->grid.group_size;
    OQ_TRY(r->device->ops->download(r->device, words, r->layer->energies, r->n * sizeof(float), err));
    const float *energies = words;
    for (size_t i = 0; i < r->n; i++)
        columns[i] = (ranked_column){.energy = isnan(energies[i]) ? 0 : energies[i], .column = (uint32_t)i};
    choose_damping(r);
    for (size_t i = 0; i < r->n; i++)
        columns[i].group = (uint32_t)(columns[i].column / size);
    float *group_energies = memset(words, 0, r->n * sizeof(float));
    for (size_t i = 0; i < r->n; i++)
        group_energies[columns[i].group] += columns[i].energy;
    for (size_t i = 0; i < r->n; i++)
        columns[i].group_energy = group_energies[columns[i].group];
    qsort(columns, r->n, sizeof *columns, weakest_first);
    for (size_t i = 0; i < r->n; i++)
        memcpy((uint32_t *)words + i, &columns[i].column, sizeof(uint32_t));
    r->device->ops->upload(r->device, r->solver->order, words, r->n * sizeof(uint32_t));
    return OQ_OK;
}

/* The panel that ends at `end` starts here. */
static size_t panel_start(const rounding *r, size_t end) {
    const ranked_column *columns = r->host->columns;
    size_t first = end - 1;
    while (first && end - first < OQ_PANEL_COLUMNS && columns[first - 1].group == columns[first].group)
        first--;
    return first;
}

/* The same panels from the other side: a wide group's short panel is its first. */
static size_t panel_end(const rounding *r, size_t first) {
    size_t end = first + 1;
    while (end < r->n && r->host->columns[end].group == r->host->columns[first].group)
        end++;
    return first + 1 + (end - first - 1) % OQ_PANEL_COLUMNS;
}

/* Cholesky's method on `host->tile`. Rounding errors aside, no pivot can fall below its damping. */
static void factor_tile(const rounding *r, size_t first, size_t width) {
    double *factor = r->host->factor;
    for (size_t i = 0; i < width; i++) {
        double damping = r->common_damping + r->own_damping * r->host->columns[first + i].energy;
        for (size_t j = 0; j <= i; j++) {
            double rest = r->host->tile[i * width + j];
            for (size_t k = 0; k < j; k++)
                rest -= factor[i * width + k] * factor[j * width + k];
            factor[i * width + j] = j < i ? rest / factor[j * width + j] : sqrt(fmax(rest, 0) + damping);
        }
    }
}

static void invert_tile(host_memory *host, size_t width) {
    memset(host->inverse, 0, width * width * sizeof(double));
    for (size_t i = 0; i < width; i++) {
        double *row = host->inverse + i * width;
        row[i] = 1;
        for (size_t k = 0; k < i; k++)
            for (size_t j = 0; j <= k; j++)
                row[j] -= host->factor[i * width + k] * host->inverse[k * width + j];
        for (size_t j = 0; j <= i; j++)
            row[j] /= host->factor[i * width + i];
    }
}

static void upload_tiles(const rounding *r, size_t first, size_t width) {
    host_memory *host = r->host;
    size_t bytes = width * width * sizeof(float);
    for (size_t i = 0; i < width * width; i++)
        host->tile[i] = (float)host->inverse[i];
    r->device->ops->upload(r->device, r->solver->inverses + first * OQ_PANEL_COLUMNS, host->tile, bytes);
    for (size_t j = 0; j < width; j++)
        for (size_t i = 0; i <= j; i++) {
            double pivot = host->factor[i * width + i];
            host->tile[j * width + i] = (float)(i < j ? host->factor[j * width + i] / pivot : pivot * pivot);
        }
    r->device->ops->upload(r->device, r->solver->triangles + first * OQ_PANEL_COLUMNS, host->tile, bytes);
}

static void take_panel(const rounding *r, const float *from, size_t rows, size_t width) {
    r->device->ops->reorder(
        r->device,
        &(oq_reorder_op){
            .rows = rows, .columns = width, .x = from, .x_stride = r->n, .y = r->solver->panel, .y_stride = width});
}

static void add_product(const rounding *r, oq_product_op op) {
    op.add = true;
    if (op.rows && op.columns && op.inner)
        r->device->ops->product(r->device, &op);
}

/* Gives a panel of L. The same steps turn the rows beneath it from R^T X into Z. */
static oq_status factor_panel(const rounding *r, size_t first, size_t width, oq_error *err) {
    size_t n = r->n, rows = n + (r->layer->drift ? r->layer->rows : 0) - first;
    float *top = r->solver->system + first * n, *panel = r->solver->panel;
    take_panel(r, top + first, rows, width);
    add_product(r, (oq_product_op){.rows = rows,
                                   .columns = width,
                                   .inner = first,
                                   .a = {top, n, false},
                                   .b = {top, n, true},
                                   .scale = -1,
                                   .y = panel,
                                   .y_stride = width});
    OQ_TRY(r->device->ops->download(r->device, r->host->tile, panel, width * width * sizeof(float), err));
    factor_tile(r, first, width);
    invert_tile(r->host, width);
    upload_tiles(r, first, width);
    oq_matrix inverse = {r->solver->inverses + first * OQ_PANEL_COLUMNS, width, true};
    r->device->ops->product(r->device, &(oq_product_op){.rows = rows,
                                                        .columns = width,
                                                        .inner = width,
                                                        .a = {panel, width, false},
                                                        .b = inverse,
                                                        .scale = 1,
                                                        .y = top + first,
                                                        .y_stride = n});
    return OQ_OK;
}

/* Z gathers the errors of the panels that are done. */
static void round_panel(const rounding *r, size_t first, size_t width) {
    const oq_feedback *solver = r->solver;
    const oq_feedback_layer *layer = r->layer;
    size_t n = r->n, rows = layer->rows;
    float *errors = solver->gram + first, *z = solver->system + n * n;
    take_panel(r, errors, rows, width);
    add_product(r, (oq_product_op){.rows = rows,
                                   .columns = width,
                                   .inner = width,
                                   .a = {z + first, n, false},
                                   .b = {solver->inverses + first * OQ_PANEL_COLUMNS, width, false},
                                   .scale = 1,
                                   .y = solver->panel,
                                   .y_stride = width});
    oq_round_panel_op op = {
        .rows = rows,
        .columns = width,
        .grid = layer->grid,
        .search = layer->search && layer->grid.group_size <= OQ_PANEL_COLUMNS,
        .wanted = solver->panel,
        .feedback = solver->triangles + first * OQ_PANEL_COLUMNS,
        .layer_columns = n,
        .group = r->host->columns[first].group,
        .order = solver->order + first,
        .group_grid = layer->group_grid,
        .units = layer->units,
        .codes = layer->codes,

        .error = errors,
    };
    r->device->ops->round_panel(r->device, &op);
    add_product(r, (oq_product_op){.rows = rows,
                                   .columns = first,
                                   .inner = width,
                                   .a = {errors, n, false},
                                   .b = {solver->system + first * n, n, false},
                                   .scale = 1,
                                   .y = z,
                                   .y_stride = n});
}

static void put_in_order(const rounding *r, oq_reorder_op op) {
    op.columns = op.x_stride = op.y_stride = r->n;
    op.order = r->solver->order;
    r->device->ops->reorder(r->device, &op);
}

/* A fit to few tokens also fits their noise, which then adds to the error on any other text. */
static float trust_in_drift(const oq_feedback_layer *layer) {
    return (float)(1 / (1 + 1.5 * sqrt((double)layer->columns / (double)layer->tokens)));
}

oq_status oq_round_with_feedback(const oq_feedback *solver, const oq_feedback_layer *layer, oq_error *err) {
    oq_device *device = solver->device;
    size_t n = layer->columns, weights = layer->rows * n;
    rounding r = {.solver = solver, .layer = layer, .device = device, .host = solver->host, .n = n};
    float *z = solver->system + n * n;
    OQ_TRY(choose_order(&r, err));
    put_in_order(&r, (oq_reorder_op){.rows = n, .x = solver->gram, .symmetric = true, .y = solver->system});
    device->ops->clear(device, z, weights * sizeof(float));
    if (layer->drift) {
        put_in_order(&r, (oq_reorder_op){.rows = layer->rows, .x = layer->drift, .y = solver->gram});
        device->ops->blend(device, &(oq_blend_op){weights, trust_in_drift(layer), 0, solver->gram, z});
    }
    put_in_order(&r, (oq_reorder_op){.rows = layer->rows, .x = layer->weight, .of_operands = true, .y = solver->gram});
    for (size_t first = 0, end; first < n; first = end) {
        end = panel_end(&r, first);
        OQ_TRY(factor_panel(&r, first, end - first, err));
    }
    for (size_t end = n, first; end; end = first) {
        first = panel_start(&r, end);
        round_panel(&r, first, end - first);
    }
    return OQ_OK;
}
