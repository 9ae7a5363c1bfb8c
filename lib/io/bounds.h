/* Limits that several readers share. A description takes far more room in memory than in its file, so a small file
 * must not be believed about sizes. docs/inputs.md lists all limits. */
#ifndef OQ_IO_BOUNDS_H
#define OQ_IO_BOUNDS_H

enum {
    OQ_MOST_HEADER_BYTES = 100000000, /* safetensors' own limit */
    OQ_MOST_TENSORS = 1 << 20,
    OQ_LONGEST_TENSOR_NAME = 1023,
    OQ_MOST_SHARDS = 4096,
};

#endif
