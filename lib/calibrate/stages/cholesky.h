/* The Cholesky factor of a damped Hessian, H + D = L L^T, with H [n, n] put in an order that the host chooses. The
 * columns are taken in panels, each within one group. Rows B that lie beneath H become B L^-T on the way. */
#ifndef OQ_CALIBRATE_STAGES_CHOLESKY_H
#define OQ_CALIBRATE_STAGES_CHOLESKY_H

#include "kernels/backend.h"
#include "lib/graph/arena.h"

typedef struct {
    float group_energy, energy; /* a column's is its entry on the diagonal */
    uint32_t group, column;
} oq_ranked_column;

/* A batch of matrices, which all have the same panels. The buffers are the first one's. */
typedef struct {
    oq_device *device;
    size_t n;
    oq_batch batch;
    oq_ranked_column *columns; /* on the host, with the room of oq_cholesky_host_bytes */

    float *system;   /* [n + rows beneath, n] */
    float *panel;    /* scratch for as many rows */
    float *inverses; /* of each panel's tile of L, which `system` does not hold */
    float *feedback; /* likewise: see oq_factor_tile_op */
    float *dampings;
    double *tile_scratch;
    uint32_t *order;
} oq_cholesky;

oq_cholesky oq_cholesky_lay_out(oq_device *device, size_t n, size_t beneath, oq_arena *arena);
size_t oq_cholesky_host_bytes(size_t n, size_t copies);

/* Brings the diagonals [copies, n] to the host. This is the one wait. */
oq_status oq_read_energies(const oq_cholesky *c, const float *hessians, const float **energies, oq_error *err);

/* Fills `columns` with one copy's, the weakest first. */
void oq_rank_columns(const oq_cholesky *c, const float *energies);

/* Sorts them again, the weakest group first. */
void oq_sort_columns(const oq_cholesky *c);

/* Each column is damped by `own` times its energy, plus `common`. */
typedef struct {
    double own, common;
} oq_damping;

/* Sets one copy's order and dampings from `columns`, where each group must lie together. */
void oq_set_order(const oq_cholesky *c, size_t copy, oq_damping damping);

/* Completes `op`, which takes `rows` rows from `x` to `y`, with the order of the columns, and runs it. */
void oq_put_in_order(const oq_cholesky *c, oq_reorder_op op);

/* Takes the lower triangles, each [n, n], into `system`. */
void oq_take_hessians(const oq_cholesky *c, const float *hessians);
void oq_factorize(const oq_cholesky *c, size_t beneath);

/* Where the panel that ends at `end` starts. */
size_t oq_panel_start(const oq_cholesky *c, size_t end);

static inline oq_matrix oq_tile_inverse(const oq_cholesky *c, size_t first, size_t width, bool transposed) {
    return (oq_matrix){c->inverses + first * OQ_PANEL_COLUMNS, width, transposed};
}

/* Copies `width` columns to `panel`, for each copy. */
void oq_take_panel(const oq_cholesky *c, const float *from, size_t stride, size_t rows, size_t width);

/* Adds to `y` for each copy. A size may be 0. */
void oq_add_product(const oq_cholesky *c, oq_product_op op);

#endif
