/* The loss of each block of one point, against that of plain rounding. */
#ifndef OQ_SWEEP_SHOW_BLOCK_CHART_H
#define OQ_SWEEP_SHOW_BLOCK_CHART_H

#include <jansson.h>
#include <stdio.h>

/* Prints a <figure>. The point must have blocks. */
void oq_print_block_chart(FILE *out, const json_t *point);

#endif
