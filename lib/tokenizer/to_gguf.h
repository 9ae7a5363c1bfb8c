/* A model directory's tokenizer as GGUF metadata. oq_tokenizer_open reads it back. */
#ifndef OQ_TOKENIZER_TO_GGUF_H
#define OQ_TOKENIZER_TO_GGUF_H

#include "lib/io/json.h"
#include "lib/tokenizer/source.h"

/* Adds the tokenizer.ggml.* keys and the chat templates to `metadata`, with one token for each of the `vocabulary` rows
 * of the embedding. `config` is the text model's part of config.json, and generation_config.json is read in
 * `generation_directory`. A tokenizer that llama.cpp has no rules for is OQ_ERR_UNSUPPORTED, and a directory with none
 * at all gets the model "no_vocab". */
oq_status oq_describe_tokenizer(oq_tokenizer_source source, const char *generation_directory, const json_t *config,
                                size_t vocabulary, json_t *metadata, oq_error *err);

#endif
