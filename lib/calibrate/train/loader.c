#include "lib/calibrate/train/loader.h"

#include "kernels/sizes.h"

void oq_loader_lay_out(oq_loader *loader, const oq_streams *streams, uint64_t seed, oq_arenas *arenas) {
    *loader = (oq_loader){.streams = streams, .seed = seed};
    loader->words = oq_take(&arenas->device, streams->n_training, sizeof(uint32_t));
    loader->host_words = oq_take(&arenas->host, streams->n_training, sizeof(uint32_t));
    loader->order = oq_take(&arenas->host, streams->n_training, sizeof(size_t));
}

void oq_loader_start(oq_loader *loader, size_t block, oq_series_kind kind) {
    /* A further kind must not change how the others shuffle. The seed has room for 16 bits of this. */
    loader->series = 1 + block * 3 + kind % 3 + (uint64_t)(kind / 3) * 4096;
    loader->epoch = loader->first = loader->count = 0;
}

static oq_status shuffle(const oq_loader *loader, oq_error *err) {
    oq_device *device = loader->streams->device;
    size_t count = loader->streams->n_training;
    uint64_t draw = loader->series << 24 ^ loader->epoch;
    device->ops->random(device, &(oq_random_op){count, loader->seed ^ draw << 24, loader->words});
    OQ_TRY(device->ops->download(device, loader->host_words, loader->words, count * sizeof(uint32_t), err));
    oq_permute(loader->order, loader->host_words, count);
    return OQ_OK;
}

static size_t share_of(const oq_streams *s, size_t rank) {
    return oq_share_of(s->samples->all_training, rank, oq_ranks(s->team)).count;
}

static size_t count_on(const oq_loader *loader, size_t rank) {
    size_t share = share_of(loader->streams, rank);
    return loader->first < share ? smaller(share - loader->first, loader->streams->batch) : 0;
}

bool oq_batch_ends_epoch(const oq_loader *loader) {
    return loader->count && loader->first + loader->streams->batch >= share_of(loader->streams, 0);
}

oq_status oq_next_batch(oq_loader *loader, oq_error *err) {
    bool wraps = oq_batch_ends_epoch(loader);
    loader->epoch += wraps;
    loader->first = wraps || !loader->count ? 0 : loader->first + loader->streams->batch;
    size_t own = count_on(loader, oq_rank(loader->streams->team));
    loader->count = larger(own, 1);
    loader->all = 0;
    for (size_t rank = 0; own && rank < oq_ranks(loader->streams->team); rank++)
        loader->all += count_on(loader, rank);
    return loader->first ? OQ_OK : shuffle(loader, err);
}

void oq_read_batch(const oq_loader *loader, const oq_stream *stream, float *to) {
    const size_t *order = loader->order + (loader->all ? loader->first : 0);
    for (size_t i = 0; i < loader->count; i++)
        oq_stream_read(stream, order[i], 1, oq_offset(to, i * stream->window_bytes));
}
