/* What an output says about itself: its share of the report, and its model card. */
#ifndef OQ_FORMATS_CARD_H
#define OQ_FORMATS_CARD_H

#include "lib/formats/export.h"

#define OQ_REPORT_VERSION 1

/* The report's keys for the format, the scheme and the sizes. NULL when memory runs out. */
json_t *oq_describe_export(const oq_export *export);

/* Adds `load` and `files` to the report, and writes it and the card. A NULL report means that memory ran out. `output`
 * is where the directory will end up. */
oq_status oq_export_report(oq_export *export, json_t *report, const char *directory, const char *output, oq_error *err);

#endif
