#include "lib/calibrate/train/streams.h"

#include <assert.h>

#include "kernels/sizes.h"
#include "lib/run/embedding.h"

size_t oq_streams_bytes(const oq_streams *s) {
    size_t for_training = s->has_blended + (s->has_inner ? OQ_INNER_STREAMS : 0);
    size_t in_turn = larger(for_training * s->n_training, 2 * s->samples->fresh.count);
    return (2 * s->n_training + in_turn + 4 * s->n_held_out) * s->runner->window_bytes;
}

oq_status oq_streams_open(oq_streams *s, const char *directory, oq_error *err) {
    oq_windows all = s->samples->windows;
    const struct {
        oq_stream *stream;
        size_t windows;
        bool wanted;
    } streams[] = {
        {&s->original, all.count, true},
        {&s->quantized, all.count, true},
        {&s->rtn, s->n_held_out, true},
        {&s->judged, s->n_held_out, true},
        {&s->inner[0], s->n_training, s->has_inner},
        {&s->inner[1], s->n_training, s->has_inner},
        {&s->blended, s->n_training, s->has_blended},
    };
    for (size_t i = 0; i < OQ_COUNT(streams); i++)
        if (streams[i].wanted)
            OQ_TRY(oq_stream_open(streams[i].stream, s->device, s->tier, directory, streams[i].windows,
                                  s->runner->window_bytes, err));
    if (s->cache.values.window_bytes)
        OQ_TRY(oq_stream_open(&s->cache.values, s->device, oq_cache_tier(s->device), NULL, s->n_training,
                              s->cache.values.window_bytes, err));
    OQ_TRY(oq_embed(s->runner, all, &s->original, err));
    oq_streams_copy(s, &s->original, 0, &s->quantized, 0, all.count);
    oq_streams_copy(s, &s->original, s->n_training, &s->rtn, 0, s->n_held_out);
    return OQ_OK;
}

void oq_streams_leave_blocks(oq_streams *s) {
    oq_stream *streams[] = {&s->inner[0], &s->inner[1], &s->judged, &s->blended, &s->cache.values};
    for (size_t i = 0; i < OQ_COUNT(streams); i++)
        oq_store_close(&streams[i]->store);
}

void oq_streams_close(oq_streams *s) {
    oq_streams_leave_blocks(s);
    oq_store_close(&s->original.store);
    oq_store_close(&s->quantized.store);
    oq_store_close(&s->rtn.store);
    oq_store_close(&s->fresh_inputs.store);
    oq_store_close(&s->fresh_targets.store);
}

oq_status oq_streams_open_fresh(oq_streams *s, const char *directory, oq_error *err) {
    oq_windows fresh = s->samples->fresh;
    OQ_TRY(oq_stream_open(&s->fresh_inputs, s->device, s->tier, directory, fresh.count, s->runner->window_bytes, err));
    OQ_TRY(oq_stream_open(&s->fresh_targets, s->device, s->tier, directory, fresh.count, s->runner->window_bytes, err));
    OQ_TRY(oq_embed(s->runner, fresh, &s->fresh_inputs, err));
    oq_streams_copy(s, &s->fresh_inputs, 0, &s->fresh_targets, 0, fresh.count);
    return OQ_OK;
}

void oq_streams_copy(const oq_streams *s, const oq_stream *from, size_t first, const oq_stream *to, size_t place,
                     size_t windows) {
    assert(from != to);
    for (size_t done = 0, count; done < windows; done += count) {
        count = oq_runner_batch(s->runner, done, windows);
        oq_stream_read(from, first + done, count, s->target);
        oq_stream_write(to, place + done, count, s->target);
    }
}

oq_status oq_advance_stream(oq_streams *s, const oq_stream *stream, size_t first, size_t end, oq_precision precision,
                            oq_error *err) {
    for (size_t count; first < end; first += count) {
        count = oq_runner_batch(s->runner, first, end);
        oq_runner_forward(s->runner, stream, first, count, precision);
        oq_stream_write(stream, first, count, oq_block_output(s->block));
        OQ_TRY(oq_meter_add(s->meter, (double)count, err));
    }
    return OQ_OK;
}

const oq_stream *oq_original_stream(const oq_streams *s, oq_value node) {
    const oq_graph *graph = &s->block->graph;
    if (node + 1 == graph->count)
        return &s->original;
    size_t earlier = 0;
    for (oq_value i = 0; i < node; i++)
        earlier += oq_is_stream(&graph->nodes[i]);
    bool kept = s->has_inner && oq_is_stream(&graph->nodes[node]) && earlier < OQ_INNER_STREAMS;
    return kept ? &s->inner[earlier] : NULL;
}
