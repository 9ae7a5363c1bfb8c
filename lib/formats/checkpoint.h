/* A model whose tensors have all been checked against its config: a float one, or one in a packed format. */
#ifndef OQ_FORMATS_CHECKPOINT_H
#define OQ_FORMATS_CHECKPOINT_H

#include "lib/formats/format.h"
#include "lib/progress.h"

/* Start from {0}, and free it after a failure too. */
typedef struct {
    oq_model model;
    const oq_format *format;    /* NULL for a float model */
    bool quantizes_activations; /* as the model's `activations` say; a source has those too, but for its output */
    const oq_tensor *embedding;
    const oq_tensor *positions, *final_gain, *final_bias, *projection_in, *projection_out; /* each may be NULL */
    const oq_tensor *head; /* the same pointer as `embedding` when they are tied */
} oq_checkpoint;

/* Reads only the config and the headers. */
oq_status oq_checkpoint_open(oq_checkpoint *checkpoint, const char *directory, oq_error *err);
void oq_checkpoint_free(oq_checkpoint *checkpoint);

/* Reads every float, and refuses a NaN or an infinity by name. `crc32`, if not NULL, gets that of the floats, in the
 * order of their names. */
oq_status oq_checkpoint_check_values(const oq_checkpoint *checkpoint, const oq_progress *progress, uint32_t *crc32,
                                     oq_error *err);

/* Whether two mapped tensors have the same type, shape and bytes. */
bool oq_same_tensor(const oq_tensor *a, const oq_tensor *b);

/* The type that holds a linear layer's weights exactly. */
oq_float_type oq_checkpoint_layer_type(const oq_checkpoint *checkpoint, const oq_layer *layer);

/* Gives them as [rows, columns], with the rows in the block's order, in `type`, which is either that one or OQ_F32. */
oq_status oq_checkpoint_read_layer(const oq_checkpoint *checkpoint, const oq_layer *layer, oq_float_type type,
                                   void *weights, oq_error *err);

#endif
