/* Small files in the forms that torch.save writes, around any pickle. tests/python checks real ones. */
#ifndef OQ_TESTS_TORCH_SAMPLES_H
#define OQ_TESTS_TORCH_SAMPLES_H

#include <stddef.h>
#include <stdint.h>

typedef struct {
    uint8_t data[2048];
    size_t size;
} sample;

#define SAMPLE(literal) ((sample){literal, sizeof(literal) - 1})

typedef enum { FORM_LEGACY, FORM_ZIP, FORM_ZIP64, FORMS } sample_form;

/* The file has one storage, "0", of 24 shorts that count from 0. A zip has no checksums, so that changes to its pickle
 * reach the interpreter. */
sample sample_file(sample_form form, sample pickle);

/* Pieces of pickles. Numbers are one byte each, written in octal. */
#define STORAGE_OF(type, key, count) "(U\7storagectorch\n" type "Storage\nU\1" key "U\3cpuK" count "tQ"
#define STORAGE STORAGE_OF("Short", "0", "\30")
#define VIEW_OF(storage, offset, sizes, strides)                                                                       \
    "ctorch._utils\n_rebuild_tensor_v2\n(" storage offset "(" sizes "t(" strides "t\x89}tR"
#define VIEW(offset, sizes, strides) VIEW_OF(STORAGE, offset, sizes, strides)

#endif
