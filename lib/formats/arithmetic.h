/* What engines that build each family for themselves take for granted. */
#ifndef OQ_FORMATS_ARITHMETIC_H
#define OQ_FORMATS_ARITHMETIC_H

#include "lib/formats/format.h"

/* A setting that an engine passes over, and whether the model has it. */
typedef struct {
    bool is_set;
    const char *name;
} oq_unapplied;

/* Refuses the first that is set. */
oq_status oq_refuse_unapplied(const oq_model *model, const char *engine, const oq_unapplied *settings, size_t count,
                              oq_error *err);

/* llama.cpp and mlx-lm build each family as its published models are, and pass over the config keys that say otherwise.
 * Refuses a model that they would therefore compute wrongly. */
oq_status oq_require_usual_arithmetic(const oq_model *model, const char *engine, oq_error *err);

bool oq_is_gemma3(const oq_model *model);

/* How many blocks have a sliding window. */
size_t oq_sliding_count(const oq_model *model);

/* Every period-th block sees everything and the others slide, or else this is 0. */
size_t oq_sliding_period(const oq_model *model);

/* The window of the sliding blocks. One that is not set takes in all positions. */
size_t oq_sliding_window(const oq_model *model);

/* Of the settings that are not for sliding blocks alone, unless `local`. A model without RoPE has the default type. */
oq_rope_summary oq_model_rope(const oq_model *model, bool local, size_t length, float *freq_factors);

static inline bool oq_is_rope(oq_rope_summary rope, const char *type) {
    return strcmp(rope.type, type) == 0;
}

/* One of its settings. Null and 0 count as missing, as in transformers. */
double oq_rope_setting(oq_rope_summary rope, const char *key, double fallback);

/* What YaRN multiplies queries and keys by, unless its settings say otherwise. */
double oq_usual_yarn_attention_factor(oq_rope_summary rope);

#endif
