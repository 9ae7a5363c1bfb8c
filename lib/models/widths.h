/* Layers with widths of their own. */
#ifndef OQ_MODELS_WIDTHS_H
#define OQ_MODELS_WIDTHS_H

#include "lib/models/model.h"

/* For the embedding and the head: stay in floating point. */
#define OQ_FLOAT_BITS 16

/* Sets the model's `widths` from the PATTERN=N of --layer-bits, of which the last that matches counts. Refuses a
 * pattern that matches nothing. */
oq_status oq_model_set_widths(oq_model *model, const char *const *rules, size_t count, oq_error *err);

/* The key of a layer in `widths`. */
const char *oq_width_key(const oq_node *node, const oq_layer *layer);

/* 0 if it has none of its own. */
static inline int oq_own_bits(const oq_model *model, const char *key) {
    return (int)json_integer_value(json_object_get(model->widths, key));
}

#endif
