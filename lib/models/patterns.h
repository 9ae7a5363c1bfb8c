/* Picking layers by name. */
#ifndef OQ_MODELS_PATTERNS_H
#define OQ_MODELS_PATTERNS_H

#include "lib/models/model.h"
#include "lib/tokenizer/pattern.h"

/* A pattern is a shell wildcard for a run of a name's dotted parts, or after "re:" a regular expression for the name's
 * start, as in compressed-tensors. Start from {0}, and free it after a failure too. */
typedef struct {
    char *wildcard;
    oq_pattern *regex;
} oq_name_pattern;

oq_status oq_name_pattern_compile(oq_name_pattern *pattern, const char *text, oq_error *err);
bool oq_name_matches(const oq_name_pattern *pattern, const char *name);
void oq_name_pattern_free(oq_name_pattern *pattern);

/* Leaves the linear layers and tables that the patterns of --ignore match in float. Refuses a pattern that matches
 * nothing. */
oq_status oq_model_ignore(oq_model *model, const char *const *patterns, size_t count, oq_error *err);

#endif
