/* The context that a GGUF or MLX output declares. Where its engine computes the model rightly only for shorter texts
 * than the config allows, that is the shorter length. */
#ifndef OQ_FORMATS_CONTEXT_H
#define OQ_FORMATS_CONTEXT_H

#include "lib/formats/format.h"

typedef struct {
    size_t tokens;
    const char *cause; /* what the engine lacks, if that makes `tokens` fewer than the model's positions; or NULL */
} oq_context;

/* Any other format has all of the model's positions. */
oq_context oq_declared_context(oq_format_kind format, const oq_model *model);

/* Whether GGUF's or MLX's engine applies this model's sliding window. */
bool oq_applies_window(oq_format_kind format, const oq_model *model);

/* Refuses one that is too short to be of use. The message gives the reason alone. */
oq_status oq_require_useful_context(oq_format_kind format, const oq_model *model, oq_error *err);

/* Tells of one that is shortened, and of an output that takes only token ids. */
void oq_note_text_limits(oq_format_kind format, const oq_model *model, const oq_progress *progress);

#endif
