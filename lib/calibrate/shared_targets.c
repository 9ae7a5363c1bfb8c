#include "lib/calibrate/shared_targets.h"

#include <zlib.h>

#include "lib/calibrate/start.h"

uint32_t oq_targets_key(const oq_workbench *bench) {
    const oq_settings *s = bench->settings;
    oq_windows windows = bench->samples->windows;
    size_t shape[] = {windows.count,
                      windows.length,
                      s->batch,
                      s->second_order,
                      s->scheme.activations.bits != 0,
                      s->scheme.activations.qkv,
                      oq_json_crc32(s->scheme.model->ignored)};
    uLong crc = crc32_z(0, (const Bytef *)shape, sizeof shape);
    crc = crc32_z(crc, (const Bytef *)windows.ids, windows.count * windows.length * sizeof *windows.ids);
    return s->learns ? (uint32_t)crc32_z(crc, (const Bytef *)windows.skips, windows.count * sizeof *windows.skips) : 0;
}

static uint64_t block_bytes(const oq_workbench *bench) {
    size_t windows = bench->samples->windows.count + (bench->settings->second_order ? bench->samples->n_training : 0);
    return sizeof(oq_target_facts) + oq_statistics_offset(bench, OQ_MAX_SITES, false) * sizeof(float) +
           windows * bench->runner.window_bytes;
}

uint64_t oq_shared_targets_bytes(const oq_workbench *bench) {
    return block_bytes(bench) * bench->runner.checkpoint->model.architecture.n_blocks;
}

oq_status oq_shared_targets_open(oq_shared_targets *shared, const oq_workbench *bench, const char *directory,
                                 oq_error *err) {
    oq_shelf_close(&shared->shelf);
    *shared = (oq_shared_targets){.block_bytes = block_bytes(bench)};
    OQ_TRY(oq_shelf_open(&shared->shelf, bench->runner.device, directory, oq_shared_targets_bytes(bench), err));
    shared->key = oq_targets_key(bench);
    return OQ_OK;
}

/* One walk over a block's share serves both directions. */
typedef struct {
    const oq_shelf *shelf;
    oq_workbench *bench;
    uint64_t place;
    bool keeps;
} transfer;

static oq_status move_host(transfer *t, void *data, size_t bytes, oq_error *err) {
    t->place += bytes;
    return t->keeps ? oq_write_at(t->shelf->fd, data, bytes, t->place - bytes, t->shelf->name.text, err)
                    : oq_read_at(t->shelf->fd, data, bytes, t->place - bytes, t->shelf->name.text, err);
}

static oq_status move_stream(transfer *t, const oq_stream *stream, size_t windows, oq_error *err) {
    float *window = t->bench->trainer.target;
    for (size_t i = 0; i < windows; i++, t->place += stream->window_bytes)
        if (t->keeps) {
            oq_stream_read(stream, i, 1, window);
            OQ_TRY(oq_shelf_put(t->shelf, t->place, window, stream->window_bytes, NULL, err));
        } else {
            OQ_TRY(oq_shelf_get(t->shelf, t->place, window, stream->window_bytes, err));
            oq_stream_write(stream, i, 1, window);
        }
    return OQ_OK;
}

static oq_status move_all(const oq_shared_targets *shared, oq_workbench *bench, bool keeps, oq_target_facts *facts,
                          oq_error *err) {
    transfer t = {&shared->shelf, bench, bench->runner.index * shared->block_bytes, keeps};
    OQ_TRY(move_host(&t, facts, sizeof *facts, err));
    OQ_TRY(move_host(&t, bench->host_statistics, oq_statistics_bytes(bench), err));
    if (bench->settings->second_order)
        OQ_TRY(move_stream(&t, &bench->inner[1], bench->samples->n_training, err));
    return move_stream(&t, &bench->original, bench->samples->windows.count, err);
}

oq_status oq_keep_targets(oq_shared_targets *shared, oq_workbench *bench, oq_target_facts *facts, oq_error *err) {
    OQ_TRY(move_all(shared, bench, true, facts, err));
    shared->blocks++;
    return OQ_OK;
}

/* The block's input is the output of the one before. */
oq_status oq_recall_targets(const oq_shared_targets *shared, oq_workbench *bench, oq_target_facts *facts,
                            oq_error *err) {
    for (size_t i = 0; bench->settings->second_order && i < bench->samples->n_training; i++) {
        oq_stream_read(&bench->original, i, 1, bench->trainer.target);
        oq_stream_write(&bench->inner[0], i, 1, bench->trainer.target);
    }
    return move_all(shared, bench, false, facts, err);
}
