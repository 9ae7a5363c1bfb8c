#include "lib/calibrate/targets.h"

#include "lib/calibrate/start.h"

oq_status oq_advance_stream(oq_workbench *bench, const oq_stream *stream, size_t first, size_t end, oq_error *err) {
    for (size_t count; first < end; first += count) {
        count = oq_runner_batch(&bench->runner, first, end);
        oq_runner_forward(&bench->runner, stream, first, count);
        oq_stream_write(stream, first, count, oq_block_output(&bench->runner.block));
        OQ_TRY(oq_workbench_advance(bench, (double)count, err));
    }
    return OQ_OK;
}

static oq_status run_training_windows(oq_workbench *bench, oq_expert_use *experts, oq_error *err) {
    oq_block *block = &bench->runner.block;
    oq_statistics_begin(bench);
    for (size_t first = 0, count; first < bench->samples->n_training; first += count) {
        count = oq_runner_batch(&bench->runner, first, bench->samples->n_training);
        oq_stream_read(&bench->original, first, count, oq_block_input(block));
        for (oq_value i = 0; i < block->graph.count; i++) {
            const oq_stream *kept = oq_original_stream(bench, i);
            if (i != OQ_BLOCK_INPUT)
                oq_block_forward_part(block, count, i, i);
            if (kept)
                oq_stream_write(kept, first, count, block->nodes[i].value);
        }
        oq_statistics_add(bench, count);
        oq_count_expert_tokens(block, experts);
        OQ_TRY(oq_workbench_advance(bench, (double)count, err));
    }
    OQ_TRY(oq_team_sum(bench->team, experts->tokens, experts->count, err));
    return oq_statistics_end(bench, err);
}

/* The paper adds a second loss, toward the original block's output on the quantized stream. The two together pull
 * toward the midpoint of their targets. */
static oq_status blend_targets(oq_workbench *bench, oq_error *err) {
    oq_runner *runner = &bench->runner;
    for (size_t first = 0, count; first < bench->samples->n_training; first += count) {
        count = oq_runner_batch(runner, first, bench->samples->n_training);
        oq_runner_forward(runner, &bench->quantized, first, count);
        oq_stream_read(&bench->original, first, count, bench->trainer.target);
        oq_blend_op halves = {count * runner->window_bytes / sizeof(float), 0.5F, 0.5F, oq_block_output(&runner->block),
                              bench->trainer.target};
        runner->device->ops->blend(runner->device, &halves);
        oq_stream_write(&bench->blended, first, count, bench->trainer.target);
        OQ_TRY(oq_workbench_advance(bench, (double)count, err));
    }
    return OQ_OK;
}

/* Takes the last token of a window, since the first often has huge activations. */
static oq_status measure_output(oq_workbench *bench, double *rms, oq_error *err) {
    const oq_block *block = &bench->runner.block;
    size_t width = block->graph.nodes[OQ_BLOCK_INPUT].width;
    const float *token = oq_block_output(block) + (block->shape.length - 1) * width;
    if (oq_team_leads(bench->team))
        OQ_TRY(block->device->ops->download(block->device, bench->host_vectors, token, width * sizeof(float), err));
    double energy = 0;
    for (size_t i = 0; i < width; i++)
        energy += (double)bench->host_vectors[i] * bench->host_vectors[i];
    *rms = sqrt(energy / (double)width);
    return oq_team_broadcast(bench->team, 0, rms, sizeof *rms, err);
}

static oq_status run_original(oq_workbench *bench, oq_target_facts *facts, oq_error *err) {
    bench->runner.device->searching = true;
    oq_status status = bench->settings->learns ? run_training_windows(bench, &facts->experts, err) : OQ_OK;
    bench->runner.device->searching = false;
    OQ_TRY(status);
    OQ_TRY(oq_advance_stream(bench, &bench->original, bench->samples->n_training, bench->samples->windows.count, err));
    return measure_output(bench, &facts->rms, err);
}

oq_status oq_compute_targets(oq_workbench *bench, oq_shared_targets *shared, oq_target_facts *facts, oq_error *err) {
    *facts = (oq_target_facts){0};
    oq_block_build_weights(&bench->runner.block, (oq_weight_mode){0});
    if (shared && bench->runner.index < shared->blocks) {
        oq_recall_targets(shared, bench, facts);
        bench->work_done += (double)bench->samples->windows.count;
    } else {
        OQ_TRY(run_original(bench, facts, err));
        if (shared)
            oq_keep_targets(shared, bench, facts);
    }
    oq_freeze_starved_experts(bench, &facts->experts);
    return bench->settings->options.aug_loss ? blend_targets(bench, err) : OQ_OK;
}
