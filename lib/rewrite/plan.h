/* Whether a format can hold a packed checkpoint's codes, and under which scheme. */
#ifndef OQ_REWRITE_PLAN_H
#define OQ_REWRITE_PLAN_H

#include "lib/formats/checkpoint.h"

/* Gives the source's model the scheme's grids. A refusal ends in the calibration that would work, for which `report`
 * names the original model. */
oq_status oq_plan_rewrite(oq_checkpoint *source, const oq_format *format, const json_t *report, const char *output,
                          oq_scheme *scheme, oq_error *err);

#endif
