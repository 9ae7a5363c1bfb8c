#include "lib/calibrate/storage/shared_targets.h"

#include <zlib.h>

uint32_t oq_targets_key(const oq_streams *s, const oq_settings *settings) {
    size_t shape[] = {oq_samples_key(s->samples, settings),
                      s->runner->shape.windows,
                      settings->second_order,
                      settings->scheme.activations.bits != 0,
                      settings->scheme.activations.qkv,
                      oq_json_crc32(settings->scheme.model->ignored)};
    return settings->learns ? (uint32_t)crc32_z(0, (const Bytef *)shape, sizeof shape) : 0;
}

static uint64_t block_bytes(const oq_statistics *stats) {
    const oq_streams *s = stats->streams;
    size_t windows = s->samples->windows.count + (s->has_inner ? s->n_training : 0);
    return sizeof stats->experts + sizeof stats->output_rms + oq_statistics_bytes(stats, OQ_MAX_SITES) +
           windows * s->runner->window_bytes;
}

uint64_t oq_shared_targets_bytes(const oq_statistics *stats) {
    return block_bytes(stats) * stats->streams->runner->checkpoint->model.architecture.n_blocks;
}

oq_status oq_shared_targets_open(oq_shared_targets *shared, const oq_statistics *stats, uint32_t key,
                                 const char *directory, oq_error *err) {
    oq_store_close(&shared->store);
    *shared = (oq_shared_targets){.block_bytes = block_bytes(stats)};
    OQ_TRY(oq_store_open(&shared->store, stats->streams->device, OQ_ON_DISK, directory, oq_shared_targets_bytes(stats),
                         err));
    shared->key = key;
    return OQ_OK;
}

/* One walk over a block's share serves both directions. */
typedef struct {
    const oq_store *store;
    const oq_streams *streams;
    size_t place;
    bool keeps;
} transfer;

static void move_host(transfer *t, void *data, size_t bytes) {
    if (t->keeps)
        oq_store_put_host(t->store, t->place, data, bytes);
    else
        oq_store_get_host(t->store, t->place, data, bytes);
    t->place += bytes;
}

static void move_stream(transfer *t, const oq_stream *stream, size_t windows) {
    float *batch = t->streams->target;
    for (size_t first = 0, count; first < windows; first += count, t->place += count * stream->window_bytes) {
        count = oq_runner_batch(t->streams->runner, first, windows);
        if (t->keeps) {
            oq_stream_read(stream, first, count, batch);
            oq_store_put(t->store, t->place, batch, count * stream->window_bytes);
        } else {
            oq_store_get(t->store, t->place, batch, count * stream->window_bytes);
            oq_stream_write(stream, first, count, batch);
        }
    }
}

static void move_all(const oq_shared_targets *shared, oq_statistics *stats, bool keeps) {
    const oq_streams *s = stats->streams;
    transfer t = {&shared->store, s, s->runner->index * shared->block_bytes, keeps};
    move_host(&t, &stats->experts, sizeof stats->experts);
    move_host(&t, &stats->output_rms, sizeof stats->output_rms);
    move_host(&t, stats->on_host, oq_statistics_bytes(stats, s->block->graph.n_sites));
    if (s->has_inner)
        move_stream(&t, &s->inner[1], s->n_training);
    move_stream(&t, &s->original, s->samples->windows.count);
}

void oq_keep_targets(oq_shared_targets *shared, oq_statistics *stats) {
    move_all(shared, stats, true);
    shared->blocks++;
}

/* The block's input is the output of the one before. */
void oq_recall_targets(const oq_shared_targets *shared, oq_statistics *stats) {
    const oq_streams *s = stats->streams;
    if (s->has_inner)
        oq_streams_copy(s, &s->original, 0, &s->inner[0], 0, s->n_training);
    move_all(shared, stats, false);
}
