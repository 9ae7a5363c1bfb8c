/* Reads safetensors files. */
#ifndef OQ_IO_SAFETENSORS_H
#define OQ_IO_SAFETENSORS_H

#include "lib/io/shard.h"

oq_shard_reader oq_safetensors_read;

#endif
