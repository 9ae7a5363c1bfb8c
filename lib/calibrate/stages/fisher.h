/* Measures what errors in a linear's outputs cost the whole model. Some training windows go forward through the
 * original and back. With g [tokens, rows] the gradient of -log p(next token) at those outputs,
 *
 *     G = g^T g [rows, rows]
 *
 * is their empirical Fisher information, the output side of K-FAC (Martens and Grosse, 2015; arXiv 1503.05671). It is
 * kept where it is far from diagonal: for the linears that write to the residual stream, and within each head of the
 * queries and keys. */
#ifndef OQ_CALIBRATE_STAGES_FISHER_H
#define OQ_CALIBRATE_STAGES_FISHER_H

#include "lib/calibrate/train/divergence.h"
#include "lib/calibrate/train/streams.h"

/* A linear's first `rows` rows have a G [span, span] for each `span` of them. Both are 0 for the other nodes. */
typedef struct {
    size_t rows, span;
    size_t first; /* among the block's floats */
} oq_fisher_part;
oq_fisher_part oq_fisher_part_of(const oq_graph *graph, oq_value node);

typedef struct {
    size_t windows; /* this rank's */
    double tokens;  /* on all ranks */
    size_t block_floats, widest;

    oq_tier tier, inputs_tier;
    bool keeps_originals; /* on a GPU with room for them, which would otherwise wait for each on the way back */
    oq_store originals;   /* those, until it is measured; sampling may leave its own here */
    oq_store store;       /* [blocks, block_floats] */
    float *sums;          /* one block's, on the device */
    float *sizes;         /* a batch's gradient in float, */
    oq_operand *scaled;   /* and as it is summed */
    int32_t *next;        /* on the host */
} oq_fisher;

/* Start from {0}. Works out the sizes. */
oq_status oq_fisher_plan(oq_fisher *fisher, const oq_model *model, const oq_settings *settings, oq_error *err);
void oq_fisher_lay_out(oq_fisher *fisher, const oq_streams *s, oq_arenas *arenas);

/* Of the store, and of the blocks' inputs, which wait in another while the stage runs. */
size_t oq_fisher_bytes(const oq_fisher *fisher, const oq_runner *runner);
size_t oq_fisher_input_bytes(const oq_fisher *fisher, const oq_runner *runner);

/* Before the block loop, while the original stream holds the embeddings. Opens the store, and leaves block 0 selected.
 */
oq_status oq_measure_fisher(oq_fisher *fisher, oq_streams *s, const oq_divergence *divergence, const char *directory,
                            oq_error *err);

/* Brings the selected block's matrices to the device. */
void oq_fisher_select(const oq_fisher *fisher, const oq_runner *runner);

/* Then writes the lower triangle of G for these rows of a part, with zeros between its spans. */
void oq_fisher_matrix(const oq_fisher *fisher, oq_device *device, oq_fisher_part part, oq_share rows, float *matrix);

#endif
