#include "lib/calibrate/stages/gptq_solver.h"

#include <assert.h>
#include <stdlib.h>

#include "kernels/batch.h"
#include "kernels/sizes.h"

#define TILE (OQ_PANEL_COLUMNS * OQ_PANEL_COLUMNS)

/* Enough layers at once to hide the latency of factoring their tiles, if they fit in so many bytes. */
#define MOST_AT_ONCE ((size_t)32)
#define BATCH_BYTES ((size_t)1 << 30)

typedef struct {
    float group_energy, energy;
    uint32_t group, column;
} ranked_column;

/* A batch of layers, which all have the same panels. */
typedef struct {
    const oq_gptq_layer *layer;
    oq_device *device;
    oq_solver_buffers own;
    oq_batch batch;
    ranked_column *columns; /* on the host, and then a word for each, and each layer's energies */
    size_t n;
} rounding;

oq_solver_buffers oq_solver_lay_out(const oq_gptq_solver *solver, size_t rows, size_t columns) {
    oq_arena arena = {solver->memory, 0};
    oq_solver_buffers own;
    own.errors = oq_take(&arena, larger(rows, columns) * columns, sizeof(float));
    own.system = oq_take(&arena, (rows + columns) * columns, sizeof(float));
    own.panel = oq_take(&arena, (rows + columns) * OQ_PANEL_COLUMNS, sizeof(float));
    own.inverses = oq_take(&arena, columns * OQ_PANEL_COLUMNS, sizeof(float));
    own.triangles = oq_take(&arena, columns * OQ_PANEL_COLUMNS, sizeof(float));
    own.dampings = oq_take(&arena, columns, sizeof(float));
    own.tile_scratch = oq_take(&arena, 2 * TILE, sizeof(double));
    own.order = oq_take(&arena, columns, sizeof(uint32_t));
    own.bytes = arena.used;
    return own;
}

static size_t most_at_once(const oq_device *device, size_t bytes, size_t copies) {
    return device->is_host ? 1 : larger(smaller(smaller(copies, MOST_AT_ONCE), BATCH_BYTES / bytes), 1);
}

void oq_solver_widen(oq_gptq_solver *solver, const oq_device *device, size_t rows, size_t columns, size_t copies) {
    size_t each = oq_solver_lay_out(solver, rows, columns).bytes;
    solver->columns = larger(solver->columns, columns);
    solver->bytes = larger(solver->bytes, each * most_at_once(device, each, copies));
}

size_t oq_solver_host_bytes(const oq_gptq_solver *solver) {
    return solver->columns * (sizeof(ranked_column) + (1 + MOST_AT_ONCE) * sizeof(float));
}

#define COMPARE(a, b) (((a) > (b)) - ((a) < (b)))

static int weakest_first(const void *first, const void *second) {
    const ranked_column *a = first, *b = second;
    return a->group_energy != b->group_energy ? COMPARE(a->group_energy, b->group_energy)
           : a->group != b->group             ? COMPARE(a->group, b->group)
           : a->energy != b->energy           ? COMPARE(a->energy, b->energy)
                                              : COMPARE(a->column, b->column);
}

typedef struct {
    double own, common;
} damping;

/* The Hessian is only an estimate, and the poorer the fewer tokens there are for each column. Damping draws it toward
 * its diagonal, and keeps a column that no token reached in play. The median is deaf to a few huge columns. */
static damping choose_damping(const rounding *r, double tokens) {
    ranked_column *columns = r->columns;
    qsort(columns, r->n, sizeof *columns, weakest_first);
    double scarcity = (double)r->n / fmax(tokens, 1);
    return (damping){1e-3 + 1.5 * scarcity, (1e-3 + 0.15 * sqrt(scarcity) + 1.5 * scarcity) * columns[r->n / 2].energy +
                                                1e-10 * columns[r->n - 1].energy + 1e-20};
}

/* Activation order: the strongest columns go last, so that they are rounded first, while the others can still make up
 * for them. A group stays together, so that its grid can be chosen when its turn comes. */
