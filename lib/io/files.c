#include "lib/io/files.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include "lib/io/bounds.h"

static bool is_lfs_pointer(const oq_mapped_file *file) {
    static const char start[] = "version https://git-lfs";
    return file->size >= sizeof start && file->size < 1024 && memcmp(file->data, start, sizeof start - 1) == 0;
}

static oq_status map_descriptor(int fd, const char *path, oq_mapped_file *file, oq_error *err) {
    struct stat info;
    if (TEMP_FAILURE_RETRY(fstat(fd, &info)) != 0)
        return OQ_FAIL(err, OQ_ERR_INPUT, "cannot read %s: %s", path, strerror(errno));
    if (!S_ISREG(info.st_mode))
        return OQ_FAIL(err, OQ_ERR_INPUT, "%s is %s; a regular file is needed", path,
                       S_ISDIR(info.st_mode) ? "a directory" : "a pipe or a device");
    void *data = info.st_size ? mmap(NULL, (size_t)info.st_size, PROT_READ, MAP_PRIVATE, fd, 0) : NULL;
    if (data == MAP_FAILED)
        return OQ_FAIL(err, OQ_ERR_IO, "cannot map %s: %s", path, strerror(errno));
    *file = (oq_mapped_file){data, (size_t)info.st_size};
    return oq_inputs_add_mapped(&info, path, file, err);
}

oq_status oq_map_file(const char *path, oq_mapped_file *file, oq_error *err) {
    *file = (oq_mapped_file){0};
    int fd = oq_open(path, O_RDONLY | O_NONBLOCK); /* opening a pipe must not wait for a writer */
    if (fd < 0)
        return OQ_FAIL(err, OQ_ERR_INPUT, "cannot open %s: %s", path, strerror(errno));
    oq_status status = map_descriptor(fd, path, file, err);
    close(fd);
    if (status == OQ_OK && is_lfs_pointer(file))
        status =
            OQ_FAIL(err, OQ_ERR_INPUT, "%s is a Git LFS pointer, not the file itself; run `git lfs pull` there", path);
    if (status != OQ_OK)
        oq_unmap_file(file);
    return status;
}

oq_status oq_map_description(const char *path, oq_mapped_file *file, oq_error *err) {
    OQ_TRY(oq_map_file(path, file, err));
    size_t size = file->size;
    if (size <= OQ_MOST_HEADER_BYTES)
        return OQ_OK;
    oq_unmap_file(file);
    return OQ_FAIL(err, OQ_ERR_INPUT,
                   "%s has %zu bytes, and omniq reads at most %d of such a file; check that it is the right one", path,
                   size, OQ_MOST_HEADER_BYTES);
}

/* /tmp is often held in memory, and /var/tmp on a disk. */
static const char *temporary_directory(void) {
    const char *chosen = getenv("TMPDIR");
    return chosen && *chosen ? chosen : access("/var/tmp", W_OK) == 0 ? "/var/tmp" : "/tmp";
}

oq_status oq_open_scratch(const char *directory, uint64_t bytes, int *fd, oq_error *err) {
    const char *place = directory ? directory : temporary_directory();
    oq_path path;
    do {
        OQ_TRY(oq_path_join(&path, place, "omniq-XXXXXX", err));
        *fd = mkostemp(path.text, O_CLOEXEC);
    } while (*fd < 0 && errno == EINTR);
    int reason = *fd >= 0 && unlink(path.text) == 0 ? EINTR : errno;
    while (reason == EINTR) /* without the reservation, a full disk would be a SIGBUS in a mapping */
        reason = bytes ? posix_fallocate(*fd, 0, (off_t)bytes) : 0;
    if (!reason)
        return OQ_OK;
    if (*fd >= 0)
        close(*fd);
    return OQ_FAIL(err, OQ_ERR_IO, "cannot make a temporary file of %.1f MB in %s: %s%s", (double)bytes / 1e6, place,
                   strerror(reason), directory ? "" : "; TMPDIR chooses the place");
}

oq_status oq_map_scratch(const char *directory, size_t bytes, oq_mapped_file *file, oq_error *err) {
    int fd;
    *file = (oq_mapped_file){0};
    if (!bytes)
        return OQ_OK;
    OQ_TRY(oq_open_scratch(directory, bytes, &fd, err));
    void *data = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    int reason = errno;
    close(fd);
    if (data == MAP_FAILED)
        return OQ_FAIL(err, OQ_ERR_IO, "cannot map a temporary file: %s", strerror(reason));
    *file = (oq_mapped_file){data, bytes};
    oq_status status = oq_inputs_add_mapped(NULL, "a temporary file", file, err);
    if (status != OQ_OK)
        oq_unmap_file(file);
    return status;
}

void oq_unmap_file(oq_mapped_file *file) {
    if (file->data) {
        oq_inputs_forget_mapping(file);
        munmap((void *)file->data, file->size);
    }
    *file = (oq_mapped_file){0};
}

/* Reading one page makes the system map its neighbours too, up to all that share its page table. They go with it, or
 * every tensor would leave behind some of those that were released before it. */
