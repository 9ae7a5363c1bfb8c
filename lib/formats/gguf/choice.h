/* Which recipe the flags and the output's name ask for. */
#ifndef OQ_FORMATS_GGUF_CHOICE_H
#define OQ_FORMATS_GGUF_CHOICE_H

#include "lib/formats/gguf/recipes.h"

/* What an output's name, such as model-Q4_K_M.gguf, says of its type. */
typedef struct {
    char text[16];                /* as the name spells it; empty if it says nothing */
    int bits;                     /* 0 with no text */
    const oq_gguf_recipe *recipe; /* NULL if it gives only the bits, as Q8 and 4bit do */
    const oq_gguf_recipe *alias;  /* optional: the other recipe that goes by this name */
} oq_gguf_claim;

/* `output` may be NULL. Refuses a type that omniq does not write. */
oq_status oq_gguf_read_name(const char *output, oq_gguf_claim *claim, oq_error *err);

/* Each may be 0 or NULL, for not said; whole rows are a group_size of SIZE_MAX. */
typedef struct {
    const char *name, *output;
    int bits;
    size_t group_size;
    bool symmetric;
    bool has_budget; /* `bits` is then only the typical width */
} oq_gguf_request;

/* `width` is the model's, or 0 to check the request alone. Refuses flags that contradict each other or the name. */
oq_status oq_gguf_choose_recipe(oq_gguf_request request, size_t width, const oq_gguf_recipe **recipe, oq_error *err);

/* The one that holds another format's codes as they are, and that suits the output's name. A refusal gives the reason
 * alone. */
oq_status oq_gguf_recipe_holding(oq_grid grid, const char *output, const oq_gguf_recipe **recipe, oq_error *err);

#endif
