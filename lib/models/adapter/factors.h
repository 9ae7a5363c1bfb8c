/* Finds the matrix that each of an adapter's pairs of factors changes. */
#ifndef OQ_MODELS_ADAPTER_FACTORS_H
#define OQ_MODELS_ADAPTER_FACTORS_H

#include "lib/models/adapter/modules.h"

/* Fills in the adapter's `changes`, and marks the tensors that they use. */
oq_status oq_adapter_match_factors(oq_model *model, oq_error *err);

#endif