void oq_release_pages(const void *data, size_t size) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE), table_span = page / sizeof(void *) * page;
    oq_mapped_file whole = oq_inputs_mapping_at(data);
    uintptr_t at = (uintptr_t)data, first = at - at % page, end = at + size, base = (uintptr_t)whole.data;
    if (whole.data) {
        first = at - at % table_span > base ? at - at % table_span : base;
        end =
            oq_align_offset(end, table_span) < base + whole.size ? oq_align_offset(end, table_span) : base + whole.size;
    }
    if (size)
        madvise((char *)data - (at - first), end - first, MADV_DONTNEED);
}

uint32_t oq_file_crc32(uint32_t crc, const char *path) {
    const size_t most = (size_t)16 << 20;
    oq_mapped_file file = {0};
    oq_error missing;
    if (oq_map_file(path, &file, &missing) != OQ_OK)
        return ~crc;
    for (size_t done = 0; done < file.size; done += most) {
        size_t part = file.size - done < most ? file.size - done : most;
        crc = (uint32_t)crc32_z(crc, file.data + done, part);
        oq_release_pages(file.data + done, part);
    }
    oq_unmap_file(&file);
    return crc;
}

oq_status oq_write_at(int fd, const void *data, size_t size, uint64_t offset, const char *path, oq_error *err) {
    for (size_t done = 0; done < size;) {
        ssize_t written = pwrite(fd, (const char *)data + done, size - done, (off_t)(offset + done));
        if (written < 0 && errno != EINTR)
            return OQ_FAIL(err, OQ_ERR_IO, "cannot write %s: %s", path, strerror(errno));
        done += written > 0 ? (size_t)written : 0;
    }
    return OQ_OK;
}

oq_status oq_read_at(int fd, void *data, size_t size, uint64_t offset, const char *path, oq_error *err) {
    for (size_t done = 0; done < size;) {
        ssize_t count = pread(fd, (char *)data + done, size - done, (off_t)(offset + done));
        if (count == 0 || (count < 0 && errno != EINTR))
            return OQ_FAIL(err, OQ_ERR_IO, "cannot read %s: %s", path, count ? strerror(errno) : "it ends early");
        done += count > 0 ? (size_t)count : 0;
    }
    return OQ_OK;
}

oq_status oq_close_written(int fd, const char *path, oq_error *err) {
    int reason = TEMP_FAILURE_RETRY(fsync(fd)) == 0 ? 0 : errno;
    if (close(fd) != 0 && !reason && errno != EINTR) /* it is closed all the same, and the data is on the disk */
        reason = errno;
    return reason ? OQ_FAIL(err, OQ_ERR_IO, "cannot write %s: %s", path, strerror(reason)) : OQ_OK;
}

oq_status oq_write_file(const char *path, const void *data, size_t size, oq_error *err) {
    int fd = oq_open(path, O_WRONLY | O_CREAT | O_TRUNC);
    if (fd < 0)
        return OQ_FAIL(err, OQ_ERR_IO, "cannot create %s: %s", path, strerror(errno));
    oq_status status = oq_write_at(fd, data, size, 0, path, err);
    if (status == OQ_OK)
        return oq_close_written(fd, path, err);
    close(fd);
    return status;
}

void oq_flush_directory(const char *path) {
    int fd = oq_open(path, O_RDONLY | O_DIRECTORY);
    if (fd >= 0) {
        TEMP_FAILURE_RETRY(fsync(fd));
        close(fd);
    }
}

oq_status oq_finish_draft(const char *directory, const char *draft, const char *path, oq_status written,
                          oq_error *err) {
    oq_status status = written == OQ_OK ? oq_inputs_check(err) : written;
    if (status == OQ_OK && rename(draft, path) != 0)
        status = OQ_FAIL(err, OQ_ERR_IO, "cannot write %s: %s", path, strerror(errno));
    if (status != OQ_OK)
        unlink(draft);
    oq_flush_directory(directory);
    return status;
}

oq_status oq_replace_file(const char *directory, const char *name, const void *data, size_t size, oq_error *err) {
    oq_path draft, path;
    OQ_TRY(oq_path_format(&draft, err, "%s/.%s.draft", directory, name));
    OQ_TRY(oq_path_join(&path, directory, name, err));
    return oq_finish_draft(directory, draft.text, path.text, oq_write_file(draft.text, data, size, err), err);
}

oq_status oq_copy_file(const char *from, const char *to, oq_error *err) {
    oq_mapped_file source;
    OQ_TRY(oq_map_file(from, &source, err));
    oq_status status = oq_write_file(to, source.data, source.size, err);
    oq_unmap_file(&source);
    return status;
}

oq_status oq_make_directories(const char *path, oq_error *err) {
    oq_path prefix;
    for (size_t end = strspn(path, "/"); path[end]; end += strspn(path + end, "/")) {
        end += strcspn(path + end, "/");
        OQ_TRY(oq_path_format(&prefix, err, "%.*s", (int)end, path));
        if (mkdir(prefix.text, 0777) == 0)
            continue;
        int reason = errno;
        if (!oq_is_directory(prefix.text))
            return OQ_FAIL(err, OQ_ERR_IO, "cannot create the directory %s: %s", prefix.text, strerror(reason));
    }
    return OQ_OK;
}
