/* The values of --gguf-type: which block type each layer gets. */
#ifndef OQ_FORMATS_GGUF_RECIPES_H
#define OQ_FORMATS_GGUF_RECIPES_H

#include "lib/formats/gguf/blocks.h"
#include "lib/formats/scheme.h"
#include "lib/omniq.h"

struct oq_gguf_recipe {
    const char *name;
    oq_block_type type; /* of most layers */
    int file_type;
    char mix; /* 's', 'm' or 'l' as in llama.cpp's names, or 0 for one type throughout */
};

/* What the user asked for. Each may be 0 or NULL, for not said; whole rows are a group_size of SIZE_MAX. */
typedef struct {
    const char *name;
    int bits;
    size_t group_size;
    bool symmetric;
} oq_gguf_request;

/* Refuses flags that contradict each other. */
oq_status oq_gguf_choose_recipe(oq_gguf_request request, const oq_model *model, const oq_gguf_recipe **recipe,
                                oq_error *err);

/* The one that holds another format's codes as they are, or NULL. */
const oq_gguf_recipe *oq_gguf_recipe_holding(oq_grid grid);

/* It has 0 bits where no type's blocks fit the layer's rows. */
oq_grid oq_gguf_layer_grid(const oq_gguf_recipe *recipe, const oq_model *model, const oq_layer *layer);

/* Of the type with these bits that is most like the recipe's. It has 0 bits if none fits the layer's rows. */
oq_grid oq_gguf_grid_with_bits(const oq_gguf_recipe *recipe, const oq_layer *layer, int bits);

/* Leaves those layers in float. */
oq_status oq_gguf_ignore_misfits(oq_model *model, oq_error *err);

/* Notes the layers that do not get the recipe's type. */
void oq_gguf_note_fallbacks(const oq_scheme *scheme, const oq_progress *progress);

#endif
