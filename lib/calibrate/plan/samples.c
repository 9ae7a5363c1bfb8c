#include "lib/calibrate/plan/samples.h"

#include <assert.h>
#include <stdlib.h>
#include <zlib.h>

#include "kernels/philox.h"
#include "lib/calibrate/plan/text.h"

#define GOLDEN_RATIO 1.618033988749895

void oq_permute(size_t *order, const uint32_t *words, size_t count) {
    for (size_t i = 0; i < count; i++) {
        size_t other = (size_t)((uint64_t)words[i] * (i + 1) >> 32);
        order[i] = other == i ? i : order[other];
        order[other] = i;
    }
}

/* Each window cut from text starts with a BOS where the tokenizer has one, as every real input does. */
static oq_status draw_windows(const oq_corpus *corpus, size_t stride, uint64_t seed, oq_windows windows,
                              oq_error *err) {
    size_t available = corpus->count / stride;
    size_t *order = calloc(available, sizeof *order);
    uint32_t *words = calloc(available, sizeof *words);
    bool allocated = order && words;
    if (allocated) {
        for (size_t i = 0; i < available; i++)
            words[i] = oq_philox_word(seed, i);
        oq_permute(order, words, available);
        for (size_t i = 0; i < windows.count; i++) {
            int32_t *window = windows.ids + i * windows.length;
            window[0] = corpus->bos;
            memcpy(window + windows.length - stride, corpus->ids + order[i] * stride, stride * sizeof *window);
        }
    }
    free(order);
    free(words);
    return allocated ? OQ_OK : OQ_NO_MEMORY(err);
}

static uint32_t skip_at(double share, size_t most) {
    return (uint32_t)rint(pow(share, 4) * (double)most);
}

/* Learned positions that no window reaches point in directions that calibration would take for unused, and fill with
 * rounding errors. So the training windows are spread over all of them, most thickly at the start. Each keeps its
 * first token at position 0, which attention relies on. */
static void spread_positions(oq_windows windows, size_t positions) {
    for (size_t i = 0; i < windows.count; i++)
        windows.skips[i] = skip_at(((double)i + 0.5) / (double)windows.count, positions - windows.length);
}

static oq_status make_windows(size_t count, size_t length, oq_windows *windows, oq_error *err) {
    *windows =
        (oq_windows){calloc(count * length + 1, sizeof(int32_t)), count, length, calloc(count + 1, sizeof(uint32_t))};
    return windows->ids && windows->skips ? OQ_OK : OQ_NO_MEMORY(err);
}

static void copy_windows(oq_windows from, oq_windows to, size_t place) {
    assert(from.skips);
    memcpy(to.ids + place * to.length, from.ids, from.count * from.length * sizeof *from.ids);
    memcpy(to.skips + place, from.skips, from.count * sizeof *from.skips);
}

static void free_windows(oq_windows windows) {
    free(windows.ids);
    free(windows.skips);
}

/* A .npy file's windows have their BOS in them, so the tokenizer cannot tell. */
static bool all_start_alike(oq_windows windows) {
    size_t i = 1;
    while (i < windows.count && windows.ids[i * windows.length] == windows.ids[0])
        i++;
    return i >= windows.count;
}

/* Ranks take turns, so that each gets windows from all positions. */
static void keep_own_share(oq_samples *samples, size_t rank, size_t ranks) {
    oq_windows all = samples->windows;
    samples->windows.count = samples->n_training = 0;
    for (size_t i = 0, turn = 0; i < all.count; i++, turn++) {
        bool trains = i < samples->all_training;
        if (turn == ranks || i == samples->all_training)
            turn = 0;
        if (turn != rank)
            continue;
        memmove(all.ids + samples->windows.count * all.length, all.ids + i * all.length, all.length * sizeof *all.ids);
        all.skips[samples->windows.count++] = all.skips[i];
        samples->n_training += trains;
    }
}

