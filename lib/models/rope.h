/* Rotary position embeddings: default, linear, dynamic, llama3, yarn and longrope, from configs of transformers 4 or 5.
 */
#ifndef OQ_MODELS_ROPE_H
#define OQ_MODELS_ROPE_H

#include "lib/models/config.h"

typedef struct {
    /* The family sets these. */
    double theta;       /* the default base; 0 stands for 10,000 */
    double local_theta; /* unless 0, sliding blocks have settings of their own, with this default base */
    bool as_phi3;       /* may turn a part of each head, and has older names for longrope */

    size_t rotary_dim; /* 0 in a model without RoPE */
    size_t max_positions;
} oq_rope_spec;

/* Checks the settings, and completes `spec`. */
void oq_read_rope(oq_config config, size_t head_size, size_t max_positions, oq_rope_spec *spec);

/* Fills the [length, rotary_dim] table that the RoPE op takes. */
void oq_rope_table(oq_config config, const oq_rope_spec *spec, bool local, size_t length, float *table);

/* The settings as other programs spell them. */
typedef struct {
    const json_t *settings; /* may be NULL */
    const char *type;
    double theta, factor, trained_positions, attention_factor;
    bool truncates; /* YaRN's ramp starts and ends at whole pairs */
} oq_rope_summary;

/* For windows of this length. `freq_factors`, if not NULL, gets each pair's unscaled frequency over its scaled one. */
oq_rope_summary oq_summarize_rope(oq_config config, const oq_rope_spec *spec, bool local, size_t length,
                                  float *freq_factors);

#endif
