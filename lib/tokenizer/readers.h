/* One reader for each way to store a tokenizer. */
#ifndef OQ_TOKENIZER_READERS_H
#define OQ_TOKENIZER_READERS_H

#include "lib/tokenizer/parts.h"
#include "lib/tokenizer/source.h"

/* A reader gets empty parts. The caller frees them, also after a failure. */
oq_status oq_read_tokenizer_json(oq_tokenizer_source source, oq_tokenizer_parts *parts, oq_error *err);
oq_status oq_read_vocab_and_merges(oq_tokenizer_source source, oq_tokenizer_parts *parts, oq_error *err);
oq_status oq_read_tokenizer_model(oq_tokenizer_source source, oq_tokenizer_parts *parts, oq_error *err);
oq_status oq_read_gguf_tokenizer(const char *path, oq_tokenizer_parts *parts, oq_error *err);

/* Picks the reader as oq_tokenizer_open describes, and gives the path of its main file. */
oq_status oq_read_tokenizer(oq_tokenizer_source source, oq_tokenizer_parts *parts, oq_path *path, oq_error *err);

#endif
