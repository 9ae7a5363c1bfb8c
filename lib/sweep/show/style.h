/* Style sheets, light and dark. Their rules apply only within an element of the class "omniq". */
#ifndef OQ_SWEEP_SHOW_STYLE_H
#define OQ_SWEEP_SHOW_STYLE_H

#include <stdio.h>

void oq_print_chart_style(FILE *out);
void oq_print_page_style(FILE *out);

#endif
