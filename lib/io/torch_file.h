/* Reads a state_dict that torch.save wrote, in the zip form or in the legacy form from before PyTorch 1.6. */
#ifndef OQ_IO_TORCH_FILE_H
#define OQ_IO_TORCH_FILE_H

#include "lib/io/shard.h"

oq_shard_reader oq_torch_file_read;

#endif
