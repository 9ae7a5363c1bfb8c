#include "lib/calibrate/stages/propagate.h"

/* Its products are fast, as on the way to the cache, so that a resumed run agrees. */
static oq_status advance_training_windows(oq_streams *s, oq_error *err) {
    oq_block *block = s->block;
    for (size_t first = 0, count; first < s->n_training; first += count) {
        count = oq_runner_batch(s->runner, first, s->n_training);
        oq_cache_run(&s->cache, block, &s->quantized, first, count, block->graph.count - 1);
        oq_stream_write(&s->quantized, first, count, oq_block_output(block));
        OQ_TRY(oq_meter_add(s->meter, (double)count, err));
    }
    return OQ_OK;
}

/* After the last block, as without training, only the held-out windows are ever looked at. */
oq_status oq_propagate(oq_tuner *t, const oq_settings *settings, oq_error *err) {
    oq_streams *s = t->streams;
    /* Ranks on different processors may have drifted apart in the last place. */
    OQ_TRY(oq_broadcast_from_device(s->team, s->device, 0, s->block->record, s->block->record_bytes, err));
    OQ_TRY(oq_runner_prefetch(s->runner, err));
    oq_block_build_weights(s->block, OQ_RECORDED, OQ_PLAIN);
    if (!t->result.second_order || t->result.rounding) /* the cache was filled with other weights */
        s->cache.reached = OQ_BLOCK_INPUT;
    if (settings->learns && s->runner->index + 1 < s->runner->checkpoint->model.architecture.n_blocks)
        OQ_TRY(advance_training_windows(s, err));
    s->cache.reached = OQ_BLOCK_INPUT;
    double unused;
    bool was_judged_last = t->result.second_order && !settings->rounding_steps && !s->team;
    if (!was_judged_last)
        OQ_TRY(oq_held_out_loss(t, &unused, err));
    oq_streams_copy(s, &s->judged, 0, &s->quantized, s->n_training, s->n_held_out);
    return oq_meter_add(s->meter, was_judged_last ? (double)s->n_held_out : 0, err);
}
