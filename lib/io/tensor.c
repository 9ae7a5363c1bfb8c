#include "lib/io/tensor.h"

#include <stdio.h>

#include "lib/io/files.h"
#include "lib/status.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "Tensors are used as they lie in the file, which needs a little-endian processor."
#endif

#define CHUNK ((size_t)1 << 16)

size_t oq_shape_count(oq_shape shape) {
    size_t count = 1;
    for (size_t i = 0; i < shape.rank; i++)
        count *= shape.sizes[i];
    return count;
}

size_t oq_shape_columns(oq_shape shape) {
    return shape.rank ? shape.sizes[shape.rank - 1] : 1;
}

bool oq_shape_equal(oq_shape a, oq_shape b) {
    return a.rank == b.rank && memcmp(a.sizes, b.sizes, a.rank * sizeof(size_t)) == 0;
}

oq_shape_text oq_shape_format(oq_shape shape) {
    oq_shape_text result = {"["};
    size_t length = 1;
    for (size_t i = 0; i < shape.rank; i++)
        length +=
            (size_t)snprintf(result.text + length, sizeof result.text - length, i ? ", %zu" : "%zu", shape.sizes[i]);
    result.text[length] = ']';
    return result;
}

/* The gaps are types that ggml has withdrawn. */
static const oq_ggml_type ggml_types[] = {
    {"F32", 0, 1, 4},         {"F16", 1, 1, 2},         {"Q4_0", 2, 32, 18},      {"Q4_1", 3, 32, 20},
    {"Q5_0", 6, 32, 22},      {"Q5_1", 7, 32, 24},      {"Q8_0", 8, 32, 34},      {"Q8_1", 9, 32, 36},
    {"Q2_K", 10, 256, 84},    {"Q3_K", 11, 256, 110},   {"Q4_K", 12, 256, 144},   {"Q5_K", 13, 256, 176},
    {"Q6_K", 14, 256, 210},   {"Q8_K", 15, 256, 292},   {"IQ2_XXS", 16, 256, 66}, {"IQ2_XS", 17, 256, 74},
    {"IQ3_XXS", 18, 256, 98}, {"IQ1_S", 19, 256, 50},   {"IQ4_NL", 20, 32, 18},   {"IQ3_S", 21, 256, 110},
    {"IQ2_S", 22, 256, 82},   {"IQ4_XS", 23, 256, 136}, {"I8", 24, 1, 1},         {"I16", 25, 1, 2},
    {"I32", 26, 1, 4},        {"I64", 27, 1, 8},        {"F64", 28, 1, 8},        {"IQ1_M", 29, 256, 56},
    {"BF16", 30, 1, 2},       {"TQ1_0", 34, 256, 54},   {"TQ2_0", 35, 256, 66},   {"MXFP4", 39, 32, 17},
    {"NVFP4", 40, 64, 36},    {"Q1_0", 41, 128, 18},
};

const oq_ggml_type *oq_ggml_type_named(const char *name) {
    for (size_t i = 0; i < OQ_COUNT(ggml_types); i++)
        if (strcmp(name, ggml_types[i].name) == 0)
            return &ggml_types[i];
    return NULL;
}

const oq_ggml_type *oq_ggml_type_numbered(uint32_t id) {
    for (size_t i = 0; i < OQ_COUNT(ggml_types); i++)
        if (ggml_types[i].id == id)
            return &ggml_types[i];
    return NULL;
}

size_t oq_dtype_bits(const char *dtype) {
    static const struct {
        const char *name;
        size_t bits;
    } types[] = {{"F32", 32}, {"F16", 16}, {"BF16", 16}, {"F64", 64}, {"C64", 64},
                 {"I64", 64}, {"U64", 64}, {"I32", 32},  {"U32", 32}, {"I16", 16},
                 {"U16", 16}, {"I8", 8},   {"U8", 8},    {"BOOL", 8}, {"F4", 4}};
    for (size_t i = 0; i < OQ_COUNT(types); i++)
        if (strcmp(dtype, types[i].name) == 0)
            return types[i].bits;
    return strncmp(dtype, "F8_", 3) == 0 ? 8 : strncmp(dtype, "F6_", 3) == 0 ? 6 : 0;
}

