/* What running the original block shows: the sizes of its channels, how busy its experts are, and its outliers. */
#ifndef OQ_CALIBRATE_TRAIN_STATISTICS_H
#define OQ_CALIBRATE_TRAIN_STATISTICS_H

#include "lib/calibrate/train/streams.h"

typedef struct {
    size_t count; /* 0 in a block without experts, or if nothing learns */
    double tokens[OQ_MAX_EXPERTS], enough;
} oq_expert_use;

typedef struct {
    const oq_streams *streams;
    /* For each LET site, of its readers' inputs and then of their weights: [copies, 3, columns] as the op gives them.
     */
    float *on_device, *on_host;
    oq_expert_use experts;
    double output_rms; /* the typical size of the block's output */
    float *token;      /* on the host */
    bool *starved;     /* [blocks, experts]: those that saw too few tokens to learn from */
} oq_statistics;

void oq_statistics_lay_out(oq_statistics *stats, const oq_streams *streams, oq_arenas *arenas);

/* Where one set starts. A site has one for all experts, or one for each. */
size_t oq_statistics_offset(const oq_statistics *stats, size_t site, size_t copy, bool of_weights);

/* Of so many sites. */
size_t oq_statistics_bytes(const oq_statistics *stats, size_t sites);

/* In turn: with the original weights built; after each forward pass; and after all training windows, when it puts those
 * of all ranks together on the host. */
void oq_statistics_begin(oq_statistics *stats);
void oq_statistics_add(oq_statistics *stats, size_t windows);
oq_status oq_statistics_end(oq_statistics *stats, oq_error *err);

/* Sets `output_rms` from the batch last run. */
oq_status oq_measure_output(oq_statistics *stats, oq_error *err);

/* Keeps them from learning, in this block's stages and in polishing. */
void oq_freeze_starved_experts(oq_statistics *stats);

/* Among the inputs of the LET sites, so that the report can say why a block may have gained little. */
typedef struct {
    size_t outliers, dead;
} oq_odd_channels;
oq_odd_channels oq_find_odd_channels(const oq_statistics *stats);

#endif
