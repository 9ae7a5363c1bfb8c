#include "lib/io/zip.h"

#include <stdlib.h>
#include <string.h>

#include "lib/io/bounds.h"

/* The records of PKWARE's APPNOTE.TXT, section 4.3: their signatures, and the lengths of their fixed parts. */
#define LOCAL_HEADER "PK\3\4"
#define CENTRAL_HEADER "PK\1\2"
#define END "PK\5\6"
#define END64 "PK\6\6"
#define END64_LOCATOR "PK\6\7"
enum { LOCAL_BYTES = 30, CENTRAL_BYTES = 46, END_BYTES = 22, END64_BYTES = 56, LOCATOR_BYTES = 20 };

enum { ZIP64_FIELD = 1, ENCRYPTED_FLAG = 1, STORED = 0 };

static uint64_t number(const uint8_t *at, size_t bytes) {
    uint64_t value = 0;
    memcpy(&value, at, bytes);
    return value;
}

static bool holds(const oq_mapped_file *file, uint64_t offset, uint64_t length) {
    return offset <= file->size && length <= file->size - offset;
}

/* NULL unless such a record lies there. */
static const uint8_t *record_at(const oq_mapped_file *file, uint64_t offset, const char *signature, size_t length) {
    return holds(file, offset, length) && memcmp(file->data + offset, signature, 4) == 0 ? file->data + offset : NULL;
}

bool oq_is_zip(const oq_mapped_file *file) {
    return record_at(file, 0, LOCAL_HEADER, 4) != NULL;
}

static oq_status damaged(const char *path, oq_error *err) {
    return OQ_FAIL(err, OQ_ERR_INPUT, "%s is damaged: its zip directory does not fit its contents; download it again",
                   path);
}

static oq_status find_directory(const oq_mapped_file *file, const char *path, uint64_t *offset, uint64_t *count,
                                oq_error *err) {
    const uint8_t *end = NULL;
    for (size_t comment = 0; !end && comment <= UINT16_MAX && END_BYTES + comment <= file->size; comment++)
        end = record_at(file, file->size - END_BYTES - comment, END, END_BYTES);
    if (!end)
        return OQ_FAIL(err, OQ_ERR_INPUT, "%s is truncated: it ends before its zip directory does; download it again",
                       path);
    size_t end_offset = (size_t)(end - file->data);
    const uint8_t *locator =
        end_offset < LOCATOR_BYTES ? NULL : record_at(file, end_offset - LOCATOR_BYTES, END64_LOCATOR, LOCATOR_BYTES);
    const uint8_t *end64 = locator ? record_at(file, number(locator + 8, 8), END64, END64_BYTES) : NULL;
    *count = end64 ? number(end64 + 32, 8) : number(end + 10, 2);
    *offset = end64 ? number(end64 + 48, 8) : number(end + 16, 4);
    if (!*count || !holds(file, *offset, 0) || *count > (file->size - *offset) / CENTRAL_BYTES)
        return damaged(path, err);
    if (*count > OQ_MOST_TENSORS)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "%s has %zu zip entries, and omniq reads at most %d", path,
                       (size_t)*count, OQ_MOST_TENSORS);
    return OQ_OK;
}

typedef struct {
    uint64_t size, stored_size, header_offset;
} extent;

/* Those numbers that are too large for the header are in an extra field, in this order. */
static void read_zip64_field(const uint8_t *extra, size_t length, extent *e) {
    uint64_t *const numbers[] = {&e->size, &e->stored_size, &e->header_offset};
    for (size_t at = 0; at + 4 <= length; at += 4 + number(extra + at + 2, 2)) {
        size_t next = at + 4, end = next + number(extra + at + 2, 2);
        if (number(extra + at, 2) != ZIP64_FIELD || end > length)
            continue;
        for (size_t i = 0; i < OQ_COUNT(numbers) && next + 8 <= end; i++)
            if (*numbers[i] == UINT32_MAX) {
                *numbers[i] = number(extra + next, 8);
                next += 8;
            }
        return;
    }
}

/* Sizes come from the central header, since a writer that streams leaves them out of the local one. */
static oq_status read_entry(const oq_mapped_file *file, const char *path, uint64_t *offset, oq_zip_entry *entry,
                            oq_error *err) {
    const uint8_t *header = record_at(file, *offset, CENTRAL_HEADER, CENTRAL_BYTES);
    if (!header)
        return damaged(path, err);
    size_t name_length = number(header + 28, 2), extra_length = number(header + 30, 2);
    size_t header_length = CENTRAL_BYTES + name_length + extra_length + number(header + 32, 2);
    if (!holds(file, *offset, header_length))
        return damaged(path, err);
    *offset += header_length;
    bool encrypted = number(header + 8, 2) & ENCRYPTED_FLAG;
    if (encrypted || number(header + 10, 2) != STORED)
        return OQ_FAIL(
            err, OQ_ERR_UNSUPPORTED,
            "%s is %s zip archive, which cannot be read in place; unzip it and pack it again with `zip -0 -r`", path,
            encrypted ? "an encrypted" : "a compressed");
    const uint8_t *name = header + CENTRAL_BYTES;
    extent e = {number(header + 24, 4), number(header + 20, 4), number(header + 42, 4)};
    read_zip64_field(name + name_length, extra_length, &e);
    const uint8_t *local = record_at(file, e.header_offset, LOCAL_HEADER, LOCAL_BYTES + name_length);
    if (!local || number(local + 26, 2) != name_length || memcmp(local + LOCAL_BYTES, name, name_length) != 0)
        return damaged(path, err);
    uint64_t start = e.header_offset + LOCAL_BYTES + name_length + number(local + 28, 2);
    if (e.size != e.stored_size || !holds(file, start, e.size))
        return damaged(path, err);
    *entry =
        (oq_zip_entry){(const char *)name, name_length, file->data + start, e.size, (uint32_t)number(header + 16, 4)};
    return OQ_OK;
}

oq_status oq_zip_list(const oq_mapped_file *file, const char *path, oq_zip_entry **entries, size_t *count,
                      oq_error *err) {
    uint64_t offset, listed;
    *entries = NULL;
    OQ_TRY(find_directory(file, path, &offset, &listed, err));
    *entries = calloc(listed, sizeof **entries);
    if (!*entries)
        return OQ_NO_MEMORY(err);
    for (*count = 0; *count < listed; ++*count)
        OQ_TRY(read_entry(file, path, &offset, &(*entries)[*count], err));
    return OQ_OK;
}
