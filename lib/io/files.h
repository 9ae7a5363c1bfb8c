/* Whole files read, mapped, written and copied with every error checked. */
#ifndef OQ_IO_FILES_H
#define OQ_IO_FILES_H

#include <stdint.h>

#include "lib/io/inputs.h"

/* Refuses a Git LFS pointer, which is never what a caller wants. The file is then watched, as inputs.h describes. */
oq_status oq_map_file(const char *path, oq_mapped_file *file, oq_error *err);

/* The same for a file that is parsed whole, such as a config or a vocabulary. It may be as long as a header. */
oq_status oq_map_description(const char *path, oq_mapped_file *file, oq_error *err);

/* A file of zeros that has no name, so nothing is left of it however the run ends. Its space is reserved. A NULL
 * directory means TMPDIR. */
oq_status oq_open_scratch(const char *directory, uint64_t bytes, int *fd, oq_error *err);

/* Such a file, mapped. Unlike other mappings it may be written, and keeps what was written through oq_release_pages. */
oq_status oq_map_scratch(const char *directory, size_t bytes, oq_mapped_file *file, oq_error *err);

void oq_unmap_file(oq_mapped_file *file);

/* Lets the system drop these pages of a mapped file, and those around them, from this process. They come back when next
 * read. Any other memory would come back as zeros. */
void oq_release_pages(const void *data, size_t size);

/* Adds a file's contents to a CRC-32. One that cannot be read changes it too. */
uint32_t oq_file_crc32(uint32_t crc, const char *path);

/* The first offset from `offset` on that is a multiple of `alignment`. */
static inline size_t oq_align_offset(size_t offset, size_t alignment) {
    return (offset + alignment - 1) / alignment * alignment;
}

/* Writes all of `data` at `offset`. `path` is for the message. */
oq_status oq_write_at(int fd, const void *data, size_t size, uint64_t offset, const char *path, oq_error *err);

/* Fails if the file ends early. */
oq_status oq_read_at(int fd, void *data, size_t size, uint64_t offset, const char *path, oq_error *err);

/* Flushes to the disk and closes, also on failure. */
oq_status oq_close_written(int fd, const char *path, oq_error *err);

oq_status oq_write_file(const char *path, const void *data, size_t size, oq_error *err);

/* Makes renames last through a power cut, where the filesystem offers that. */
void oq_flush_directory(const char *path);

/* Puts a draft in the place of `path` if it was `written` well and no input has changed, and otherwise removes it. */
oq_status oq_finish_draft(const char *directory, const char *draft, const char *path, oq_status written, oq_error *err);

/* The old file stays until the new one is whole and on the disk. */
oq_status oq_replace_file(const char *directory, const char *name, const void *data, size_t size, oq_error *err);

/* Copies contents, never a link. */
oq_status oq_copy_file(const char *from, const char *to, oq_error *err);

/* Like mkdir -p. */
oq_status oq_make_directories(const char *path, oq_error *err);

#endif
