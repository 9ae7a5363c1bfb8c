/* Reads and lays out safetensors files. */
#ifndef OQ_IO_SAFETENSORS_H
#define OQ_IO_SAFETENSORS_H

#include "lib/io/file_plan.h"
#include "lib/io/shard.h"

oq_shard_reader oq_safetensors_read;

/* For oq_writer_lay_out. */
oq_status oq_plan_safetensors(oq_file_plan *plan, uint64_t shard_bytes, const char *framework, oq_error *err);

#endif
