/* One block's tensors, gathered from a checkpoint into a single slab that one copy can take to the device. */
#ifndef OQ_RUN_ORIGINALS_H
#define OQ_RUN_ORIGINALS_H

#include "lib/formats/checkpoint.h"
#include "lib/graph/block.h"

/* Says where each node's tensors lie in the slab. */
void oq_originals_lay_out(const oq_checkpoint *checkpoint, const oq_graph *graph, oq_arena *slab, oq_originals *nodes);

/* Fills a slab in host memory. */
oq_status oq_originals_read(const oq_checkpoint *checkpoint, const oq_graph *graph, void *slab, oq_error *err);

/* In such a slab: the groups that are to be quantized, and whose weights are all equal. */
size_t oq_count_constant_groups(const oq_checkpoint *checkpoint, const oq_graph *graph, void *slab);

/* Copies a whole tensor to the device as floats, with `offset` added to each. */
void oq_upload_floats(oq_device *device, const oq_tensor *tensor, float offset, float *to);

#endif
