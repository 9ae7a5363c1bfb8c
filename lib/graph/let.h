/* Learned equivalent transformations. A site replaces an activation x by (x - shift) / scale in the layer that writes
 * it, and undoes that in the layer that reads it.
 *
 * The parameters are the logarithms of all scales, then all shifts. They are spread over "factors": per-row and
 * per-column vectors that the ops take. Ties (rotary pairs, shared KV heads) are several factors with one parameter. */
#ifndef OQ_GRAPH_LET_H
#define OQ_GRAPH_LET_H

#include "lib/graph/graph.h"

#define OQ_NONE SIZE_MAX

/* Where a node's vectors start among the factors, or OQ_NONE. Each expert has its own, one after another. */
typedef struct {
    size_t row_scale, column_scale, shift_out, shift_in;
} oq_node_factors;

/* Where a site's `count` scales and shifts start among the parameters. first_shift may be OQ_NONE. */
typedef struct {
    size_t count, first_scale, first_shift;
} oq_site_parameters;

typedef struct {
    oq_site_parameters sites[OQ_MAX_SITES];
    size_t n_scales, n_parameters;
    oq_node_factors nodes[OQ_MAX_NODES];
    size_t n_scale_factors, n_factors;
} oq_let_layout;

void oq_let_lay_out(const oq_graph *graph, oq_let_layout *layout);

/* How many sets of parameters a site has: one for each expert, or one for all. */
size_t oq_let_copies(const oq_graph *graph, const oq_site *site);

/* Which parameter of such a set belongs to an input column of a reader. */
size_t oq_let_column_parameter(const oq_graph *graph, const oq_site *site, size_t column);

/* The arguments of a gather op. There are never more terms than factors. */
typedef struct {
    uint32_t *starts;
    oq_term *terms;
} oq_gather_table;

/* Fills the host tables that take parameters to factors, and the factors' gradients back to the parameters.
 * `spread.starts` has n_factors + 1 entries and `collect.starts` n_parameters + 1. */
oq_status oq_let_fill_tables(const oq_graph *graph, const oq_let_layout *layout, oq_gather_table spread,
                             oq_gather_table collect, oq_error *err);

#endif
