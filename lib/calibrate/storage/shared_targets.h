/* What the original blocks give, kept on disk by one calibration for others on the same windows. */
#ifndef OQ_CALIBRATE_STORAGE_SHARED_TARGETS_H
#define OQ_CALIBRATE_STORAGE_SHARED_TARGETS_H

#include "lib/calibrate/train/statistics.h"

/* Start from {0}. */
typedef struct {
    oq_store store;
    uint32_t key; /* of all that the contents depend on */
    uint64_t block_bytes;
    size_t blocks; /* that it holds so far */
} oq_shared_targets;

/* Jobs with the same key can share. It is 0 for one with nothing worth sharing. */
uint32_t oq_targets_key(const oq_streams *s, const oq_settings *settings);

/* What oq_shared_targets_open would take of the disk. */
uint64_t oq_shared_targets_bytes(const oq_statistics *stats);

/* Starts an empty one for jobs like this. */
oq_status oq_shared_targets_open(oq_shared_targets *shared, const oq_statistics *stats, uint32_t key,
                                 const char *directory, oq_error *err);

/* The selected block's streams and statistics. */
void oq_keep_targets(oq_shared_targets *shared, oq_statistics *stats);
void oq_recall_targets(const oq_shared_targets *shared, oq_statistics *stats);

#endif
