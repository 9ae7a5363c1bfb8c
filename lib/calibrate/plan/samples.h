/* The windows that a calibration trains on, and those it sets aside to judge by. */
#ifndef OQ_CALIBRATE_PLAN_SAMPLES_H
#define OQ_CALIBRATE_PLAN_SAMPLES_H

#include "lib/calibrate/plan/settings.h"
#include "lib/run/windows.h"

typedef struct {
    oq_windows windows;
    size_t n_training; /* these come first; the rest are held out, and share no token with them */
    size_t n_given;    /* the first of them are from the text, and the model samples the others */
    size_t all_training, all_given, all_held_out; /* on all ranks together; the above are this one's */
    oq_windows fresh;                             /* sampled too, and kept from the blocks' stages */
    uint32_t crc32;                               /* of all the text's ids */
    int32_t bos;
    bool start_alike; /* all given windows have the same first token */
} oq_samples;

void oq_samples_free(oq_samples *samples);

/* Settles `settings->windows` and `settings->length`, and takes this rank's share of the windows. */
oq_status oq_cut_samples(const oq_calibrate_options *options, const oq_model *model, const oq_corpus *corpus,
                         const oq_progress *progress, oq_settings *settings, oq_samples *samples, oq_error *err);

/* Makes room for the windows that the model will sample. */
oq_status oq_reserve_sampled_windows(const oq_model *model, const oq_settings *settings, oq_samples *samples,
                                     oq_error *err);

/* Of all that the windows follow from. Sampling does not change it. */
uint32_t oq_samples_key(const oq_samples *samples, const oq_settings *settings);

/* Replaces `to` by a copy. */
oq_status oq_copy_samples(const oq_samples *from, oq_samples *to, oq_error *err);

/* Fills `order` with a permutation of 0 .. count - 1, drawn with one random word for each entry. */
void oq_permute(size_t *order, const uint32_t *words, size_t count);

#endif
