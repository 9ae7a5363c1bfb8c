#include "tests/io/torch_samples.h"

#include <stdbool.h>

#include "tests/support/testing.h"

enum { ELEMENTS = 24 };

static void put(sample *to, const void *data, size_t size) {
    require(size <= sizeof to->data - to->size);
    memcpy(to->data + to->size, data, size);
    to->size += size;
}

#define PUT(to, literal) put((to), (literal), sizeof(literal) - 1)

static void put_number(sample *to, uint64_t number, size_t bytes) {
    put(to, &number, bytes);
}

/* What the local and the central header share: from the version needed to the length of the extra fields. */
static void put_description(sample *to, const char *name, uint64_t size, size_t extra_length) {
    put_number(to, 45, 6);
    put_number(to, 0, 8);
    put_number(to, size, 4);
    put_number(to, size, 4);
    put_number(to, strlen(name), 2);
    put_number(to, extra_length, 2);
}

static void put_entry(sample *file, sample *directory, bool zip64, const char *name, const sample *contents) {
    PUT(directory, "PK\1\2\0\0");
    put_description(directory, name, zip64 ? UINT32_MAX : contents->size, zip64 ? 28 : 0);
    PUT(directory, "\0\0\0\0\0\0\0\0\0\0");
    put_number(directory, zip64 ? UINT32_MAX : file->size, 4);
    put(directory, name, strlen(name));
    if (zip64) {
        PUT(directory, "\1\0\30\0");
        put_number(directory, contents->size, 8);
        put_number(directory, contents->size, 8);
        put_number(directory, file->size, 8);
    }
    PUT(file, "PK\3\4");
    put_description(file, name, 0, 5);
    put(file, name, strlen(name));
    PUT(file, "FB\1\0Z"); /* PyTorch's padding */
    put(file, contents->data, contents->size);
}

static sample zip_file(bool zip64, const sample *pickle, const sample *storage) {
    const uint64_t entries = 3;
    sample file = {0}, directory = {0};
    put_entry(&file, &directory, zip64, "m/data.pkl", pickle);
    put_entry(&file, &directory, zip64, "m/byteorder", &SAMPLE("little"));
    put_entry(&file, &directory, zip64, "m/data/0", storage);
    size_t start = file.size;
    put(&file, directory.data, directory.size);
    if (zip64) {
        PUT(&file, "PK\6\6");
        const uint64_t fields[] = {44, 45 << 16};
        put(&file, fields, sizeof fields);
        put_number(&file, 0, 4);
        const uint64_t totals[] = {entries, entries, directory.size, start};
        put(&file, totals, sizeof totals);
        PUT(&file, "PK\6\7\0\0\0\0");
        put_number(&file, start + directory.size, 8);
        put_number(&file, 1, 4);
    }
    PUT(&file, "PK\5\6\0\0\0\0");
    put_number(&file, zip64 ? UINT32_MAX : entries << 16 | entries, 4);
    put_number(&file, directory.size, 4);
    put_number(&file, zip64 ? UINT32_MAX : start, 4);
    put_number(&file, 0, 2);
    return file;
}

sample sample_file(sample_form form, sample pickle) {
    sample storage = {0};
    for (size_t i = 0; i < ELEMENTS; i++)
        put_number(&storage, i, sizeof(int16_t));
    if (form != FORM_LEGACY)
        return zip_file(form == FORM_ZIP64, &pickle, &storage);
    sample file = SAMPLE("\x80\2\x8a\12\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19."
                         "\x80\2M\xe9\3."
                         "\x80\2}U\15little_endian\x88s.");
    put(&file, pickle.data, pickle.size);
    PUT(&file, "\x80\2]U\0010a.");
    put_number(&file, ELEMENTS, 8);
    put(&file, storage.data, storage.size);
    return file;
}