oq_status oq_cut_samples(const oq_calibrate_options *options, const oq_model *model, const oq_corpus *corpus,
                         const oq_progress *progress, oq_settings *settings, oq_samples *samples, oq_error *err) {
    OQ_TRY(oq_choose_windows(options, model, corpus, progress, settings, err));
    size_t stride = settings->length - (corpus->bos >= 0);
    size_t count = settings->windows, held_out = count < 16 ? 1 : count / 16;
    *samples = (oq_samples){.all_training = count - held_out,
                            .all_given = count - held_out,
                            .all_held_out = held_out,
                            .crc32 = corpus->crc32,
                            .bos = corpus->bos};
    OQ_TRY(make_windows(count, settings->length, &samples->windows, err));
    if (settings->spreads_positions)
        spread_positions(oq_windows_slice(samples->windows, 0, count - held_out), model->architecture.max_positions);
    if (settings->ranks > samples->all_training)
        return OQ_FAIL(err, OQ_ERR_INPUT,
                       "%zu ranks cannot share %zu training windows; start fewer, or raise --nsamples", settings->ranks,
                       samples->all_training);
    OQ_TRY(draw_windows(corpus, stride, (uint64_t)settings->options.seed, samples->windows, err));
    samples->start_alike = all_start_alike(samples->windows);
    keep_own_share(samples, oq_rank(options->team), settings->ranks);
    samples->n_given = samples->n_training;
    return OQ_OK;
}

oq_status oq_reserve_sampled_windows(const oq_model *model, const oq_settings *settings, oq_samples *samples,
                                     oq_error *err) {
    oq_windows given = samples->windows;
    size_t more = settings->sampled_windows, first = samples->n_given;
    oq_status status = make_windows(given.count + more, given.length, &samples->windows, err);
    if (status == OQ_OK) {
        copy_windows(oq_windows_slice(given, 0, first), samples->windows, 0);
        copy_windows(oq_windows_slice(given, first, given.count - first), samples->windows, first + more);
    }
    free_windows(given);
    OQ_TRY(status);
    OQ_TRY(make_windows(settings->fresh_windows, given.length, &samples->fresh, err));
    samples->n_training += more;
    samples->all_training += more * settings->ranks;
    if (settings->spreads_positions) {
        spread_positions(oq_windows_slice(samples->windows, first, more), model->architecture.max_positions);
        for (size_t i = 0; i < samples->fresh.count; i++) /* these serve in their order */
            samples->fresh.skips[i] =
                skip_at(fmod((double)i * GOLDEN_RATIO, 1), model->architecture.max_positions - given.length);
    }
    return OQ_OK;
}

static uLong add_ids(uLong crc, oq_windows windows) {
    return crc32_z(crc, (const Bytef *)windows.ids, windows.count * windows.length * sizeof *windows.ids);
}

uint32_t oq_samples_key(const oq_samples *samples, const oq_settings *settings) {
    oq_windows all = samples->windows;
    size_t shape[] = {all.count, all.length, samples->n_given, samples->fresh.count, (size_t)settings->options.seed};
    uLong crc = crc32_z(0, (const Bytef *)shape, sizeof shape);
    crc = add_ids(crc, oq_windows_slice(all, 0, samples->n_given));
    crc = add_ids(crc, oq_windows_slice(all, samples->n_training, all.count - samples->n_training));
    return (uint32_t)crc32_z(crc, (const Bytef *)all.skips, all.count * sizeof *all.skips);
}

oq_status oq_copy_samples(const oq_samples *from, oq_samples *to, oq_error *err) {
    oq_samples_free(to);
    *to = *from;
    to->fresh = (oq_windows){0};
    OQ_TRY(make_windows(from->windows.count, from->windows.length, &to->windows, err));
    OQ_TRY(make_windows(from->fresh.count, from->fresh.length, &to->fresh, err));
    copy_windows(from->windows, to->windows, 0);
    copy_windows(from->fresh, to->fresh, 0);
    return OQ_OK;
}

void oq_samples_free(oq_samples *samples) {
    free_windows(samples->windows);
    free_windows(samples->fresh);
}
