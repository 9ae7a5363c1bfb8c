/* The files that one call of the library has read, so that no result is kept if one of them has changed since.
 * oq_map_file adds each; oq_finish_draft and oq_output_commit check them all. Outside a call nothing is watched. */
#ifndef OQ_IO_INPUTS_H
#define OQ_IO_INPUTS_H

#include <sys/stat.h>

#include "lib/io/path.h"

/* A regular file mapped read-only. `data` is NULL for an empty file. */
typedef struct {
    const uint8_t *data;
    size_t size;
} oq_mapped_file;

/* `outputs` are absolute paths without links. What lies at or under them is ours to change, and is no input. They must
 * last until the end.
 *
 * Meanwhile, unless the program has a handler for SIGBUS, a mapped file that is cut short reads as zeros, and counts as
 * changed. */
void oq_inputs_begin(const char *const *outputs, size_t n_outputs);
void oq_inputs_end(void);

/* For a file that is read without oq_map_file, before it is. Only regular files are watched. */
oq_status oq_inputs_add(int fd, const char *path, oq_error *err);

/* For oq_map_file and oq_unmap_file. The file stays watched after the second. Without `info` it is our own. */
oq_status oq_inputs_add_mapped(const struct stat *info, const char *path, const oq_mapped_file *mapping, oq_error *err);
void oq_inputs_forget_mapping(const oq_mapped_file *mapping);

/* The whole mapping that holds `address`, or an empty one. */
oq_mapped_file oq_inputs_mapping_at(const void *address);

/* Fails with OQ_ERR_IO, naming the file. Once it has failed, it always does. */
oq_status oq_inputs_check(oq_error *err);

/* The same for a loop that must not wait for the disk: it looks only every few seconds. */
bool oq_inputs_seem_changed(void);

/* A changed input can cause any failure, so it takes the place of that failure's status and message. */
oq_status oq_inputs_explain(oq_status status, oq_error *err);

#endif