static void choose_order(const rounding *r, size_t copy, const float *energies) {
    ranked_column *columns = r->columns;
    void *words = columns + r->n;
    size_t size = r->layer->grid.group_size, bytes = r->n * sizeof(float), place = copy * r->batch.bytes;
    for (size_t i = 0; i < r->n; i++)
        columns[i] = (ranked_column){.energy = isnan(energies[i]) ? 0 : energies[i], .column = (uint32_t)i};
    damping chosen = choose_damping(r, r->layer->tokens[copy]);
    for (size_t i = 0; i < r->n; i++)
        columns[i].group = (uint32_t)(columns[i].column / size);
    float *group_energies = memset(words, 0, bytes);
    for (size_t i = 0; i < r->n; i++)
        group_energies[columns[i].group] += columns[i].energy;
    for (size_t i = 0; i < r->n; i++)
        columns[i].group_energy = group_energies[columns[i].group];
    qsort(columns, r->n, sizeof *columns, weakest_first);
    for (size_t i = 0; i < r->n; i++)
        memcpy((uint32_t *)words + i, &columns[i].column, sizeof(uint32_t));
    r->device->ops->upload(r->device, oq_offset(r->own.order, place), words, bytes);
    for (size_t i = 0; i < r->n; i++)
        memcpy((float *)words + i, &(float){(float)(chosen.common + chosen.own * columns[i].energy)}, sizeof(float));
    r->device->ops->upload(r->device, oq_offset(r->own.dampings, place), words, bytes);
}

/* From the diagonals of the Hessians. This is the solver's one wait. */
static oq_status choose_orders(const rounding *r, oq_error *err) {
    size_t n = r->n;
    float *energies = (float *)(r->columns + n) + n;
    r->device->ops->reorder(r->device, &(oq_reorder_op){.rows = n,
                                                        .columns = 1,
                                                        .x = r->layer->hessian,
                                                        .x_stride = n + 1,
                                                        .y = r->own.panel,
                                                        .y_stride = 1,
                                                        .batch = r->batch,
                                                        .x_bytes = n * n * sizeof(float),
                                                        .y_bytes = n * sizeof(float)});
    OQ_TRY(r->device->ops->download(r->device, energies, r->own.panel, r->batch.count * n * sizeof(float), err));
    for (size_t copy = 0; copy < r->batch.count; copy++)
        choose_order(r, copy, energies + copy * n);
    return OQ_OK;
}

/* The panel that ends at `end` starts here. */
static size_t panel_start(const rounding *r, size_t end) {
    const ranked_column *columns = r->columns;
    size_t first = end - 1;
    while (first && end - first < OQ_PANEL_COLUMNS && columns[first - 1].group == columns[first].group)
        first--;
    return first;
}

/* The same panels from the other side: a wide group's short panel is its first. */
static size_t panel_end(const rounding *r, size_t first) {
    size_t end = first + 1;
    while (end < r->n && r->columns[end].group == r->columns[first].group)
        end++;
    return first + 1 + (end - first - 1) % OQ_PANEL_COLUMNS;
}

static void take_panel(const rounding *r, const float *from, size_t rows, size_t width) {
    r->device->ops->reorder(r->device, &(oq_reorder_op){.rows = rows,
                                                        .columns = width,
                                                        .x = from,
                                                        .x_stride = r->n,
                                                        .y = r->own.panel,
                                                        .y_stride = width,
                                                        .batch = r->batch,
                                                        .x_bytes = r->batch.bytes,
                                                        .y_bytes = r->batch.bytes});
}

static void add_product(const rounding *r, oq_product_op op) {
    op.add = true;
    op.batch = r->batch;
    if (op.rows && op.columns && op.inner)
        r->device->ops->product(r->device, &op);
}

