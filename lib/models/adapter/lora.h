/* The change that LoRA or DoRA makes to one matrix. */
#ifndef OQ_MODELS_ADAPTER_LORA_H
#define OQ_MODELS_ADAPTER_LORA_H

#include "lib/graph/graph.h"
#include "lib/io/tensor.h"

/* A matrix within a tensor, in elements. */
typedef struct {
    const oq_tensor *tensor;
    size_t first, row_stride, column_stride;
} oq_factor;

/* The matrix gains scale * left * right. With magnitudes, each of its rows is then brought to that length. */
typedef struct {
    size_t rows, columns, rank; /* a rank of 0 changes nothing */
    oq_factor left, right;
    float scale;
    const oq_tensor *magnitudes; /* optional */
    bool by_column;              /* the magnitudes are those of the columns, as in an embedding */
} oq_lora;

/* Changes a layer's weights in memory, which are [rows, columns] in the block's order. */
oq_status oq_lora_merge_layer(const oq_lora *lora, const oq_layer *layer, oq_float_type type, void *weights,
                              oq_error *err);

/* From a mapped tensor to a mapped scratch file, letting go of the pages of both on the way. */
oq_status oq_lora_merge_table(const oq_lora *lora, const oq_tensor *from, oq_float_type type, void *to, oq_error *err);

#endif
