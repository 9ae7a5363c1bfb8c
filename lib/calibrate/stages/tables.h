/* Quantizes the embedding, the head [vocabulary, width] and learned positions, for a scheme that asks for it. The head
 * gets GPTQ, with the Hessian of its inputs in the original model; the others get its search for grids alone. */
#ifndef OQ_CALIBRATE_STAGES_TABLES_H
#define OQ_CALIBRATE_STAGES_TABLES_H

#include "lib/calibrate/stages/gptq.h"
#include "lib/formats/export.h"

/* Comes after everything else, since it borrows the block's memory. Needs the original stream at the end of the model.
 * Without `gptq` it rounds plainly. */
oq_status oq_export_tables(const oq_streams *s, const oq_gptq *gptq, oq_export *export, oq_error *err);

#endif