size_t oq_row_bytes(const char *dtype, size_t columns) {
    const oq_ggml_type *type = oq_ggml_type_named(dtype);
    if (!type)
        return columns * oq_dtype_bits(dtype) / 8;
    return columns % type->block_elements ? 0 : columns / type->block_elements * type->block_bytes;
}

const char *oq_dtype_name(oq_float_type type) {
    static const char *const names[] = {[OQ_F32] = "F32", [OQ_F16] = "F16", [OQ_BF16] = "BF16"};
    return names[type];
}

bool oq_dtype_is_float(const char *dtype, oq_float_type *type) {
    *type = strcmp(dtype, "F16") == 0 ? OQ_F16 : strcmp(dtype, "BF16") == 0 ? OQ_BF16 : OQ_F32;
    return strcmp(dtype, oq_dtype_name(*type)) == 0;
}

oq_float_type oq_tensor_type(const oq_tensor *tensor) {
    oq_float_type type;
    oq_dtype_is_float(tensor->dtype, &type);
    return type;
}

bool oq_same_tensor(const oq_tensor *a, const oq_tensor *b) {
    const size_t chunk = (size_t)1 << 22; /* pages are let go on the way, since these can be gigabytes */
    bool same = strcmp(a->dtype, b->dtype) == 0 && oq_shape_equal(a->shape, b->shape);
    for (size_t done = 0; same && a->data != b->data && done < a->bytes; done += chunk) {
        size_t bytes = a->bytes - done < chunk ? a->bytes - done : chunk;
        same = memcmp(a->data + done, b->data + done, bytes) == 0;
        oq_release_pages(a->data + done, bytes);
        oq_release_pages(b->data + done, bytes);
    }
    return same;
}

/* Branch-free, so that it is vectorised: every weight of a model passes through here. */
static bool any_non_finite(const uint8_t *data, oq_float_type type, size_t count) {
    unsigned found = 0;
    if (type == OQ_F32) {
        for (size_t i = 0; i < count; i++)
            found |= (oq_float_bits(oq_load_float(data, OQ_F32, i)) & 0x7f800000U) == 0x7f800000U;
        return found;
    }
    uint16_t exponent = type == OQ_F16 ? 0x7c00 : 0x7f80;
    for (size_t i = 0; i < count; i++) {
        uint16_t half;
        memcpy(&half, data + 2 * i, sizeof half);
        found |= (half & exponent) == exponent;
    }
    return found;
}

size_t oq_tensor_first_non_finite(const oq_tensor *tensor) {
    oq_float_type type = oq_tensor_type(tensor);
    size_t count = oq_shape_count(tensor->shape), first = count;
#pragma omp parallel for schedule(static) reduction(min : first) if (count > CHUNK)
    for (size_t start = 0; start < count; start += CHUNK)
        if (start < first && any_non_finite(tensor->data + start * oq_float_size(type), type,
                                            count - start < CHUNK ? count - start : CHUNK))
            first = start;
    while (first < count && isfinite(oq_load_float(tensor->data, type, first)))
        first++;
    return first;
}

void oq_convert_floats(void *to, oq_float_type to_type, const void *from, oq_float_type from_type, size_t count) {
    if (to_type == from_type) {
        memcpy(to, from, count * oq_float_size(to_type));
        return;
    }
#pragma omp parallel for schedule(static) if (count > CHUNK)
    for (size_t i = 0; i < count; i++)
        oq_store_float(to, to_type, i, oq_load_float(from, from_type, i));
}

void oq_transpose_floats(void *to, oq_float_type to_type, const void *from, oq_float_type from_type, size_t rows,
                         size_t columns) {
    const size_t strip = 16; /* a strip of columns is one cache line of each row */
#pragma omp parallel for schedule(static) if (rows * columns > CHUNK)
    for (size_t start = 0; start < columns; start += strip)
        for (size_t row = 0; row < rows; row++)
            for (size_t column = start; column < columns && column < start + strip; column++)
                oq_store_float(to, to_type, column * rows + row,
                               oq_load_float(from, from_type, row * columns + column));
}
