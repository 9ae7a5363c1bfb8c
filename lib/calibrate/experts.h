/* How many tokens each of a block's experts sees, and which see too few to learn from. */
#ifndef OQ_CALIBRATE_EXPERTS_H
#define OQ_CALIBRATE_EXPERTS_H

#include "lib/calibrate/workbench.h"

typedef struct {
    size_t count; /* 0 in a block without experts, or if nothing learns */
    double tokens[OQ_MAX_EXPERTS], enough;
} oq_expert_use;

/* After a forward pass. */
void oq_count_expert_tokens(const oq_block *block, oq_expert_use *use);

/* After all training windows: keeps the starved experts from learning, in this block's stages and in polishing. */
void oq_freeze_starved_experts(oq_workbench *bench, oq_expert_use *use);

#endif
