/* Rounds one linear layer so that each weight makes up for the errors of those before it.
 *
 * With inputs X, weights W, and R what the layer's output still lacks, it looks for the Q on the grid that minimises
 * |R + X (W - Q)^T|^2. Take X^T X, damped, as L L^T. Up to a constant that is |(W - Q) L + Z|^2 with Z = R^T X L^-T,
 * and since L is triangular, the last column can be rounded first, then the one before it, and so on.
 *
 * The columns are taken in panels, each within one group. Only a panel's own small triangle is handled on the host. */
#ifndef OQ_CALIBRATE_FEEDBACK_H
#define OQ_CALIBRATE_FEEDBACK_H

#include "lib/graph/block.h"

/* Upper bounds on the layers that will be rounded. */
typedef struct {
    size_t columns, rows_and_columns; /* the second is their sum */
    size_t gram, weights;             /* columns^2, and rows * columns */
    size_t system;                    /* their sum */
} oq_feedback_sizes;

typedef struct {
    oq_device *device;
    float *gram;   /* X^T X, of which the caller fills the lower triangle; then the weights and their errors */
    float *system; /* L above Z, with the columns in order */
    float *panel, *inverses, *triangles;
    uint32_t *order;

    void *host;
} oq_feedback;

void oq_feedback_widen(oq_feedback_sizes *sizes, size_t rows, size_t columns);
void oq_feedback_lay_out(oq_feedback *solver, oq_device *device, oq_feedback_sizes sizes, oq_arena *arena);

/* How much `host` must point to. */
size_t oq_feedback_host_bytes(oq_feedback_sizes sizes);

typedef struct {
    size_t rows, columns, tokens;
    oq_grid grid;
    bool search; /* for each group's grid, where groups are narrow enough; otherwise `group_grid` stays */
    const oq_operand *weight;
    const float *drift;    /* R^T X, [rows, columns]; optional */
    const float *energies; /* the diagonal of X^T X */

    uint8_t *codes;
    oq_group_grid *group_grid;
    const oq_units *units; /* if the grid has them */

} oq_feedback_layer;

oq_status oq_round_with_feedback(const oq_feedback *solver, const oq_feedback_layer *layer, oq_error *err);

#endif