/* Gives a panel of the Cholesky factor L. The same steps turn the rows beneath it from R^T X into Z. */
static void factor_panel(const rounding *r, size_t first, size_t width) {
    size_t n = r->n, rows = n + (r->layer->drift ? r->layer->rows : 0) - first;
    float *top = r->own.system + first * n, *panel = r->own.panel;
    take_panel(r, top + first, rows, width);
    add_product(r, (oq_product_op){.rows = rows,
                                   .columns = width,
                                   .inner = first,
                                   .a = {top, n, false},
                                   .b = {top, n, true},
                                   .scale = -1,
                                   .y = panel,
                                   .y_stride = width});
    oq_factor_tile_op tile = {.width = width,
                              .tile = panel,
                              .dampings = r->own.dampings + first,
                              .inverse = r->own.inverses + first * OQ_PANEL_COLUMNS,
                              .feedback = r->own.triangles + first * OQ_PANEL_COLUMNS,
                              .scratch = r->own.tile_scratch,
                              .batch = r->batch};
    r->device->ops->factor_tile(r->device, &tile);
    oq_matrix inverse = {tile.inverse, width, true};
    r->device->ops->product(r->device, &(oq_product_op){.rows = rows,
                                                        .columns = width,
                                                        .inner = width,
                                                        .a = {panel, width, false},
                                                        .b = inverse,
                                                        .scale = 1,
                                                        .y = top + first,
                                                        .y_stride = n,
                                                        .batch = r->batch});
}

/* Z gathers the errors of the panels that are done. */
static void round_panel(const rounding *r, size_t first, size_t width) {
    const oq_solver_buffers *own = &r->own;
    const oq_gptq_layer *layer = r->layer;
    size_t n = r->n, rows = layer->rows;
    float *errors = own->errors + first, *z = own->system + n * n;
    take_panel(r, errors, rows, width);
    add_product(r, (oq_product_op){.rows = rows,
                                   .columns = width,
                                   .inner = width,
                                   .a = {z + first, n, false},
                                   .b = {own->inverses + first * OQ_PANEL_COLUMNS, width, false},
                                   .scale = 1,
                                   .y = own->panel,
                                   .y_stride = width});
    oq_round_panel_op op = {
        .rows = rows,
        .columns = width,
        .grid = layer->grid,
        .search = layer->search && layer->grid.group_size <= OQ_PANEL_COLUMNS,
        .wanted = own->panel,
        .feedback = own->triangles + first * OQ_PANEL_COLUMNS,
        .layer_columns = n,
        .order = own->order + first,
        .group_grid = layer->group_grid,
        .super_scales = layer->super_scales,
        .codes = layer->codes,
        .error = errors,
        .batch = r->batch,
        .batch_rows = layer->copy_rows,
    };
    r->device->ops->round_panel(r->device, &op);
    add_product(r, (oq_product_op){.rows = rows,
                                   .columns = first,
                                   .inner = width,
                                   .a = {errors, n, false},
                                   .b = {own->system + first * n, n, false},
                                   .scale = 1,
                                   .y = z,
                                   .y_stride = n});
}

static void put_in_order(const rounding *r, oq_reorder_op op) {
    op.columns = op.x_stride = op.y_stride = r->n;
    op.order = r->own.order;
    op.batch = r->batch;
    op.y_bytes = r->batch.bytes;
    r->device->ops->reorder(r->device, &op);
}

/* A fit to few tokens also fits their noise, which then adds to the error on any other text. */
static float trust_in_drift(const oq_gptq_layer *layer) {
    return (float)(1 / (1 + 1.5 * sqrt((double)layer->columns / layer->tokens[0])));
}

static size_t copy_bytes(const oq_device *device, const oq_gptq_layer *layer) {
    return layer->copy_rows * layer->columns * oq_float_size(device->compute_type);
}

static void set_up(const rounding *r) {
    const oq_gptq_layer *layer = r->layer;
    const oq_backend *ops = r->device->ops;
    size_t n = r->n, rows = layer->rows, weights = rows * n;
    float *errors = r->own.errors, *z = r->own.system + n * n;
    oq_reorder_op take_weights = {
        .rows = rows, .x = layer->weight, .of_operands = true, .y = errors, .x_bytes = copy_bytes(r->device, layer)};
    oq_reorder_op add_damped_weights = take_weights;
    add_damped_weights.factors = r->own.dampings;
    put_in_order(
        r,
        (oq_reorder_op){
            .rows = n, .x = layer->hessian, .symmetric = true, .y = r->own.system, .x_bytes = n * n * sizeof(float)});
    for (size_t copy = 0; copy < r->batch.count; copy++)
        ops->clear(r->device, oq_offset(z, copy * r->batch.bytes), weights * sizeof(float));
    if (layer->drift) {
        put_in_order(r, (oq_reorder_op){.rows = rows, .x = layer->drift, .y = errors});
        if (layer->drift_of_target)
            put_in_order(r, add_damped_weights);
        ops->blend(r->device, &(oq_blend_op){weights, trust_in_drift(layer), 0, errors, z});
    }
    put_in_order(r, take_weights);
    if (layer->drift_of_target)
        ops->blend(r->device, &(oq_blend_op){weights, 0, 1 - trust_in_drift(layer), z, errors});
}

