/* What transformers keeps beside a tokenizer's vocabulary: tokenizer_config.json, special_tokens_map.json and
 * added_tokens.json. Each may be absent. */
#ifndef OQ_TOKENIZER_TOKENIZER_CONFIG_H
#define OQ_TOKENIZER_TOKENIZER_CONFIG_H

#include "lib/tokenizer/parts.h"
#include "lib/tokenizer/source.h"

/* A tokenizer class of transformers, with the defaults that it gives to settings. */
typedef struct {
    const char *name; /* without "Fast"; NULL stands for any */
    const char *bos, *eos, *unk, *pad, *mask;
    bool add_bos;
} oq_tokenizer_class;

typedef struct {
    const oq_tokenizer_class *class;
    json_t *settings;  /* tokenizer_config.json, or NULL */
    oq_buffer entries; /* of oq_token_entry: added tokens in the order of their ids, then special tokens */
    oq_span bos;       /* empty if none is added, or none is named */
    bool bos_unnamed;  /* one is to be added, but neither the files nor the class say which */
    json_t *special_tokens_map, *added_tokens; /* kept because the entries point into them */
} oq_tokenizer_config;

/* `classes` are those that can read `vocabulary_file`; any other is refused. The last serves if neither the
 * files nor the family name one. Free the config, also after a failure. */
oq_status oq_tokenizer_config_read(oq_tokenizer_source source, const char *vocabulary_file,
                                   const oq_tokenizer_class *classes, size_t n_classes, oq_tokenizer_config *config,
                                   oq_error *err);
void oq_tokenizer_config_free(oq_tokenizer_config *config);

/* For sorting oq_token_entry. */
int oq_compare_entry_ids(const void *a, const void *b);

#endif
