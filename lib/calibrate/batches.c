#include "lib/calibrate/batches.h"

#include "kernels/sizes.h"

oq_batches oq_batches_for(oq_workbench *bench, size_t block, oq_series_kind kind) {
    return (oq_batches){.bench = bench, .series = 1 + block * OQ_SERIES_KINDS + kind};
}

static oq_status shuffle(const oq_batches *batches, oq_error *err) {
    oq_workbench *bench = batches->bench;
    oq_device *device = bench->runner.device;
    size_t count = bench->samples->n_training;
    uint64_t draw = batches->series << 24 ^ batches->epoch;
    device->ops->random(device,
                        &(oq_random_op){count, (uint64_t)bench->settings->options.seed ^ draw << 24, bench->words});
    OQ_TRY(device->ops->download(device, bench->host_words, bench->words, count * sizeof(uint32_t), err));
    oq_permute(bench->order, bench->host_words, count);
    return OQ_OK;
}

static size_t share_of(const oq_workbench *bench, size_t rank) {
    return oq_share_of(bench->samples->all_training, rank, bench->settings->ranks).count;
}

static size_t count_on(const oq_batches *batches, size_t rank) {
    size_t share = share_of(batches->bench, rank);
    return batches->first < share ? smaller(share - batches->first, batches->bench->settings->batch) : 0;
}

bool oq_batch_ends_epoch(const oq_batches *batches) {
    return batches->count && batches->first + batches->bench->settings->batch >= share_of(batches->bench, 0);
}

oq_status oq_next_batch(oq_batches *batches, oq_error *err) {
    const oq_workbench *bench = batches->bench;
    bool wraps = oq_batch_ends_epoch(batches);
    batches->epoch += wraps;
    batches->first = wraps || !batches->count ? 0 : batches->first + bench->settings->batch;
    size_t own = count_on(batches, oq_rank(bench->team));
    batches->count = larger(own, 1);
    batches->all = 0;
    for (size_t rank = 0; own && rank < bench->settings->ranks; rank++)
        batches->all += count_on(batches, rank);
    return batches->first ? OQ_OK : shuffle(batches, err);
}

void oq_read_batch(const oq_batches *batches, const oq_stream *stream, float *to) {
    const size_t *order = batches->bench->order + (batches->all ? batches->first : 0);
    for (size_t i = 0; i < batches->count; i++)
        oq_stream_read(stream, order[i], 1, oq_offset(to, i * stream->window_bytes));
}
