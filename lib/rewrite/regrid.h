/* Carries a layer's codes over to another format's grid. */
#ifndef OQ_REWRITE_REGRID_H
#define OQ_REWRITE_REGRID_H

#include "lib/formats/export.h"

/* Raises `largest_rounding` to the most, in steps, that any level moved because the format rounds a step or an offset.
 */
oq_status oq_rewrite_layer(oq_export *export, const oq_layer *layer, double *largest_rounding, oq_error *err);

#endif
