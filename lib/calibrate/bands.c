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

oq_status oq_round_band(oq_workbench *bench, oq_value linear, oq_band band, size_t tokens, const float *drift,
                        oq_error *err) {
    const oq_block *block = &bench->runner.block;
    const oq_second_order_room *room = &bench->second_order;
    const oq_node_buffers *own = &block->nodes[linear];
    oq_grid grid = oq_node_grid(block, &block->graph.nodes[linear]);
    size_t n = block->graph.nodes[linear].layers[0].columns, groups_before = band.first_row * oq_grid_groups(&grid, n);
    oq_reorder_op diagonal = {
        .rows = n, .columns = 1, .x = room->solver.gram, .x_stride = n + 1, .y = room->energies, .y_stride = 1};
    block->device->ops->reorder(block->device, &diagonal);
    oq_feedback_layer layer = {
        .rows = band.rows,
        .columns = n,
        .tokens = tokens,
        .grid = grid,
        .search = bench->settings->lwc,
        .weight = oq_operand_at(block, own->temp_weight, band.first_row * n),
        .drift = drift,
        .energies = room->energies,
        .codes = oq_offset(block->record, own->recorded.codes + band.first_row * n),
        .group_grid = oq_offset(block->record, own->recorded.grids + groups_before * sizeof(oq_group_grid)),
    };
    return oq_round_with_feedback(&room->solver, &layer, err);
}

/* The experts whose X^T X fit in the block's scratch matrix at once. */
typedef struct {
    size_t first, end;
    size_t tokens[OQ_MAX_EXPERTS];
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
            run->tokens[expert] += rows.count;
            if (rows.count)
                oq_add_gram(block, oq_operand_at(block, block->nodes[node->inputs[0]].value, rows.first * n),
                            rows.count, n, true, grams + (expert - run->first) * n * n);
        }
        OQ_TRY(oq_workbench_advance(bench, passes * (double)count, err));
    }
    return OQ_OK;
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
        OQ_TRY(oq_round_band(bench, linear, band, larger(run.tokens[band.copy], 1), NULL, err));
    }
    return OQ_OK;
}
