/* Error feedback, or to the flags "second order": rounds a block's linears in the order that they run, with GPTQ (see
 * gptq_solver.h). Each is fitted to take the quantized stream back toward the original one, as in GPTAQ (Li et al.,
 * 2025; arXiv 2504.02692). With a linear's inputs X [tokens, columns] and its drift R [tokens, rows], one pass over
 * the training windows gathers
 *
 *     the Hessian X^T X [columns, columns],    and R^T X [rows, columns]. */
#ifndef OQ_CALIBRATE_STAGES_GPTQ_H
#define OQ_CALIBRATE_STAGES_GPTQ_H

#include "lib/calibrate/stages/fisher.h"
#include "lib/calibrate/stages/gptq_solver.h"
#include "lib/calibrate/stages/sinks.h"
#include "lib/calibrate/train/tuner.h"

typedef struct {
    oq_gptq_solver solver;
    const oq_fisher *fisher;     /* optional */
    bool search;                 /* for each group's grid */
    oq_operand *inputs, *misses; /* of a batch */
    oq_sink_buffers sinks;
    float *input_drift, *stacked_hessian;
    float *miss_factors, *host_gains; /* for a writer whose result passes norms */
    size_t stacked_columns;           /* the most that a linear has which is rounded in several parts */
} oq_gptq;

/* Start from {0}. Works out the sizes. */
oq_status oq_gptq_plan(oq_gptq *gptq, const oq_model *model, oq_device *device, bool search, const oq_fisher *fisher,
                       oq_error *err);
void oq_gptq_lay_out(oq_gptq *gptq, const oq_runner *runner, oq_arenas *arenas);

/* Starts from the best parameters, which are in the block, and leaves the best state in its record. */
oq_status oq_round_with_gptq(const oq_gptq *gptq, oq_tuner *t, oq_error *err);

#endif
