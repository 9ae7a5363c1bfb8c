/* How each block and the whole model came out: their entries in the report, and a line for people on each. */
#ifndef OQ_CALIBRATE_REPORT_OUTCOME_H
#define OQ_CALIBRATE_REPORT_OUTCOME_H

#include "lib/calibrate/stages/compare.h"
#include "lib/calibrate/train/statistics.h"

/* These give NULL when memory runs out. The first is for the block just finished. */
json_t *oq_report_block(const oq_block_result *result, const oq_statistics *stats, bool learns, double seconds,
                        const json_t *notes, size_t first_note);
json_t *oq_report_verdict(const oq_verdict *verdict, bool learns);

void oq_note_block(const oq_progress *progress, size_t index, const oq_block_result *result);
void oq_note_experts(const oq_progress *progress, size_t index, const oq_expert_use *use);
void oq_note_trouble(const oq_progress *progress, const json_t *blocks);
void oq_note_verdict(const oq_progress *progress, const oq_verdict *verdict);

#endif
