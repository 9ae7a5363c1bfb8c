#include "lib/calibrate/bands.h"

#include "kernels/sizes.h"

/* Strips of rows that end at the diagonal save nearly half the work. */
void oq_add_gram(const oq_block *block, const oq_operand *x, size_t tokens, size_t columns, bool add, float *gram) {
    size_t strip = larger(192, columns / 12 / 64 * 64);
    oq_product_op op = {
        .inner = tokens, .b = {x, columns, false}, .of_operands = true, .scale = 1, .add = add, .y_stride = columns};
    for (size_t first = 0; first < columns; first += strip) {
        op.rows = smaller(strip, columns - first);
        op.columns = first + op.rows;
        op.a = (oq_matrix){oq_operand_at(block, x, first), columns, true};
        op.y = gram + first * columns;
        block->device->ops->product(block->device, &op);
    }
}

oq_status oq_round_on_gram(oq_workbench *bench, oq_feedback_layer layer, oq_error *err) {
    oq_device *device = bench->runner.device;
    const oq_second_order_room *room = &bench->second_order;
    oq_reorder_op diagonal = {.rows = layer.columns,
                              .columns = 1,
                              .x = room->solver.gram,
                              .x_stride = layer.columns + 1,
                              .y = room->energies,
                              .y_stride = 1};
    device->ops->reorder(device, &diagonal);
    layer.energies = room->energies;
    layer.search = bench->settings->lwc;
    return oq_round_with_feedback(&room->solver, &layer, err);
}

oq_share oq_own_rows(const oq_workbench *bench, oq_band band) {
    return oq_share_of(band.rows, oq_rank(bench->team), oq_ranks(bench->team));
}

static oq_status trade_rows(oq_workbench *bench, oq_band band, size_t columns, oq_recorded_band recorded,
                            oq_error *err) {
    oq_device *device = bench->runner.device;
    size_t groups = oq_grid_groups(&band.grid, columns), ranks = oq_ranks(bench->team);
    for (size_t rank = 0; rank < ranks; rank++) {
        oq_share rows = oq_share_of(band.rows, rank, ranks);
        OQ_TRY(oq_team_copy_from(bench->team, device, rank, recorded.codes + rows.first * columns, rows.count * columns,
                                 err));
        OQ_TRY(oq_team_copy_from(bench->team, device, rank, recorded.grids + rows.first * groups,
                                 rows.count * groups * sizeof *recorded.grids, err));
    }
    return OQ_OK;
}

oq_status oq_round_band(oq_workbench *bench, oq_value linear, oq_band band, size_t tokens, const float *drift,
                        oq_error *err) {
    const oq_block *block = &bench->runner.block;
    size_t columns = block->graph.nodes[linear].layers[0].columns;
    oq_share own = oq_own_rows(bench, band);
    size_t first_row = band.first_row + own.first,
           first_group = band.first_group + own.first * oq_grid_groups(&band.grid, columns);
    oq_recorded_band recorded = oq_band_in_record(block, linear, first_row, first_group, block->record);
    oq_feedback_layer layer = {
        .rows = own.count,
        .columns = columns,
        .tokens = tokens,
        .grid = band.grid,
        .weight = oq_operand_at(block, block->nodes[linear].temp_weight, first_row * columns),
        .drift = drift ? drift + own.first * columns : NULL,
        .codes = recorded.codes,
        .group_grid = recorded.grids,
        .units = recorded.units,
    };
    OQ_TRY(
        oq_team_combine(bench->team, block->device, OQ_SUM, bench->second_order.solver.gram, columns * columns, err));
    if (own.count)
        OQ_TRY(oq_round_on_gram(bench, layer, err));
    return trade_rows(bench, band, columns,
                      oq_band_in_record(block, linear, band.first_row, band.first_group, block->record), err);
}

/* The experts whose X^T X fit in the block's scratch matrix at once. */
typedef struct {
    size_t first, end;
    double tokens[OQ_MAX_EXPERTS];
} expert_run;

static oq_status gather(oq_workbench *bench, oq_value linear, expert_run *run, double passes, oq_error *err) {
    oq_block *block = &bench->runner.block;
    const oq_node *node = &block->graph.nodes[linear];
    size_t n = node->layers[0].columns, end = bench->samples->n_training;
    float *grams = block->matrix_scratch;
    block->device->ops->clear(block->device, grams, (run->end - run->first) * n * n * sizeof(float));
    for (size_t first = 0, count; first < end; first += count) {
        count = oq_runner_batch(&bench->runner, first, end);
        oq_stream_read(&bench->quantized, first, count, oq_block_input(block));
        oq_block_forward_part(block, count, OQ_BLOCK_INPUT + 1, node->inputs[0]);
        for (size_t expert = run->first; expert < run->end; expert++) {
            oq_token_rows rows = oq_rows_of_copy(block, node, expert, count);
            run->tokens[expert] += (double)rows.count;
            if (rows.count)
                oq_add_gram(block, oq_operand_at(block, block->nodes[node->inputs[0]].value, rows.first * n),
                            rows.count, n, true, grams + (expert - run->first) * n * n);
        }
        OQ_TRY(oq_workbench_advance(bench, passes * (double)count, err));
    }
    return oq_team_sum(bench->team, run->tokens + run->first, run->end - run->first, err);
}

/* The solver trusts X^T X the less the fewer tokens went into it, so with none it just picks the closest codes. */
oq_status oq_round_experts(oq_workbench *bench, oq_value linear, double passes, oq_error *err) {
    const oq_block *block = &bench->runner.block;
    const oq_node *node = &block->graph.nodes[linear];
    size_t gram_floats = node->layers[0].columns * node->layers[0].columns;
    expert_run run = {0};
    for (oq_band band = {0}; oq_next_band(node, &band);) {
        if (band.treatment != OQ_QUANTIZED)
            continue;
        if (band.copy >= run.end) {
            run.first = band.copy;
            run.end = smaller(run.first + block->scratch_floats / gram_floats, node->copies);
            OQ_TRY(gather(bench, linear, &run, passes * (double)(run.end - run.first) / (double)node->copies, err));
        }
        block->device->ops->copy(block->device, bench->second_order.solver.gram,
                                 (const float *)block->matrix_scratch + (band.copy - run.first) * gram_floats,
                                 gram_floats * sizeof(float));
        OQ_TRY(oq_round_band(bench, linear, band, larger((size_t)run.tokens[band.copy], 1), NULL, err));
    }
    return OQ_OK;
}
