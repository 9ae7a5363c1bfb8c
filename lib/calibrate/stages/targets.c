#include "lib/calibrate/stages/targets.h"

static oq_status run_training_windows(oq_streams *s, oq_statistics *stats, oq_error *err) {
    oq_block *block = s->block;
    oq_statistics_begin(stats);
    for (size_t first = 0, count; first < s->n_training; first += count) {
        count = oq_runner_batch(s->runner, first, s->n_training);
        oq_stream_read(&s->original, first, count, oq_block_input(block));
        for (oq_value i = 0; i < block->graph.count; i++) {
            const oq_stream *kept = oq_original_stream(s, i);
            if (i != OQ_BLOCK_INPUT)
                oq_block_forward_part(block, count, OQ_FAST, i, i);
            if (kept)
                oq_stream_write(kept, first, count, block->nodes[i].value);
        }
        oq_statistics_add(stats, count);
        OQ_TRY(oq_meter_add(s->meter, (double)count, err));
    }
    return oq_statistics_end(stats, err);
}

static oq_status blend_targets(oq_streams *s, oq_error *err) {
    oq_runner *runner = s->runner;
    for (size_t first = 0, count; first < s->n_training; first += count) {
        count = oq_runner_batch(runner, first, s->n_training);
        oq_runner_forward(runner, &s->quantized, first, count, OQ_EXACT);
        oq_stream_read(&s->original, first, count, s->target);
        oq_blend_op halves = {count * runner->window_bytes / sizeof(float), 0.5F, 0.5F, oq_block_output(&runner->block),
                              s->target};
        runner->device->ops->blend(runner->device, &halves);
        oq_stream_write(&s->blended, first, count, s->target);
        OQ_TRY(oq_meter_add(s->meter, (double)count, err));
    }
    return OQ_OK;
}

oq_status oq_compute_targets(oq_streams *s, oq_statistics *stats, oq_shared_targets *shared, bool learns,
                             oq_error *err) {
    stats->experts = (oq_expert_use){0};
    oq_block_build_weights(s->block, OQ_FLOAT, OQ_PLAIN);
    if (shared && s->runner->index < shared->blocks) {
        oq_recall_targets(shared, stats);
        s->meter->done += (double)(s->n_training + s->n_held_out);
    } else {
        if (learns)
            OQ_TRY(run_training_windows(s, stats, err));
        OQ_TRY(oq_advance_stream(s, &s->original, s->n_training, s->n_training + s->n_held_out, OQ_EXACT, err));
        OQ_TRY(oq_measure_output(stats, err));
        if (shared)
            oq_keep_targets(shared, stats);
    }
    oq_freeze_starved_experts(stats);
    return s->has_blended ? blend_targets(s, err) : OQ_OK;
}

oq_status oq_compute_fresh_targets(oq_streams *s, const char *directory, oq_error *err) {
    OQ_TRY(oq_streams_open_fresh(s, directory, err));
    for (size_t index = 0; index < s->runner->checkpoint->model.architecture.n_blocks; index++) {
        OQ_TRY(oq_runner_select(s->runner, index, err));
        OQ_TRY(oq_runner_read_ahead(s->runner, err));
        oq_block_build_weights(s->block, OQ_FLOAT, OQ_PLAIN);
        OQ_TRY(oq_advance_stream(s, &s->fresh_targets, 0, s->samples->fresh.count, OQ_FAST, err));
    }
    return OQ_OK;
}
