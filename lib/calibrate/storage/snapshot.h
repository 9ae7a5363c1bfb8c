/* Saves a store now and then, so that a long stage can go on from there. Each block's share goes into a file of the
 * saved blocks' format, with a JSON object that says how far the stage has come. Rank 0 writes; all ranks read. */
#ifndef OQ_CALIBRATE_STORAGE_SNAPSHOT_H
#define OQ_CALIBRATE_STORAGE_SNAPSHOT_H

#include "lib/calibrate/storage/resume.h"

typedef struct {
    const oq_resume *resume; /* with all blocks saved */
    uint32_t key;            /* a checksum of the settings that the blocks do not depend on */
    int version;             /* of what the store holds */
    const oq_store *store;
    size_t blocks, stride, bytes; /* what is saved are the first `bytes` of each `stride` */
    void *on_device, *on_host;    /* room for that many */

    oq_path directory;
    double due;
} oq_snapshot;

/* Needs all above `directory`. If a whole and sound snapshot of this run is there, fills the store from it and gives
 * its object; otherwise NULL. */
oq_status oq_restore_snapshot(oq_snapshot *snapshot, json_t **progress, oq_error *err);

/* Seldom enough that saving takes about a fiftieth of the time. */
bool oq_snapshot_is_due(const oq_snapshot *snapshot);

/* Takes `progress`. */
oq_status oq_save_snapshot(oq_snapshot *snapshot, json_t *progress, oq_error *err);

#endif
