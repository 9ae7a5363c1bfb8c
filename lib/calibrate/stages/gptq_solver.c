#include "lib/calibrate/stages/gptq_solver.h"

#include <assert.h>

#include "kernels/batch.h"
#include "kernels/sizes.h"

/* Enough layers at once to hide the latency of factoring their tiles, if they fit in so many bytes. */
#define MOST_AT_ONCE ((size_t)32)
#define BATCH_BYTES ((size_t)1 << 30)

static size_t rows_in_turn(size_t rows, size_t turn) {
    return (rows + OQ_TURNS - 1 - turn) / OQ_TURNS;
}

oq_solver_buffers oq_solver_lay_out(const oq_gptq_solver *solver, size_t rows, size_t columns, bool two_sided) {
    oq_arena arena = {solver->memory, 0};
    oq_solver_buffers own = {.errors = oq_take(&arena, larger(rows, columns) * columns, sizeof(float))};
    own.inputs = oq_cholesky_lay_out(solver->device, columns, rows, &arena);
    own.inputs.columns = solver->host;
    if (two_sided) {
        own.fisher = oq_take(&arena, larger(rows * rows, rows_in_turn(rows, 0) * columns), sizeof(float));
        own.outputs = oq_cholesky_lay_out(solver->device, rows, 0, &arena);
        own.outputs.columns = oq_offset(solver->host, oq_cholesky_host_bytes(solver->columns, MOST_AT_ONCE));
    }
    own.bytes = arena.used;
    return own;
}

static size_t most_at_once(const oq_device *device, size_t bytes, size_t copies) {
    return device->is_host ? 1 : larger(smaller(smaller(copies, MOST_AT_ONCE), BATCH_BYTES / bytes), 1);
}

void oq_solver_widen(oq_gptq_solver *solver, size_t rows, size_t columns, size_t copies, bool two_sided) {
    size_t each = oq_solver_lay_out(solver, rows, columns, two_sided).bytes;
    solver->columns = larger(solver->columns, columns);
    solver->two_sided_rows = larger(solver->two_sided_rows, two_sided ? rows : 0);
    solver->bytes = larger(solver->bytes, each * most_at_once(solver->device, each, copies));
}

size_t oq_solver_host_bytes(const oq_gptq_solver *solver) {
    return oq_cholesky_host_bytes(solver->columns, MOST_AT_ONCE) + oq_cholesky_host_bytes(solver->two_sided_rows, 1);
}

/* A batch of layers, which all have the same panels. */
typedef struct {
    const oq_gptq_layer *layer;
    oq_device *device;
    oq_solver_buffers own;
    const oq_cholesky *inputs;
    size_t n;
    float *z; /* [rows, columns], beneath L */
} rounding;

/* The Hessian is only an estimate, and the poorer the fewer tokens there are for each column. Damping draws it toward
 * its diagonal, and keeps a column that no token reached in play. The median is deaf to a few huge columns. */
static oq_damping choose_damping(const oq_cholesky *c, double tokens) {
    double scarcity = (double)c->n / fmax(tokens, 1), median = c->columns[c->n / 2].energy;
    double own = 1e-3 + 1.5 * (1 + fmin(2 * scarcity, 1)) * scarcity;
    return (oq_damping){own, (own + 0.15 * sqrt(scarcity)) * median + 1e-10 * c->columns[c->n - 1].energy + 1e-20};
}

/* Activation order: the strongest columns go last, so that they are rounded first, while the others can still make up
 * for them. A group stays together, so that its grid can be chosen when its turn comes. */
static void order_columns(const rounding *r, size_t copy, const float *energies) {
    oq_ranked_column *columns = r->inputs->columns;
    oq_rank_columns(r->inputs, energies);
    oq_damping damping = choose_damping(r->inputs, r->layer->tokens[copy]);
    float *group_energies = memset(columns + r->n, 0, r->n * sizeof(float));
    for (size_t i = 0; i < r->n; i++) {
        columns[i].group = (uint32_t)(columns[i].column / r->layer->grid.group_size);
        group_energies[columns[i].group] += columns[i].energy;
    }
    for (size_t i = 0; i < r->n; i++)
        columns[i].group_energy = group_energies[columns[i].group];
    oq_sort_columns(r->inputs);
    oq_set_order(r->inputs, copy, damping);
}

