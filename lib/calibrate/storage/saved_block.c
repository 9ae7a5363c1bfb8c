#include "lib/calibrate/storage/saved_block.h"

#include <errno.h>
#include <fcntl.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#include <zlib.h>

#include "kernels/sizes.h"

#define MAGIC "OMNIQBLK"

/* Then come the record, and the result as JSON. */
typedef struct {
    char magic[8];
    uint32_t version;
    uint32_t record_crc32;
    oq_block_origin origin;
    uint32_t result_crc32, unused;
} header;

static uint32_t crc32_of(const void *data, size_t size) {
    return (uint32_t)crc32_z(0, data, size);
}

oq_status oq_saved_block_path(oq_path *path, const char *directory, size_t index, oq_error *err) {
    return oq_path_format(path, err, "%s/block-%zu", directory, index);
}

static oq_status write_parts(int fd, const char *name, header *head, const void *record, const char *result,
                             oq_error *err) {
    size_t bytes = head->origin.record_bytes;
    head->record_crc32 = crc32_of(record, bytes);
    head->result_crc32 = crc32_of(result, strlen(result));
    OQ_TRY(oq_write_at(fd, head, sizeof *head, 0, name, err));
    OQ_TRY(oq_write_at(fd, record, bytes, sizeof *head, name, err));
    OQ_TRY(oq_write_at(fd, result, strlen(result), sizeof *head + bytes, name, err));
    return TEMP_FAILURE_RETRY(fsync(fd)) == 0 ? OQ_OK
                                              : OQ_FAIL(err, OQ_ERR_IO, "cannot write %s: %s", name, strerror(errno));
}

static oq_status open_file(const char *path, int flags, int *fd, oq_error *err) {
    *fd = oq_open(path, flags);
    return *fd >= 0 ? OQ_OK : OQ_FAIL(err, OQ_ERR_IO, "cannot open %s: %s", path, strerror(errno));
}

oq_status oq_save_block(const char *directory, oq_block_origin origin, const void *record, const json_t *result,
                        uint32_t *crc32, oq_error *err) {
    header head = {.magic = MAGIC, .version = OQ_PROGRESS_VERSION, .origin = origin};
    oq_path path, draft;
    int fd;
    OQ_TRY(oq_saved_block_path(&path, directory, origin.index, err));
    OQ_TRY(oq_path_join(&draft, directory, "draft", err));
    OQ_TRY(open_file(draft.text, O_WRONLY | O_CREAT | O_TRUNC, &fd, err));
    char *text = json_dumps(result, JSON_COMPACT);
    oq_status status = text ? write_parts(fd, draft.text, &head, record, text, err) : OQ_NO_MEMORY(err);
    free(text);
    close(fd);
    *crc32 = head.record_crc32;
    return oq_finish_draft(directory, draft.text, path.text, status, err);
}

oq_status oq_set_saved_identity(const char *directory, size_t index, uint32_t identity, oq_error *err) {
    oq_path path;
    int fd;
    OQ_TRY(oq_saved_block_path(&path, directory, index, err));
    OQ_TRY(open_file(path.text, O_WRONLY, &fd, err));
    oq_status status = oq_write_at(fd, &identity, sizeof identity, offsetof(header, origin.identity), path.text, err);
    if (status == OQ_OK)
        return oq_close_written(fd, path.text, err);
    close(fd);
    return status;
}

oq_block_state oq_examine_saved_block(const uint8_t *file, size_t size, oq_block_origin expected, json_t **result,
                                      uint32_t *crc32) {
    header head;
    if (size < sizeof head)
        return OQ_BLOCK_DAMAGED;
    memcpy(&head, file, sizeof head);
    if (memcmp(head.magic, MAGIC, sizeof head.magic) != 0 || head.version != OQ_PROGRESS_VERSION ||
        head.origin.record_bytes > size - sizeof head)
        return OQ_BLOCK_DAMAGED;
    if (memcmp(&head.origin, &expected, sizeof expected) != 0)
        return OQ_BLOCK_OUTDATED;
    const uint8_t *record = file + sizeof head, *text = record + head.origin.record_bytes;
    size_t length = (size_t)(file + size - text);
    if (crc32_of(record, head.origin.record_bytes) != head.record_crc32 || crc32_of(text, length) != head.result_crc32)
        return OQ_BLOCK_DAMAGED;
    *result = json_loadb((const char *)text, length, 0, NULL);
    *crc32 = head.record_crc32;
    if (json_is_object(*result))
        return OQ_BLOCK_SOUND;
    json_decref(*result);
    *result = NULL;
    return OQ_BLOCK_DAMAGED;
}

oq_block_state oq_examine_saved_file(const char *directory, oq_block_origin expected, json_t **result,
                                     uint32_t *crc32) {
    oq_path path;
    oq_error unreadable;
    oq_mapped_file file;
    *result = NULL;
    if (oq_saved_block_path(&path, directory, expected.index, &unreadable) != OQ_OK || !oq_is_file(path.text))
        return OQ_BLOCK_MISSING;
    oq_block_state state = oq_map_file(path.text, &file, &unreadable) == OQ_OK
                               ? oq_examine_saved_block(file.data, file.size, expected, result, crc32)
                               : OQ_BLOCK_DAMAGED;
    oq_unmap_file(&file);
    return state;
}

/* A GPU takes one piece while the next is read. */
static oq_status upload_record(int fd, const char *name, oq_device *device, char *record, size_t bytes, oq_error *err) {
    const size_t most = (size_t)4 << 20;
    void *piece = malloc(most);
    oq_status status = piece ? OQ_OK : OQ_NO_MEMORY(err);
    for (size_t done = 0; status == OQ_OK && done < bytes; done += most) {
        status = oq_read_at(fd, piece, smaller(most, bytes - done), sizeof(header) + done, name, err);
        device->ops->upload(device, record + done, piece, smaller(most, bytes - done));
    }
    free(piece);
    return status;
}

oq_status oq_load_saved_record(const char *directory, size_t index, oq_device *device, void *record, size_t bytes,
                               oq_error *err) {
    oq_path path;
    int fd;
    OQ_TRY(oq_saved_block_path(&path, directory, index, err));
    OQ_TRY(open_file(path.text, O_RDONLY, &fd, err));
    oq_status status = device->is_host ? oq_read_at(fd, record, bytes, sizeof(header), path.text, err)
                                       : upload_record(fd, path.text, device, record, bytes, err);
    close(fd);
    return status;
}
