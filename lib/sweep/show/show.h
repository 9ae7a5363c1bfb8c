/* Presents the results of a sweep, which are the object in results.json. A failed write shows in ferror(out). */
#ifndef OQ_SWEEP_SHOW_H
#define OQ_SWEEP_SHOW_H

#include <jansson.h>
#include <stdio.h>

/* results.csv: a header and a row for each point, as RFC 4180 has them. */
void oq_print_sweep_csv(FILE *out, const json_t *results);

/* report.html: one file, with no script and no outside resource. */
void oq_print_sweep_page(FILE *out, const json_t *results);

/* plot.svg: KL against size, on a background of its own. */
void oq_print_sweep_plot(FILE *out, const json_t *results);

#endif
