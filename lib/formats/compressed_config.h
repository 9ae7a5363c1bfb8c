/* The quantization_config of compressed-tensors. */
#ifndef OQ_FORMATS_COMPRESSED_CONFIG_H
#define OQ_FORMATS_COMPRESSED_CONFIG_H

#include "lib/formats/parts.h"

bool oq_compressed_describe(const oq_scheme *scheme, json_t *config);

/* From the config group whose targets fit the layer most closely. */
oq_status oq_compressed_read_grid(const oq_model *model, const oq_layer *layer, oq_grid *grid, oq_error *err);

/* Also refuses what the config has beyond integer weights and inputs. */
oq_status oq_compressed_read_activations(oq_model *model, oq_error *err);

#endif
