#include "lib/calibrate/stages/gptq_experts.h"

#include "kernels/sizes.h"

/* The experts whose Hessians fit in the block's scratch matrix at once. */
typedef struct {
    oq_streams *streams;
    const oq_gptq_solver *solver;
    bool search;
    oq_value linear;
    const oq_node *node;
    size_t first, count, hessian_floats;
    float *hessians;
    double tokens[OQ_MAX_EXPERTS];
} expert_run;

static oq_status gather(expert_run *run, double passes, oq_error *err) {
    oq_streams *s = run->streams;
    oq_block *block = s->block;
    oq_value input = run->node->inputs[0];
    size_t end = s->n_training;
    memset(run->tokens, 0, sizeof run->tokens);
    for (size_t first = 0, count; first < end; first += count) {
        count = oq_runner_batch(s->runner, first, end);
        oq_cache_run(&s->cache, block, &s->quantized, first, count, input);
        oq_product_op op =
            oq_hessian_op(block->nodes[input].value, 0, run->node->layers[0].columns, first, OQ_FAST, run->hessians);
        op.experts = oq_rows_of_experts(block, run->first, run->count);
        block->device->ops->product(block->device, &op);
        for (size_t i = 0; i < run->count; i++)
            run->tokens[i] += op.experts.host_starts[i + 1] - op.experts.host_starts[i];
        OQ_TRY(oq_meter_add(s->meter, passes * (double)count, err));
    }
    OQ_TRY(oq_sum_over_ranks(s->team, run->tokens, run->count, err));
    return oq_all_reduce(s->team, block->device, OQ_SUM, run->hessians, run->count * run->hessian_floats, err);
}

/* The solver trusts a Hessian the less the fewer tokens went into it, so with none it just picks the closest codes. It
 * takes neighbouring experts together if each is one slice. */
static oq_status round_experts(const expert_run *run, oq_share experts, oq_error *err) {
    size_t first = run->first + experts.first;
    for (oq_row_slice slice = {0}; oq_next_slice(run->node, &slice) && slice.copy < first + experts.count;) {
        if (slice.copy < first || slice.treatment != OQ_QUANTIZED)
            continue;
        oq_gptq_layer layer =
            oq_rows_to_round(run->streams->block, run->linear, slice, (oq_share){0, slice.rows}, run->search);
        layer.tokens = run->tokens + (slice.copy - run->first);
        layer.hessian = run->hessians + (slice.copy - run->first) * run->hessian_floats;
        layer.copies = slice.rows == run->node->width ? experts.count : 1;
        layer.copy_rows = slice.rows;
        OQ_TRY(oq_gptq_solve(run->solver, &layer, err));
        if (slice.rows == run->node->width)
            break;
    }
    return OQ_OK;
}

static oq_status share_experts(const expert_run *run, size_t rank, oq_share experts, oq_error *err) {
    const oq_block *block = run->streams->block;
    size_t first = run->first + experts.first, rows = run->node->width;
    size_t groups = oq_node_groups(run->node) / run->node->copies;
    oq_recorded_slice start = oq_slice_in_record(block, run->linear, first * rows, first * groups, block->record);
    oq_gptq_layer place = {.columns = run->node->layers[0].columns, .codes = start.codes, .group_grid = start.grids};
    return oq_share_rounded(run->streams->team, block->device, rank, &place, experts.count * rows,
                            experts.count * groups, err);
}

/* The ranks share the experts. */
oq_status oq_round_experts(oq_streams *s, const oq_gptq_solver *solver, bool search, oq_value linear, double passes,
                           oq_error *err) {
    const oq_block *block = s->block;
    const oq_node *node = &block->graph.nodes[linear];
    size_t columns = node->layers[0].columns, ranks = oq_ranks(s->team);
    expert_run run = {
        s, solver, search, linear, node, .hessian_floats = columns * columns, .hessians = block->matrix_scratch};
    for (; oq_node_groups(node) && run.first < node->copies; run.first += run.count) {
        run.count = smaller(block->scratch_floats / run.hessian_floats, node->copies - run.first);
        OQ_TRY(gather(&run, passes * (double)run.count / (double)node->copies, err));
        OQ_TRY(round_experts(&run, oq_share_of(run.count, oq_rank(s->team), ranks), err));
        for (size_t rank = 0; rank < ranks; rank++)
            OQ_TRY(share_experts(&run, rank, oq_share_of(run.count, rank, ranks), err));
    }
    return OQ_OK;
}
