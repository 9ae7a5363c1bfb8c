/* The page's table: the float model, and a row for each point. */
#ifndef OQ_SWEEP_SHOW_TABLE_H
#define OQ_SWEEP_SHOW_TABLE_H

#include "lib/sweep/show/series.h"

void oq_print_point_table(FILE *out, const oq_series *series);

#endif