static oq_status round_batch(const rounding *r, oq_error *err) {
    OQ_TRY(choose_orders(r, err));
    set_up(r);
    for (size_t first = 0, end; first < r->n; first = end) {
        end = panel_end(r, first);
        factor_panel(r, first, end - first);
    }
    for (size_t end = r->n, first; end; end = first) {
        first = panel_start(r, end);
        round_panel(r, first, end - first);
    }
    return OQ_OK;
}

static oq_gptq_layer from_copy(const oq_device *device, oq_gptq_layer layer, size_t copy) {
    size_t rows = copy * layer.copy_rows;
    layer.tokens += copy;
    layer.hessian += copy * layer.columns * layer.columns;
    layer.codes += rows * layer.columns;
    layer.group_grid += rows * oq_grid_groups(&layer.grid, layer.columns);
    OQ_ADVANCE_OPTIONAL(layer.super_scales, rows * layer.columns / OQ_SUPER_BLOCK * sizeof *layer.super_scales);
    OQ_ADVANCE(layer.weight, copy * copy_bytes(device, &layer));
    return layer;
}

/* A short last group takes another place in each layer's order, so such layers do not share their panels. */
oq_status oq_gptq_solve(const oq_gptq_solver *solver, const oq_gptq_layer *layer, oq_error *err) {
    oq_solver_buffers own = oq_solver_lay_out(solver, layer->rows, layer->columns);
    assert(own.bytes <= solver->bytes && layer->columns <= solver->columns);
    assert(!layer->drift || layer->copies <= 1);
    size_t copies = larger(layer->copies, 1), at_once = most_at_once(solver->device, own.bytes, copies);
    at_once = layer->columns % layer->grid.group_size ? 1 : smaller(at_once, solver->bytes / own.bytes);
    for (size_t copy = 0; copy < copies; copy += at_once) {
        oq_gptq_layer part = from_copy(solver->device, *layer, copy);
        oq_batch batch = {smaller(at_once, copies - copy), own.bytes};
        OQ_TRY(round_batch(&(rounding){&part, solver->device, own, batch, solver->host, layer->columns}, err));
    }
    return OQ_OK;
}

oq_product_op oq_hessian_op(const oq_operand *x, size_t tokens, size_t columns, bool add, oq_precision precision,
                            float *hessian) {
    return (oq_product_op){.rows = columns,
                           .columns = columns,
                           .inner = tokens,
                           .a = {x, columns, true},
                           .b = {x, columns, false},
                           .of_operands = true,
                           .scale = 1,
                           .add = add,
                           .lower = true,
                           .y = hessian,
                           .y_stride = columns,
                           .precision = precision};
}

oq_gptq_layer oq_rows_to_round(const oq_block *block, oq_value linear, oq_row_slice slice, oq_share rows, bool search) {
    size_t columns = block->graph.nodes[linear].layers[0].columns, first_row = slice.first_row + rows.first;
    size_t first_group = slice.first_group + rows.first * oq_grid_groups(&slice.grid, columns);
    oq_recorded_slice recorded = oq_slice_in_record(block, linear, first_row, first_group, block->record);
    return (oq_gptq_layer){
        .rows = rows.count,
        .columns = columns,
        .grid = slice.grid,
        .search = search,
        .weight = oq_operand_at(block, block->nodes[linear].temp_weight, first_row * columns),
        .codes = recorded.codes,
        .group_grid = recorded.grids,
        .super_scales = slice.grid.max_sub_scale ? recorded.super_scales : NULL,
    };
}

oq_status oq_share_rounded(oq_team *team, oq_device *device, size_t rank, const oq_gptq_layer *layer, size_t rows,
                           size_t groups, oq_error *err) {
    OQ_TRY(oq_broadcast_from_device(team, device, rank, layer->codes, rows * layer->columns, err));
    return oq_broadcast_from_device(team, device, rank, layer->group_grid, groups * sizeof *layer->group_grid, err);
}
