#include "lib/run/windows.h"

#include <stdlib.h>

#include "lib/omniq.h"

oq_status oq_read_corpus_files(const char *const *paths, size_t n_paths, oq_text_options options, const oq_model *model,
                               oq_corpus *corpus, oq_error *err) {
    oq_text_source *sources = calloc(n_paths, sizeof *sources);
    if (!sources)
        return OQ_NO_MEMORY(err);
    for (size_t i = 0; i < n_paths; i++)
        sources[i].name = paths[i];
    oq_status status =
        oq_corpus_read(sources, n_paths, options, model->directory.text, model->architecture.vocabulary, corpus, err);
    free(sources);
    return status;
}

oq_status oq_choose_length(const oq_corpus *corpus, const oq_model *model, int64_t asked, size_t usual, size_t *length,
                           oq_error *err) {
    size_t fixed = corpus->window_length, reach = model->architecture.max_positions;
    if (fixed && asked != OQ_AUTO && (size_t)asked != fixed)
        return OQ_FAIL(err, OQ_ERR_INPUT,
                       "--seqlen is %zu, but the windows in the .npy file have %zu tokens and are never cut or "
                       "joined; leave --seqlen out",
                       (size_t)asked, fixed);
    *length = fixed ? fixed : asked != OQ_AUTO ? (size_t)asked : usual < reach ? usual : reach;
    if (*length < 2)
        return OQ_FAIL(err, OQ_ERR_INPUT, "a window needs at least 2 tokens, and these have %zu", *length);
    return oq_model_check_length(model, *length, err);
}
