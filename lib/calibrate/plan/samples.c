#include "lib/calibrate/plan/samples.h"

#include <stdlib.h>

#include "calib_data/builtin.h"
#include "kernels/philox.h"
#include "lib/notify.h"

#define MIN_WINDOWS ((size_t)4)

void oq_permute(size_t *order, const uint32_t *words, size_t count) {
    for (size_t i = 0; i < count; i++) {
        size_t other = (size_t)((uint64_t)words[i] * (i + 1) >> 32);
        order[i] = other == i ? i : order[other];
        order[other] = i;
    }
}

static oq_status choose_count(const oq_calibrate_options *options, const oq_corpus *corpus, size_t stride,
                              const oq_progress *progress, oq_settings *settings, oq_error *err) {
    size_t available = corpus->count / stride;
    size_t needed = options->nsamples == OQ_AUTO ? MIN_WINDOWS : (size_t)options->nsamples;
    if (available < needed && corpus->window_length)
        return OQ_FAIL(err, OQ_ERR_INPUT, "too little text: the .npy file has %zu windows, and %zu are needed",
                       available, needed);
    if (available < needed)
        return OQ_FAIL(err, OQ_ERR_INPUT,
                       "too little text: %s has %zu tokens, and %zu windows of %zu need %zu; give more with --calib, "
                       "or use a smaller %s",
                       options->n_calib ? "--calib" : "the built-in text", corpus->count, needed, settings->length,
                       needed * stride, needed > MIN_WINDOWS ? "--nsamples or --seqlen" : "--seqlen");
    if (options->nsamples != OQ_AUTO) {
        settings->windows = needed;
    } else if (corpus->window_length) {
        settings->windows = available;
    } else if (available < settings->windows) {
        oq_note(progress, "note: the text fills only %zu windows of %zu tokens, where --effort %s would take %zu",
                available, settings->length, settings->effort, settings->windows);
        settings->windows = available;
    }
    return OQ_OK;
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

/* Learned positions that no window reaches point in directions that calibration would take for unused, and fill with
 * rounding errors. So the training windows are spread over all of them, most thickly at the start. Each keeps its
 * first token at position 0, which attention relies on. */
static void spread_positions(const oq_samples *samples, size_t positions) {
    for (size_t i = 0; i < samples->n_training; i++) {
        double share = ((double)i + 0.5) / (double)samples->n_training;
        samples->windows.skips[i] = (uint32_t)rint(pow(share, 4) * (double)(positions - samples->windows.length));
    }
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
    OQ_TRY(oq_choose_length(corpus, model, "--seqlen", options->seqlen, settings->length, &settings->length, err));
    size_t stride = settings->length - (corpus->bos >= 0);
    OQ_TRY(choose_count(options, corpus, stride, progress, settings, err));
    size_t count = settings->windows, held_out = count < 16 ? 1 : count / 16;
    *samples = (oq_samples){
        {calloc(count * settings->length, sizeof(int32_t)), count, settings->length, calloc(count, sizeof(uint32_t))},
        count - held_out,
        count - held_out,
        held_out,
        corpus->crc32,
        corpus->bos};
    if (!samples->windows.ids || !samples->windows.skips)
        return OQ_NO_MEMORY(err);
    if (settings->spreads_positions)
        spread_positions(samples, model->architecture.max_positions);
    if (settings->ranks > samples->all_training)
        return OQ_FAIL(err, OQ_ERR_INPUT,
                       "%zu ranks cannot share %zu training windows; start fewer, or raise --nsamples", settings->ranks,
                       samples->all_training);
    OQ_TRY(draw_windows(corpus, stride, (uint64_t)settings->options.seed, samples->windows, err));
    keep_own_share(samples, oq_rank(options->team), settings->ranks);
    return OQ_OK;
}

void oq_samples_free(oq_samples *samples) {
    free(samples->windows.ids);
    free(samples->windows.skips);
}

oq_status oq_read_calibration_text(const oq_calibrate_options *options, const oq_model *model,
                                   const oq_progress *progress, oq_corpus *corpus, oq_error *err) {
    oq_text_source builtin = {"the built-in text", oq_builtin_text, oq_builtin_text_size};
    oq_text_options reading = {options->text_field, progress};
    return options->n_calib ? oq_read_corpus_files(options->calib, options->n_calib, reading, model, corpus, err)
                            : oq_corpus_read(&builtin, 1, reading, model->tokenizer_directory.text,
                                             model->architecture.vocabulary, corpus, err);
}
