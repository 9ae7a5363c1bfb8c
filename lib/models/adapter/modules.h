/* The tensors that an adapter holds whole: modules_to_save, biases, resized embeddings and a classifier's head. */
#ifndef OQ_MODELS_ADAPTER_MODULES_H
#define OQ_MODELS_ADAPTER_MODULES_H

#include "lib/models/adapter/lora.h"
#include "lib/models/adapter/settings.h"

struct oq_adapter {
    oq_adapter_settings settings;
    oq_tensor_set tensors;
    bool *used;       /* for each of those */
    oq_lora *changes; /* for each of the model's tensors */
    oq_mapped_file *rewritten;
    size_t n_rewritten;
};

/* The model's tensor for a module as the adapter names it, or NULL. */
oq_tensor *oq_adapted_tensor(const oq_model *model, const char *module, const char *ending);

/* Puts them in the place of the model's own, and makes the config describe the result. A tied head becomes a tensor of
 * its own, with the embedding's data unless the adapter parts them. */
oq_status oq_adapter_replace_modules(oq_model *model, oq_error *err);

#endif
