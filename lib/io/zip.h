/* Finds the entries of a mapped zip or zip64 archive, so that they can be used where they lie. Zip libraries copy an
 * entry out instead. */
#ifndef OQ_IO_ZIP_H
#define OQ_IO_ZIP_H

#include "lib/io/files.h"

typedef struct {
    const char *name; /* has no terminator */
    size_t name_length;
    const uint8_t *data;
    size_t size;
    uint32_t crc32; /* as the archive gives it, unchecked */
} oq_zip_entry;

bool oq_is_zip(const oq_mapped_file *file);

/* Gives at least one entry, and refuses any that is compressed or encrypted. Free `entries`, after a failure too. */
oq_status oq_zip_list(const oq_mapped_file *file, const char *path, oq_zip_entry **entries, size_t *count,
                      oq_error *err);

#endif
