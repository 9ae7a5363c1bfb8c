/* Polishing: the scales [rows, groups], gains, biases and codes of every block learn together, by distillation,
 *
 *     loss = the sum over tokens of KL(original's prediction || quantized model's),
 *
 * much as in EfficientQAT's second phase (Chen et al., 2024; arXiv 2407.11062). A code moves when its offset, which
 * takes signed steps as in SignRound (Cheng et al., 2023; arXiv 2309.05516), passes a half. One block is built at a
 * time. The others wait in a store, and so do their inputs, from which the backward pass computes each block again. */
#ifndef OQ_CALIBRATE_STAGES_POLISH_H
#define OQ_CALIBRATE_STAGES_POLISH_H

#include "lib/calibrate/storage/resume.h"
#include "lib/calibrate/train/divergence.h"
#include "lib/calibrate/train/tuner.h"

/* A block's share of the store. What is learned comes first. */
typedef enum {
    OQ_PART_OFFSETS,
    OQ_PART_ADJUSTMENTS,
    OQ_PART_MEAN,
    OQ_PART_MEAN_SQUARE,
    OQ_PART_HEAD, /* in block 0's, for a snapshot: the final norm's three */
    OQ_PART_INPUT,
    OQ_PART_RECORD,
    OQ_PARTS
} oq_part;

typedef struct {
    bool moves_codes;
    oq_tier tier;
    size_t starts[OQ_PARTS + 1]; /* within a block's share of the store; the last is its size */
    size_t bytes;
    oq_store store;
    const char *directory;     /* of the saved blocks, whose files serve as the records of a store on the disk */
    oq_optimizer_state *start; /* what each block's optimizer starts a step from */
    int16_t *units;            /* the selected block's offsets; or for a snapshot, all that it has learned */
    void *host_copy;           /* of that */
    uint32_t *expert_starts;   /* [blocks, experts + 1], on the host */
} oq_polish;

/* Needs `moves_codes`. Works out the store's size on this tier. */
void oq_polish_plan(oq_polish *polish, const oq_streams *s, oq_tier tier);

/* The buffers are only used after the block loop. */
void oq_polish_lay_out(oq_polish *polish, const oq_runner *runner, oq_arena *device, oq_arena *host);
oq_status oq_polish_open(oq_polish *polish, const oq_streams *s, const char *directory, oq_error *err);

/* On the disk. */
size_t oq_polish_snapshot_bytes(const oq_polish *polish, const oq_runner *runner);

static inline bool oq_holds_records(const oq_polish *polish) {
    return polish->store.device && polish->tier != OQ_ON_DISK;
}

/* For each block once it is finished, whether or not the store is open. */
void oq_keep_record(const oq_polish *polish, const oq_runner *runner);

/* Selects a finished block and builds its weights, with what polishing has learned so far. */
oq_status oq_build_polished_block(const oq_polish *polish, oq_runner *runner, size_t index, oq_error *err);

/* Needs the original stream at the end of the model, the fresh windows' streams, and all blocks saved. Leaves what it
 * has learned in the store, and the embeddings in the quantized stream. `steps` is how many were taken, without those
 * skipped for an overflow. */
oq_status oq_polish_model(const oq_polish *polish, oq_tuner *t, const oq_divergence *divergence,
                          const oq_settings *settings, const oq_resume *resume, size_t *steps, oq_error *err);

#endif