/* A fit to few tokens also fits their noise, which then adds to the error on any other text. */
float oq_trust_in_drift(size_t columns, double tokens) {
    double scarcity = (double)columns / fmax(tokens, 1);
    return (float)(1 / (1 + (1.5 + fmin(2 * scarcity, 1)) * sqrt(scarcity)));
}

static size_t copy_bytes(const oq_device *device, const oq_gptq_layer *layer) {
    return layer->copy_rows * layer->columns * oq_float_size(device->compute_type);
}

static void set_up(const rounding *r) {
    const oq_gptq_layer *layer = r->layer;
    const oq_backend *ops = r->device->ops;
    size_t rows = layer->rows, weights = rows * r->n;
    float *errors = r->own.errors;
    oq_reorder_op take_weights = {
        .rows = rows, .x = layer->weight, .of_operands = true, .y = errors, .x_bytes = copy_bytes(r->device, layer)};
    oq_reorder_op add_damped_weights = take_weights;
    add_damped_weights.factors = r->inputs->dampings;
    oq_take_hessians(r->inputs, layer->hessian);
    for (size_t copy = 0; copy < r->inputs->batch.count; copy++)
        ops->clear(r->device, oq_offset(r->z, copy * r->inputs->batch.bytes), weights * sizeof(float));
    if (layer->drift) {
        oq_put_in_order(
            r->inputs,
            (oq_reorder_op){.rows = rows, .x = layer->drift, .y = errors, .x_bytes = weights * sizeof(float)});
        if (layer->drift_of_target)
            oq_put_in_order(r->inputs, add_damped_weights);
        for (size_t copy = 0, at = 0; copy < r->inputs->batch.count; copy++, at += r->inputs->batch.bytes)
            ops->blend(r->device, &(oq_blend_op){weights, oq_trust_in_drift(r->n, layer->tokens[copy]), 0,
                                                 oq_offset(errors, at), oq_offset(r->z, at)});
    }
    oq_put_in_order(r->inputs, take_weights);
    if (layer->drift_of_target)
        ops->blend(r->device, &(oq_blend_op){weights, 0, 1 - oq_trust_in_drift(r->n, *layer->tokens), r->z, errors});
}

/* Every `step`th row, from `first` on, and their Z [count, columns]. */
typedef struct {
    size_t first, step, count;
    float *z;
} row_set;

/* y += Z L^-1, for one panel whose later ones have left their errors in Z. */
static void add_solution(const rounding *r, row_set rows, size_t first, size_t width, float *y, size_t stride) {
    oq_add_product(r->inputs, (oq_product_op){.rows = rows.count,
                                              .columns = width,
                                              .inner = width,
                                              .a = {rows.z + first, r->n, false},
                                              .b = oq_tile_inverse(r->inputs, first, width, false),
                                              .scale = 1,
                                              .y = y,
                                              .y_stride = stride});
}

/* Z += scale * errors L, for the columns before their panel. */
static void feed_back(const rounding *r, row_set rows, size_t first, size_t width, oq_matrix errors, float scale) {
    oq_add_product(r->inputs, (oq_product_op){.rows = rows.count,
                                              .columns = first,
                                              .inner = width,
                                              .a = errors,
                                              .b = {r->inputs->system + first * r->n, r->n, false},
                                              .scale = scale,
                                              .y = rows.z,
                                              .y_stride = r->n});
}

