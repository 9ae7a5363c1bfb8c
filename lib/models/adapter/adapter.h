/* A PEFT adapter, merged into the model that it lies beside or names as its base. The matrices of the blocks are
 * merged each time they are read, so that memory does not grow with the model. The rest is merged once, into scratch
 * files, and the model's tensors then point there. */
#ifndef OQ_MODELS_ADAPTER_ADAPTER_H
#define OQ_MODELS_ADAPTER_ADAPTER_H

#include "lib/models/adapter/modules.h"

/* Gives the model the adapter that its directory has, if any, and reads no weights. */
oq_status oq_adapter_read_settings(oq_model *model, oq_error *err);

/* For a model whose names are settled. It may change the config, and refuses any tensor that it does not merge. */
oq_status oq_adapter_apply(oq_model *model, oq_error *err);

/* Accepts NULL. */
void oq_adapter_free(oq_adapter *adapter);

/* What is still to be merged into one of the model's tensors, or NULL. */
const oq_lora *oq_pending_change(const oq_model *model, const oq_tensor *tensor);

#endif
