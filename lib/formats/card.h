/* What an output says about itself: its share of the report, and its model card. */
#ifndef OQ_FORMATS_CARD_H
#define OQ_FORMATS_CARD_H

#include "lib/formats/export.h"

#define OQ_REPORT_VERSION 1

/* The report's keys for the format, the scheme and the sizes. NULL when memory runs out. */
json_t *oq_describe_export(const oq_export *export);

/* Whether a method that learns was asked for, and what was written is plain rounding all the same. */
bool oq_fell_back(const json_t *report);

/* Adds the line to the array if it is a note or a warning, and is not there yet. */
void oq_keep_note(json_t *notes, const char *line);

/* Adds `load`, `files` and the format's notes to the report, and writes the card and a copy of the report that holds no
 * paths. A NULL report means that memory ran out. `output` is where the directory will end up. */
oq_status oq_export_report(oq_export *export, json_t *report, const char *directory, const char *output, oq_error *err);

typedef struct {
    json_t *files; /* last names */
    bool was_calibrated_on;
} oq_scored_text;

/* Puts these scores in the place of the card's. For a card that may have been edited, give its `report`: it must then
 * still have that one's scores, word for word. */
oq_status oq_rescore_card(const char *directory, const json_t *report, const json_t *scores, oq_scored_text scored,
                          oq_error *err);

#endif