/* To the op, the rows that are skipped are more columns of those that are not. */
static void round_rows(const rounding *r, row_set rows) {
    const oq_gptq_layer *layer = r->layer;
    const oq_cholesky *inputs = r->inputs;
    size_t skipped = rows.first * r->n, stride = rows.step * r->n;
    for (size_t end = r->n, first; end; end = first) {
        first = oq_panel_start(inputs, end);
        oq_round_panel_op op = {
            .rows = rows.count,
            .columns = end - first,
            .grid = layer->grid,
            .search = layer->search && layer->grid.group_size <= OQ_PANEL_COLUMNS,
            .wanted = inputs->panel,
            .feedback = inputs->feedback + first * OQ_PANEL_COLUMNS,
            .layer_columns = stride,
            .order = inputs->order + first,
            .group_grid = layer->group_grid + skipped / layer->grid.group_size,
            .super_scales = layer->super_scales ? layer->super_scales + skipped / OQ_SUPER_BLOCK : NULL,
            .codes = layer->codes + skipped,
            .error = r->own.errors + skipped + first,
            .batch = inputs->batch,
            .batch_rows = layer->copy_rows,
        };
        oq_take_panel(inputs, op.error, stride, rows.count, op.columns);
        add_solution(r, rows, first, op.columns, inputs->panel, op.columns);
        r->device->ops->round_panel(r->device, &op);
        feed_back(r, rows, first, op.columns, (oq_matrix){op.error, stride, false}, 1);
    }
}

/* Factors the Fisher matrix with the rows sorted by turn. One that overflowed is no use. */
static oq_status factor_outputs(const rounding *r, bool *is_finite, oq_error *err) {
    const oq_cholesky *outputs = &r->own.outputs;
    const float *energies;
    assert(outputs->columns);
    OQ_TRY(oq_read_energies(outputs, r->layer->fisher, &energies, err));
    oq_rank_columns(outputs, energies);
    double own = 0.8 * sqrt(r->layer->fisher_scarcity) + 0.01;
    oq_damping damping = {own, own * outputs->columns[outputs->n / 2].energy +
                                   1e-10 * outputs->columns[outputs->n - 1].energy + 1e-20};
    *is_finite = true;
    for (size_t row = 0, place = 0, turn = 0; place < outputs->n; place++) {
        outputs->columns[place] = (oq_ranked_column){0, energies[row], (uint32_t)turn, (uint32_t)row};
        *is_finite &= isfinite(energies[row]) != 0;
        row = row + OQ_TURNS < outputs->n ? row + OQ_TURNS : ++turn;
    }
    oq_set_order(outputs, 0, damping);
    oq_take_hessians(outputs, r->layer->fisher);
    oq_factorize(outputs, 0);
    return OQ_OK;
}

/* Adds Z L^-1 to the weights, so that a row's error is measured from its optimum. */
static void move_to_optimum(const rounding *r) {
    row_set all = {0, 1, r->layer->rows, r->z};
    float *shift = r->inputs->panel;
    for (size_t end = r->n, first; end; end = first) {
        first = oq_panel_start(r->inputs, end);
        size_t width = end - first;
        r->device->ops->clear(r->device, shift, all.count * width * sizeof(float));
        add_solution(r, all, first, width, shift, width);
        add_solution(r, all, first, width, r->own.errors + first, r->n);
        feed_back(r, all, first, width, (oq_matrix){shift, width, false}, -1);
    }
}

/* The errors that these rows had best have, given those of the later places: the solution of M^T E = 0 for theirs. Each
 * goes into `by_place`, and is taken from the row's weights. */
static void aim_rows(const rounding *r, row_set rows, size_t first_place, float *by_place) {
    const oq_cholesky *outputs = &r->own.outputs;
    size_t n = r->n, places = outputs->n;
    for (size_t end = first_place + rows.count, first; end > first_place; end = first) {
        first = oq_panel_start(outputs, end);
        oq_product_op op = {.rows = end - first, .columns = n, .scale = 1, .y = rows.z, .y_stride = n};
        op.inner = places - end;
        op.a = (oq_matrix){outputs->system + end * places + first, places, true};
        op.b = (oq_matrix){by_place + end * n, n, false};
        r->device->ops->product(r->device, &op);
        op.inner = op.rows;
        op.a = oq_tile_inverse(outputs, first, op.rows, true);
        op.b = (oq_matrix){rows.z, n, false};
        op.scale = -1;
        op.y = by_place + first * n;
        r->device->ops->product(r->device, &op);
        op.scale = 1;
        op.y = r->own.errors + (rows.first + (first - first_place) * OQ_TURNS) * n;
        op.y_stride = OQ_TURNS * n;
        oq_add_product(outputs, op);
    }
}

