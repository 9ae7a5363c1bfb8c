/* From a model's config to GGUF's metadata. config.h is the way back. */
#ifndef OQ_FORMATS_GGUF_METADATA_H
#define OQ_FORMATS_GGUF_METADATA_H

#include "lib/formats/format.h"
#include "lib/formats/origin.h"

/* Refuses a model that llama.cpp would not compute as its config says. The message gives the reason alone. */
oq_status oq_gguf_check_model(const oq_model *model, oq_error *err);

/* Declares the tensors that hold RoPE's scaling, and lays the file out with all metadata, the tokenizer's too. */
oq_status oq_gguf_lay_out(oq_tensor_writer *writer, const oq_scheme *scheme, const oq_origin *origin,
                          uint64_t *file_bytes, oq_error *err);

/* Writes those tensors. */
oq_status oq_gguf_put_rope(oq_tensor_writer *writer, const oq_model *model, oq_error *err);

#endif
