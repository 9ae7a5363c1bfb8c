/* Continues a prompt greedily with a model, and perhaps with its reference. */
#ifndef OQ_EVAL_CONTINUATION_H
#define OQ_EVAL_CONTINUATION_H

#include "kernels/device.h"
#include "lib/formats/checkpoint.h"

typedef struct {
    oq_device *device;
    const oq_checkpoint *model, *reference; /* the second may be NULL */
    const char *prompt;
    size_t max_new_tokens;
} oq_prompt_job;

/* Checks the prompt and the models before it starts. Both get the ids of the first one's tokenizer. */
oq_status oq_continue_prompt(const oq_prompt_job *job, const oq_progress *progress, json_t **result, oq_error *err);

#endif