/* Z now holds the rows' errors by their places, and the Fisher matrix's room serves as a turn's own Z. */
static void round_in_turns(const rounding *r) {
    const oq_backend *ops = r->device->ops;
    size_t n = r->n, all = r->layer->rows;
    if (r->layer->drift)
        move_to_optimum(r);
    ops->clear(r->device, r->z, all * n * sizeof(float));
    for (size_t turn = smaller(OQ_TURNS, all), place = all; turn--;) {
        row_set rows = {turn, OQ_TURNS, rows_in_turn(all, turn), r->own.fisher};
        place -= rows.count;
        if (place + rows.count < all)
            aim_rows(r, rows, place, r->z);
        ops->clear(r->device, rows.z, rows.count * n * sizeof(float));
        round_rows(r, rows);
        ops->reorder(r->device, &(oq_reorder_op){.rows = rows.count,
                                                 .columns = n,
                                                 .x = r->own.errors + turn * n,
                                                 .x_stride = OQ_TURNS * n,
                                                 .y = rows.z,
                                                 .y_stride = n});
        ops->blend(r->device, &(oq_blend_op){rows.count * n, 1, 1, rows.z, r->z + place * n});
    }
}

static oq_status round_batch(const rounding *r, oq_error *err) {
    const oq_gptq_layer *layer = r->layer;
    const float *energies;
    OQ_TRY(oq_read_energies(r->inputs, layer->hessian, &energies, err));
    for (size_t copy = 0; copy < r->inputs->batch.count; copy++)
        order_columns(r, copy, energies + copy * r->n);
    bool in_turns = false;
    if (layer->fisher && r->n % layer->grid.group_size == 0)
        OQ_TRY(factor_outputs(r, &in_turns, err));
    set_up(r);
    oq_factorize(r->inputs, layer->drift ? layer->rows : 0);
    if (in_turns)
        round_in_turns(r);
    else
        round_rows(r, (row_set){0, 1, layer->rows, r->z});
    return OQ_OK;
}

static oq_gptq_layer from_copy(const oq_device *device, oq_gptq_layer layer, size_t copy) {
    size_t rows = copy * layer.copy_rows;
    layer.tokens += copy;
    layer.hessian += copy * layer.columns * layer.columns;
    OQ_ADVANCE_OPTIONAL(layer.drift, copy * layer.rows * layer.columns * sizeof(float));
    layer.codes += rows * layer.columns;
    layer.group_grid += rows * oq_grid_groups(&layer.grid, layer.columns);
    OQ_ADVANCE_OPTIONAL(layer.super_scales, rows * layer.columns / OQ_SUPER_BLOCK * sizeof *layer.super_scales);
    OQ_ADVANCE(layer.weight, copy * copy_bytes(device, &layer));
    return layer;
}

/* A short last group takes another place in each layer's order, so such layers do not share their panels. */
oq_status oq_gptq_solve(const oq_gptq_solver *solver, const oq_gptq_layer *layer, oq_error *err) {
    size_t n = layer->columns;
    oq_solver_buffers own = oq_solver_lay_out(solver, layer->rows, n, layer->fisher);
    assert(own.bytes <= solver->bytes && n <= solver->columns);
    assert((!layer->drift_of_target && !layer->fisher) || layer->copies <= 1);
    size_t copies = larger(layer->copies, 1), at_once = most_at_once(solver->device, own.bytes, copies);
    at_once = n % layer->grid.group_size ? 1 : smaller(at_once, solver->bytes / own.bytes);
    for (size_t copy = 0; copy < copies; copy += at_once) {
        oq_gptq_layer part = from_copy(solver->device, *layer, copy);
        own.inputs.batch = (oq_batch){smaller(at_once, copies - copy), own.bytes};
        OQ_TRY(round_batch(&(rounding){&part, solver->device, own, &own.inputs, n, own.inputs.system + n * n}, err));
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

void oq_to_floats(oq_device *device, const oq_operand *x, size_t rows, size_t columns, size_t step, float *y) {
    oq_reorder_op op = {.rows = rows, .columns = columns, .x = x, .x_stride = step * columns, .of_operands = true};
    op.y = y;
    op.y_stride = columns;
    device->ops->reorder(device, &op);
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
