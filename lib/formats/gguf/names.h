/* GGUF's names for families and layers. */
#ifndef OQ_FORMATS_GGUF_NAMES_H
#define OQ_FORMATS_GGUF_NAMES_H

#include "lib/models/model.h"

/* Both give NULL if there is none. */
const char *oq_gguf_architecture(const oq_family *family);
const oq_family *oq_gguf_family(const char *architecture, bool has_experts);

/* Such as "attn_v", without the block. */
const char *oq_gguf_role(const oq_model *model, const oq_layer *layer);

void oq_gguf_as_stored(const oq_model *model, oq_layer *layer);

#endif
