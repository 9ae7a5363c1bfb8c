/* Takes finished blocks off the device, saves them for resuming, and packs them into the output. A GPU goes on with the
 * next block meanwhile, so a failure shows one call later. Until a wait, the export and the saved blocks are its own.
 */
#ifndef OQ_CALIBRATE_STORAGE_BLOCK_WRITER_H
#define OQ_CALIBRATE_STORAGE_BLOCK_WRITER_H

#include "lib/calibrate/storage/resume.h"
#include "lib/formats/export.h"

/* Start from {0}. Only rank 0 opens it; for the others the calls do nothing. */
typedef struct {
    oq_device *device;
    oq_export *export;
    oq_resume *resume;
    const char *directory;
    void *pinned;

    oq_background work;
    oq_block block; /* a copy, for its layout */
    const void *record;
    json_t *entry;
} oq_block_writer;

/* Begins the export in `directory`. */
oq_status oq_block_writer_open(oq_block_writer *writer, const oq_runner *runner, oq_export *export,
                               const char *directory, oq_resume *resume, oq_error *err);
void oq_block_writer_close(oq_block_writer *writer);

/* `record` is on the device. The block is saved only if it comes with its `entry` in the report. */
oq_status oq_block_writer_send(oq_block_writer *writer, const oq_block *block, const void *record, json_t *entry,
                               oq_error *err);
oq_status oq_block_writer_wait(oq_block_writer *writer, oq_error *err);

/* Packs one block into the output. `record` is on the host, and laid out for `block`. */
oq_status oq_export_record(oq_export *export, const oq_block *block, const void *record, oq_error *err);

#endif
