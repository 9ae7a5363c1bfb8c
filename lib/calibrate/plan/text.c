#include "lib/calibrate/plan/text.h"

#include <assert.h>

#include "calib_data/builtin.h"
#include "kernels/sizes.h"
#include "lib/calibrate/plan/presets.h"
#include "lib/formats/context.h"
#include "lib/notify.h"

#define MIN_WINDOWS ((size_t)4)
/* With fewer, training would repeat itself, and the held-out ones would come from too few documents. */
#define MIN_LONG_WINDOWS ((size_t)64)

typedef struct {
    size_t count, length;
} cut;

static size_t windows_in(const oq_corpus *corpus, size_t length) {
    assert(length >= 2);
    return corpus->count / (length - (corpus->bos >= 0));
}

/* What the flags and the preset ask for. The text only limits how far the windows are lengthened. */
static oq_status wish(const oq_calibrate_options *options, const oq_model *model, const oq_settings *settings,
                      const oq_corpus *corpus, cut *wanted, oq_error *err) {
    const oq_preset *preset = oq_find_preset(settings->effort);
    oq_context context = oq_declared_context(settings->format->kind, model);
    size_t reach = smaller(model->architecture.max_positions, context.cause ? context.tokens : SIZE_MAX);
    OQ_TRY(oq_choose_length(corpus, model, "--seqlen", options->seqlen, smaller(preset->text.length, reach),
                            &wanted->length, err));
    bool is_counted = options->nsamples != OQ_AUTO;
    bool may_grow = settings->on_gpu && options->seqlen == OQ_AUTO && !corpus->window_length;
    size_t longest = may_grow ? smaller(preset->text.gpu_length, reach) : 0, fewest = preset->text.windows;
    while (2 * wanted->length <= longest &&
           windows_in(corpus, 2 * wanted->length) >= (is_counted ? (size_t)options->nsamples : MIN_LONG_WINDOWS)) {
        wanted->length *= 2;
        fewest = MIN_LONG_WINDOWS;
    }
    size_t tokens = smaller(preset->text.tokens * settings->widest_inputs, preset->text.most);
    wanted->count =
        is_counted ? (size_t)options->nsamples : larger(fewest, (tokens + wanted->length - 1) / wanted->length);
    return OQ_OK;
}

oq_status oq_choose_windows(const oq_calibrate_options *options, const oq_model *model, const oq_corpus *corpus,
                            const oq_progress *progress, oq_settings *settings, oq_error *err) {
    cut wanted;
    OQ_TRY(wish(options, model, settings, corpus, &wanted, err));
    size_t available = windows_in(corpus, wanted.length);
    size_t needed = options->nsamples == OQ_AUTO ? MIN_WINDOWS : wanted.count;
    if (available < needed && corpus->window_length)
        return OQ_FAIL(err, OQ_ERR_INPUT, "too little text: the .npy file has %zu windows, and %zu are needed",
                       available, needed);
    if (available < needed)
        return OQ_FAIL(err, OQ_ERR_INPUT,
                       "too little text: %s has %zu tokens, and %zu windows of %zu need %zu; give more with --calib, "
                       "or use a smaller %s",
                       options->n_calib ? "--calib" : "the built-in text", corpus->count, needed, wanted.length,
                       needed * (wanted.length - (corpus->bos >= 0)),
                       needed > MIN_WINDOWS ? "--nsamples or --seqlen" : "--seqlen");
    bool takes_all = corpus->window_length && options->nsamples == OQ_AUTO;
    if (!takes_all && available < wanted.count)
        oq_note(progress,
                "note: the text fills only %zu windows of %zu tokens, where --effort %s would take %zu windows; more "
                "text would lower the error",
                available, wanted.length, settings->effort, wanted.count);
    settings->windows = takes_all ? available : smaller(wanted.count, available);
    settings->length = wanted.length;
    return OQ_OK;
}

/* A few windows meet more kinds of text among the short passages, which are also quicker to tokenize. */
oq_status oq_read_calibration_text(const oq_calibrate_options *options, const oq_model *model,
                                   const oq_settings *settings, const oq_progress *progress, oq_corpus *corpus,
                                   oq_error *err) {
    oq_text_options reading = {.field = options->text_field,
                               .progress = progress,
                               .reader = options->reader,
                               .drops_roles = options->chat_template == OQ_OFF};
    if (options->n_calib)
        return oq_read_corpus_files(options->calib, options->n_calib, reading, model, corpus, err);
    oq_text_source parts[] = {{"the built-in text", oq_builtin_text, oq_builtin_text_size},
                              {"the built-in text", oq_long_text, oq_long_text_size}};
    oq_tokenizer_source tokenizer = oq_model_tokenizer(model);
    OQ_TRY(oq_corpus_read(parts, 1, reading, tokenizer, model->architecture.vocabulary, corpus, err));
    cut wanted;
    OQ_TRY(wish(options, model, settings, &(oq_corpus){.count = SIZE_MAX, .bos = corpus->bos}, &wanted, err));
    if (windows_in(corpus, wanted.length) >= wanted.count)
        return OQ_OK;
    oq_corpus_free(corpus);
    return oq_corpus_read(parts, OQ_COUNT(parts), reading, tokenizer, model->architecture.vocabulary, corpus, err);
}
