/* Reads and lays out GGUF files: the container, whatever model is in it. */
#ifndef OQ_IO_GGUF_H
#define OQ_IO_GGUF_H

#include "lib/io/file_plan.h"
#include "lib/io/shard.h"

#define OQ_GGML "tokenizer.ggml." /* how the keys of a tokenizer start */

#define OQ_GGUF_FILE "model.gguf"

/* Shapes are turned round, to be outermost first. */
oq_shard_reader oq_gguf_read;

/* Of a shard that oq_gguf_read filled: each key with its integer, real, boolean, string, or array of one of those.
 * Strings may hold NUL and need not be UTF-8. NaN is read as null, and an infinity as the largest float. */
const json_t *oq_gguf_metadata(const oq_shard *shard);

/* True if `model` is a regular file, or a directory with model.gguf and no config.json. */
bool oq_find_gguf(const char *model, oq_path *file);

/* For oq_writer_lay_out_gguf. */
oq_status oq_plan_gguf(oq_file_plan *plan, const json_t *metadata, oq_error *err);

#endif
