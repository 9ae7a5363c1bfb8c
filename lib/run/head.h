/* A model's final norm, any projection, and its output head. Logits exist for only a few hundred tokens at a time. */
#ifndef OQ_RUN_HEAD_H
#define OQ_RUN_HEAD_H

#include "lib/formats/checkpoint.h"
#include "lib/graph/block.h"

#define OQ_HEAD_TOKENS ((size_t)256)

typedef struct {
    oq_device *device;
    const oq_checkpoint *checkpoint;
    size_t width, vocabulary;
    float cap; /* of the logits, which the score op applies */
    bool borrows_weight;
    oq_operand *weight, *normed;
    oq_operand *projection, *projected; /* NULL unless the embedding is narrower than the blocks */
    float *gain, *bias;                 /* each may be NULL */
    float *logits;
    void *strip; /* a part of the weight on its way to the compute type */
} oq_head;

/* For up to `tokens` at a time. With `lender`, a head that has the same weight, it keeps no copy of its own. */
void oq_head_lay_out(oq_head *head, oq_device *device, const oq_checkpoint *checkpoint, const oq_head *lender,
                     size_t tokens, oq_arena *arena);

void oq_head_load(const oq_head *head);

/* From the last block's output to `logits`. */
void oq_head_forward(const oq_head *head, const float *hidden, size_t tokens, oq_precision precision);

/* Writes `d_hidden` and, if there is a gain, adds to `d_gain`. */
void oq_head_backward(const oq_head *head, const float *hidden, size_t tokens, oq_precision precision,
                      const oq_operand *d_logits, float *d_hidden, float *d_gain);

#endif
