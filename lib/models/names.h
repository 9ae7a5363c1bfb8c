/* Gives a model's tensors the names that its family knows them by, and that outputs are written with. */
#ifndef OQ_MODELS_NAMES_H
#define OQ_MODELS_NAMES_H

#include "lib/models/model.h"

/* Applies the family's renamings, and splits experts that transformers 5 has stored as one tensor. */
oq_status oq_model_settle_names(oq_model *model, oq_error *err);

#endif
