/* Writes a model directory: the source's other tensors and side files, and each block as it is finished. */
#ifndef OQ_FORMATS_EXPORT_H
#define OQ_FORMATS_EXPORT_H

#include "lib/formats/checkpoint.h"

/* Start from {0}, and free it after a failure too. */
typedef struct {
    const oq_checkpoint *source;
    const oq_format *format;
    oq_scheme scheme;
    oq_tensor_writer writer;
    json_t *side_files;
    json_t *files; /* relative paths, as they are written */

    uint64_t weight_file_bytes;
    uint64_t linear_bytes; /* the quantized layers' share of that */
    uint64_t side_file_bytes;
} oq_export;

/* Lays the weight file out, which gives its size. Writes nothing. */
oq_status oq_export_plan(oq_export *export, const oq_checkpoint *source, const oq_format *format,
                         const oq_scheme *scheme, oq_error *err);

/* Writes everything that lies outside the blocks, but for the final norm's gain. */
oq_status oq_export_begin(oq_export *export, const char *directory, oq_error *err);

/* These take the rows in the block's order, and gains as the block applies them. */
oq_status oq_export_linear(oq_export *export, const oq_quantized *quantized, oq_error *err);
oq_status oq_export_float_linear(oq_export *export, const oq_layer *layer, const void *weights, oq_float_type type,
                                 oq_error *err);
oq_status oq_export_bias(oq_export *export, const oq_layer *layer, const float *bias, oq_error *err);
oq_status oq_export_gain(oq_export *export, const char *norm, const float *gain, size_t count, oq_error *err);

/* A `final_gain` of NULL stands for the source's. */
oq_status oq_export_finish(oq_export *export, const float *final_gain, oq_error *err);
void oq_export_free(oq_export *export);

#endif
