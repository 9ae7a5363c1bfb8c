/* A window's first token is an attention sink (Xiao et al., 2023; arXiv 2309.17453), whose activations are huge and
 * much the same in every text (Sun et al., 2024; arXiv 2402.17762). Its drift is therefore no noise, and the last
 * blocks, which cancel those activations, would leave little else. The solver trusts a drift only by a share a, so the
 * sinks' inputs X0 [windows, columns] and misses M0 [windows, rows] are added to it again:
 *
 *     drift += (1 / a - 1) M0^T X0. */
#ifndef OQ_CALIBRATE_STAGES_SINKS_H
#define OQ_CALIBRATE_STAGES_SINKS_H

#include "lib/run/runner.h"

typedef struct {
    size_t room; /* for so many windows' sinks, which are added together to spare passes over the drift */
    float *inputs, *misses;
} oq_sink_buffers;

void oq_sinks_lay_out(oq_sink_buffers *buffers, const oq_runner *runner, size_t most_columns, oq_arena *arena);

/* Those of one linear. */
typedef struct {
    const oq_sink_buffers *buffers;
    oq_device *device;
    size_t rows, columns;
    float trust;
    float *drift;             /* [rows, columns] */
    const oq_operand *weight; /* if the misses are whole targets, from which X0 W^T is yet to be taken */
    float *float_weight;      /* room for a copy of it */
    size_t count;             /* that wait in the buffers */
} oq_sinks;

/* From a batch's inputs and misses, once its own product is in the drift. */
void oq_collect_sinks(oq_sinks *sinks, const oq_operand *inputs, const oq_operand *misses, size_t windows,
                      size_t length);

/* After the last batch. */
void oq_add_sinks(oq_sinks *sinks);

#endif
