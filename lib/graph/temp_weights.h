/* The backward half of building temp weights; the forward half is oq_block_build_weights. */
#ifndef OQ_GRAPH_TEMP_WEIGHTS_H
#define OQ_GRAPH_TEMP_WEIGHTS_H

#include "lib/graph/block.h"

/* Whether anything learns through the gains and biases of the weights last built. */
static inline bool oq_vectors_learn(const oq_block *block) {
    return block->mode >= OQ_RESCALED || block->transforms & OQ_LET;
}

/* Where a linear's weight gradient goes. That of the offsets is made from it in place. */
static inline float *oq_weight_gradient(const oq_block *block, const oq_node_buffers *linear) {
    return block->mode == OQ_REROUNDED ? block->d_adjustments + linear->first_offset : block->matrix_scratch;
}

/* Carries the gradients of one node's temp weight, gain and bias back to what they are built from. Linears share the
 * room for their weight gradients, so this must follow the node's backward pass at once. */
void oq_temp_weights_backward(oq_block *block, oq_value index);

/* After all nodes: from the factors to the LET parameters. */
void oq_let_backward(oq_block *block);

#endif
