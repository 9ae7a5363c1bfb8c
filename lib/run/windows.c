#include "lib/run/windows.h"

#include <math.h>
#include <stdlib.h>

#include "lib/notify.h"
#include "lib/omniq.h"

#define USUAL_SCORED_LENGTH 2048

oq_status oq_read_corpus_files(const char *const *paths, size_t n_paths, oq_text_options options, const oq_model *model,
                               oq_corpus *corpus, oq_error *err) {
    oq_text_source *sources = calloc(n_paths, sizeof *sources);
    if (!sources)
        return OQ_NO_MEMORY(err);
    for (size_t i = 0; i < n_paths; i++)
        sources[i].name = paths[i];
    oq_status status = oq_corpus_read(sources, n_paths, options, oq_model_tokenizer(model),
                                      model->architecture.vocabulary, corpus, err);
    free(sources);
    return status;
}

/* Some configs give the positions before RoPE was stretched, and some those after. The latter holds for llama3 and
 * LongRoPE, and where sliding blocks have a RoPE of their own. */
static size_t longest_window(const oq_model *model) {
    const oq_architecture *architecture = &model->architecture;
    double positions = (double)architecture->max_positions;
    if (architecture->rope.rotary_dim && !(architecture->rope.local_theta > 0)) {
        oq_status status = OQ_OK; /* the settings were checked when the config was read */
        oq_error unused;
        oq_rope_summary rope = oq_summarize_rope((oq_config){oq_model_text_config(model), &status, &unused},
                                                 &architecture->rope, false, 0, NULL);
        if (strcmp(rope.type, "linear") == 0 || strcmp(rope.type, "dynamic") == 0 || strcmp(rope.type, "yarn") == 0)
            positions = fmax(positions, fmin(rope.factor * rope.trained_positions, INT32_MAX));
    }
    return (size_t)positions;
}

oq_status oq_check_length(const oq_corpus *corpus, const oq_model *model, const char *whose, const char *flag,
                          size_t length, oq_error *err) {
    size_t most = longest_window(model);
    if (length <= most)
        return OQ_OK;
    if (corpus->window_length)
        return OQ_FAIL(err, OQ_ERR_INPUT,
                       "the windows in the .npy file have %zu tokens, more than %s %zu positions; shorten them, as "
                       "with ids[:, :%zu]",
                       length, whose, most, most);
    return OQ_FAIL(err, OQ_ERR_INPUT, "%s is %zu, more than %s %zu positions; use %s %zu or less", flag, length, whose,
                   most, flag, most);
}

oq_status oq_choose_length(const oq_corpus *corpus, const oq_model *model, const char *flag, int64_t asked,
                           size_t usual, size_t *length, oq_error *err) {
    size_t fixed = corpus->window_length, reach = model->architecture.max_positions;
    if (fixed && asked != OQ_AUTO && (size_t)asked != fixed)
        return OQ_FAIL(err, OQ_ERR_INPUT,
                       "%s is %zu, but the windows in the .npy file have %zu tokens and are never cut or "
                       "joined; leave %s out",
                       flag, (size_t)asked, fixed, flag);
    *length = fixed ? fixed : asked != OQ_AUTO ? (size_t)asked : usual < reach ? usual : reach;
    if (*length < 2)
        return OQ_FAIL(err, OQ_ERR_INPUT, "a window needs at least 2 tokens, and these have %zu", *length);
    return oq_check_length(corpus, model, "the model's", flag, *length, err);
}

oq_status oq_cut_scored_windows(const oq_corpus *corpus, const oq_model *model, int64_t length, const char *length_flag,
                                int64_t most, const oq_progress *progress, oq_windows *windows, oq_error *err) {
    size_t has_bos = corpus->bos >= 0, tokens = corpus->count + has_bos;
    size_t usual = tokens < 2 ? 2 : tokens < USUAL_SCORED_LENGTH ? tokens : USUAL_SCORED_LENGTH;
    *windows = (oq_windows){0};
    OQ_TRY(oq_choose_length(corpus, model, length_flag, length, usual, &windows->length, err));
    size_t repeats_bos = has_bos && model->family->tokenizer.needed_bos, stride = windows->length - repeats_bos;
    windows->count = (tokens - repeats_bos) / stride;
    if (!windows->count)
        return OQ_FAIL(err, OQ_ERR_INPUT,
                       "too little text: --text has %zu token%s, and one window needs %zu; give more, or a smaller %s",
                       tokens, tokens == 1 ? "" : "s", windows->length, length_flag);
    if (most != OQ_AUTO && (size_t)most > windows->count)
        oq_note(progress, "note: the text has only %zu windows of %zu tokens, so those are scored", windows->count,
                windows->length);
    else if (most != OQ_AUTO)
        windows->count = (size_t)most;
    windows->ids = calloc(windows->count * windows->length, sizeof *windows->ids);
    if (!windows->ids)
        return OQ_NO_MEMORY(err);
    const int32_t *next = corpus->ids;
    for (size_t i = 0; i < windows->count; i++) {
        int32_t *window = windows->ids + i * windows->length;
        size_t skipped = i ? repeats_bos : has_bos;
        window[0] = corpus->bos;
        memcpy(window + skipped, next, (windows->length - skipped) * sizeof *window);
        next += windows->length - skipped;
    }
    return OQ_OK;
}
