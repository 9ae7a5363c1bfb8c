/* How a whole model is quantized. */
#ifndef OQ_FORMATS_SCHEME_H
#define OQ_FORMATS_SCHEME_H

#include "lib/models/model.h"

typedef struct oq_gguf_recipe oq_gguf_recipe;

typedef struct {
    const oq_model *model;
    oq_grid grid;             /* a group_size of 0 means whole rows */
    oq_float_type model_type; /* of most of the model's linear weights */
    oq_activation_grid activations;
    bool symmetric_experts;       /* whatever `grid` says */
    const oq_gguf_recipe *recipe; /* for GGUF, where it gives each layer's grid */
    bool quantizes_tables;        /* the embedding and the head, by the recipe */
} oq_scheme;

/* The one scheme with quantized activations that engines compute in integers. */
static inline bool oq_is_w8a8(const oq_scheme *scheme) {
    return scheme->grid.bits == 8 && scheme->grid.symmetric && !scheme->grid.group_size &&
           scheme->activations.bits == 8;
}

/* For the model's `grid_rule`. The scheme must stay where it is. */
oq_grid_rule oq_scheme_rule(const oq_scheme *scheme);

/* With its grid, which has 0 bits unless it is to be quantized. */
oq_layer oq_scheme_outer(const oq_scheme *scheme, oq_outer which);

/* The names of the linear layers that are treated so, or NULL when memory runs out. */
json_t *oq_list_layers(const oq_model *model, oq_treatment treatment);

#endif
