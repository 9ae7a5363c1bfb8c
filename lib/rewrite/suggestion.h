/* The omniq-calibrate command that gives a format which cannot take a checkpoint's codes. */
#ifndef OQ_REWRITE_SUGGESTION_H
#define OQ_REWRITE_SUGGESTION_H

#include "lib/formats/registry.h"

/* Adds it to the message, as like the run in `report` as the format allows. `grid` is the checkpoint's, with 0 bits if
 * it has none. Settings are tried out on the model, which is then good only for freeing. */
void oq_suggest_calibration(oq_model *model, const oq_format *format, oq_grid grid, const json_t *report,
                            const char *output, oq_error *err);

#endif
