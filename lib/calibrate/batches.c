#include "lib/calibrate/batches.h"

oq_batches oq_batches_for(oq_workbench *bench, size_t block, oq_series_kind kind) {
    return (oq_batches){.bench = bench, .series = 1 + block * OQ_SERIES_KINDS + kind};
}

static oq_status shuffle(const oq_batches *batches, oq_error *err) {
    oq_workbench *bench = batches->bench;
    oq_device *device = bench->runner.device;
    size_t count = bench->samples->n_training;
    uint64_t draw = batches->series << 24 ^ batches->epoch;
    device->ops->random(device, &(oq_random_op){count, bench->settings->seed ^ draw << 24, bench->words});
    OQ_TRY(device->ops->download(device, bench->host_words, bench->words, count * sizeof(uint32_t), err));
    oq_permute(bench->order, bench->host_words, count);
    return OQ_OK;
}

bool oq_batch_ends_epoch(const oq_batches *batches) {
    return batches->first + batches->count == batches->bench->samples->n_training;
}

oq_status oq_next_batch(oq_batches *batches, oq_error *err) {
    bool wraps = oq_batch_ends_epoch(batches);
    batches->epoch += wraps;
    batches->first = wraps ? 0 : batches->first + batches->count;
    batches->count = oq_runner_batch(&batches->bench->runner, batches->first, batches->bench->samples->n_training);
    return batches->first ? OQ_OK : shuffle(batches, err);
}

void oq_read_batch(const oq_batches *batches, const oq_stream *stream, float *to) {
    for (size_t i = 0; i < batches->count; i++)
        oq_stream_read(stream, batches->bench->order[batches->first + i], 1, oq_offset(to, i * stream->window_bytes));
}
