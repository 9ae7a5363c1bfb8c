/* GPTQ (Frantar et al., 2022; arXiv 2210.17323) on one linear: each weight makes up for the errors of those before it.
 *
 * With inputs X [tokens, columns], weights W [rows, columns], and the drift R [tokens, rows], which is what the layer's
 * output still lacks, it looks for the Q on the grid that minimises |R + X (W - Q)^T|^2. The Hessian is X^T X. Let H
 * be that plus a damping D, and H = L L^T its Cholesky factorization. Up to a constant the aim is |(W - Q) L + Z|^2
 * with Z = R^T X L^-T, and since L is triangular, the last column can be rounded first, then the one before it, and so
 * on.
 *
 * The caller may know only the wanted output T = R + X W^T, which spares it a product. Then R^T X = T^T X + W D - W H,
 * and the last term just takes W out of the optimum W + R^T X H^-1.
 *
 * With a Fisher matrix G = M M^T [rows, rows], which says what errors of the outputs cost the whole model, the feedback
 * is two-sided, as in YAQA (Tseng et al., 2025; arXiv 2505.22988): the aim is |M^T E L|^2, where E is the optimum less
 * Q. The rows are then rounded in turns, and each turn's make up for the errors of the turns before it.
 *
 * The host only chooses the orders and the dampings. */
#ifndef OQ_CALIBRATE_STAGES_GPTQ_SOLVER_H
#define OQ_CALIBRATE_STAGES_GPTQ_SOLVER_H

#include "lib/calibrate/stages/cholesky.h"
#include "lib/graph/block.h"
#include "lib/ranks/ranks.h"

/* With a Fisher matrix, a row's turn is its index modulo this, so that each turn has some rows of every head. */
#define OQ_TURNS ((size_t)8)

/* Start from the device alone, fill in the sizes with oq_solver_widen, and then the rest. */
typedef struct {
    size_t columns, two_sided_rows, bytes; /* the most that any call needs */
    oq_device *device;
    void *memory, *host;
} oq_gptq_solver;

/* Makes room for such layers, of which a GPU solves several `copies` at once. */
void oq_solver_widen(oq_gptq_solver *solver, size_t rows, size_t columns, size_t copies, bool two_sided);

/* How much `host` must point to. */
size_t oq_solver_host_bytes(const oq_gptq_solver *solver);

/* Of the first layer in a batch. The caller may use `errors`, `fisher` and the inputs' `system` between calls. */
typedef struct {
    float *errors; /* [rows, columns], and at least [columns, columns]: the weights in order, less the rounded ones */
    oq_cholesky inputs;  /* L above Z */
    float *fisher;       /* if two-sided: at least [rows, rows] */
    oq_cholesky outputs; /* and M */
    size_t bytes;
} oq_solver_buffers;
oq_solver_buffers oq_solver_lay_out(const oq_gptq_solver *solver, size_t rows, size_t columns, bool two_sided);

typedef struct {
    size_t rows, columns;
    const double *tokens; /* for each copy, on the host */
    oq_grid grid;
    bool search;          /* for each group's grid, where groups are narrow enough; otherwise `group_grid` stays */
    const float *hessian; /* the lower triangle of each copy's X^T X; a single one may lie in `errors` */
    const oq_operand *weight;
    const float *drift;     /* R^T X, [rows, columns]; optional, and one for each copy */
    bool drift_of_target;   /* it is T^T X instead, of one copy alone */
    const float *fisher;    /* G's lower triangle; optional, and for one copy alone; it may lie in the buffers' */
    double fisher_scarcity; /* how many outputs were measured together, for each token */

    uint8_t *codes;
    oq_group_grid *group_grid;
    const oq_super_scales *super_scales; /* if the grid has them */

    size_t copies;    /* as many layers of this shape, such as experts; 0 is one too */
    size_t copy_rows; /* from one to the next, in the weights, codes, grids and super-scales */
} oq_gptq_layer;

/* The share of a drift that the solver makes up for. */
float oq_trust_in_drift(size_t columns, double tokens);

oq_status oq_gptq_solve(const oq_gptq_solver *solver, const oq_gptq_layer *layer, oq_error *err);

/* The product that writes the lower triangle of the Hessian, or adds to it. */
oq_product_op oq_hessian_op(const oq_operand *x, size_t tokens, size_t columns, bool add, oq_precision precision,
                            float *hessian);

/* Copies every `step`th row of x to y [rows, columns]. */
void oq_to_floats(oq_device *device, const oq_operand *x, size_t rows, size_t columns, size_t step, float *y);

/* Some rows of a linear's slice, with their weights and their places in the record. The Hessian is left to fill in. */
oq_gptq_layer oq_rows_to_round(const oq_block *block, oq_value linear, oq_row_slice slice, oq_share rows, bool search);

/* Gives all ranks what one has rounded: `rows` rows with `groups` groups between them, from where `layer` starts. */
oq_status oq_share_rounded(oq_team *team, oq_device *device, size_t rank, const oq_gptq_layer *layer, size_t rows,
                           size_t groups, oq_error *err);

#endif
