/* Token ids cut into windows of one length. */
#ifndef OQ_RUN_WINDOWS_H
#define OQ_RUN_WINDOWS_H

#include "lib/corpus/corpus.h"
#include "lib/models/model.h"

typedef struct {
    int32_t *ids; /* [count, length] */
    size_t count, length;
    uint32_t *skips; /* optional: how many learned positions each window leaves out after its first token */
} oq_windows;

static inline oq_windows oq_windows_slice(oq_windows all, size_t first, size_t count) {
    return (oq_windows){all.ids + first * all.length, count, all.length, all.skips ? all.skips + first : NULL};
}

oq_status oq_read_corpus_files(const char *const *paths, size_t n_paths, oq_text_options options, const oq_model *model,
                               oq_corpus *corpus, oq_error *err);

/* Refuses windows that go beyond the model's positions, where it predicts nonsense. `whose` and `flag` are for the
 * message. */
oq_status oq_check_length(const oq_corpus *corpus, const oq_model *model, const char *whose, const char *flag,
                          size_t length, oq_error *err);

/* The length that a .npy file has, or else the one asked for, or else `usual` as far as the model reaches. */
oq_status oq_choose_length(const oq_corpus *corpus, const oq_model *model, const char *flag, int64_t asked,
                           size_t usual, size_t *length, oq_error *err);

/* As published perplexities are taken: one BOS at the very start, windows that do not overlap, and the rest dropped.
 * A family that needs its BOS gets one in every window. `length` and `most` may be OQ_AUTO, and `length_flag` is for a
 * message. Free the ids. */
oq_status oq_cut_scored_windows(const oq_corpus *corpus, const oq_model *model, int64_t length, const char *length_flag,
                                int64_t most, const oq_progress *progress, oq_windows *windows, oq_error *err);

#endif
