/* A score of each point against the size of its files. */
#ifndef OQ_SWEEP_SHOW_SIZE_CHART_H
#define OQ_SWEEP_SHOW_SIZE_CHART_H

#include "lib/sweep/show/series.h"

typedef enum { OQ_KL_CHART, OQ_PERPLEXITY_CHART } oq_size_chart;

/* Prints the inside of an <svg>: the axes, with their titles, and all that is on them. The box must end within 768 by
 * 512 pixels. */
void oq_print_size_chart(FILE *out, const oq_series *series, oq_size_chart kind, oq_box box);

#endif
