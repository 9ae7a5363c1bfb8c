/* Calibration and evaluation text, or ready-made windows from a .npy file, as token ids. */
#ifndef OQ_CORPUS_CORPUS_H
#define OQ_CORPUS_CORPUS_H

#include <stdint.h>

#include "lib/corpus/document.h"
#include "lib/corpus/source.h"
#include "lib/tokenizer/source.h"

typedef struct {
    int32_t *ids;
    size_t count;
    size_t window_length; /* non-zero for .npy: whole windows, never to be cut, joined or given a BOS */
    int32_t bos;          /* what the tokenizer puts first, or -1; not included in `ids` */
    uint32_t crc32;       /* of `ids` */
} oq_corpus;

/* Reads text (plain, JSON or CSV) or .npy ids, either of them perhaps gzipped, but not a mix of the two. Texts are
 * joined with a blank line and encoded by the model's tokenizer, which .npy files do not need. Chats that
 * went through the template follow them. Every id is below `vocabulary`, and padding is refused. After a failure there
 * is nothing to free. */
oq_status oq_corpus_read(const oq_text_source *sources, size_t n_sources, oq_text_options options,
                         oq_tokenizer_source model, size_t vocabulary, oq_corpus *corpus, oq_error *err);
void oq_corpus_free(oq_corpus *corpus);

#endif
