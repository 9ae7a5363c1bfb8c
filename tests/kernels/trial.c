#include "tests/kernels/trial.h"

#include <stdio.h>

#include "tests/kernels/reference.h"

#define POISON 0xff /* NaN in every float type */
#define MARGIN ((size_t)64)

size_t pick(trial *t, size_t choices) {
    t->random_state = t->random_state * 6364136223846793005U + 1442695040888963407U;
    return (size_t)((t->random_state >> 32) * choices >> 32);
}

bool flip(trial *t) {
    return pick(t, 2) == 1;
}

float uniform(trial *t, float low, float high) {
    return low + (high - low) * (float)pick(t, 1 << 24) * 0x1p-24F;
}

void *host_zeros(trial *t, size_t bytes) {
    void *block = calloc(bytes ? bytes : 1, 1);
    require(block && t->host_block_count < OQ_COUNT(t->host_blocks));
    return t->host_blocks[t->host_block_count++] = block;
}

float *between(trial *t, size_t count, float low, float high) {
    float *values = host_zeros(t, count * sizeof(float));
    for (size_t i = 0; i < count; i++)
        values[i] = uniform(t, low, high);
    return values;
}

float *noise(trial *t, size_t count, float deviation) {
    float *values = host_zeros(t, count * sizeof(float));
    for (size_t i = 0; i < count; i++)
        for (int term = 0; term < 3; term++)
            values[i] += uniform(t, -deviation, deviation);
    return values;
}

uint32_t *shuffled(trial *t, size_t count) {
    uint32_t *order = host_zeros(t, count * sizeof *order);
    for (size_t i = 0; i < count; i++) {
        size_t other = pick(t, i + 1);
        order[i] = order[other];
        order[other] = (uint32_t)i;
    }
    return order;
}

void make_awkward(trial *t, float *w, size_t count, float size) {
    size_t kind = pick(t, 14);
    for (size_t i = 0; i < count; i++)
        switch (kind) {
        case 0:
            w[i] = 0;
            break;
        case 1:
            w[i] = w[0];
            break;
        case 2:
            w[i] = fabsf(w[i]);
            break;
        case 3:
            w[i] = -fabsf(w[i]);
            break;
        case 4: /* many tie for each extreme, and the extremes tie in magnitude */
            w[i] = fminf(fmaxf(w[i], -size), size);
            break;
        case 5: /* many lie halfway between two codes */
            w[i] = rintf(2 * w[i] / size) * size / 2;
            break;
        default:
            return;
        }
}

void trial_begin(trial *t, oq_device *device, oq_float_type operand_type, size_t variant) {
    *t = (trial){.device = device, .ops = device->ops, .operand_type = operand_type, .variant = variant};
    t->random_state = (variant + 1) * 0x9e3779b97f4a7c15U;
    t->misaligned = pick(t, 3) == 0;
}

void trial_end(trial *t) {
    for (size_t i = 0; i < t->array_count; i++)
        t->ops->release(t->device, OQ_DEVICE_MEMORY, t->arrays[i].allocation);
    for (size_t i = 0; i < t->host_block_count; i++)
        free(t->host_blocks[i]);
}

void describe(trial *t, const char *format, ...) {
    va_list args;
    va_start(args, format);
    vsnprintf(t->shape, sizeof t->shape, format, args);
    va_end(args);
}

static unsigned char *poisoned(size_t bytes) {
    unsigned char *block = malloc(bytes ? bytes : 1);
    require(block);
    return memset(block, POISON, bytes);
}

void reserve(trial *t, oq_extents extents) {
    oq_error err;
    t->device->workspace_size = 0;
    assert_ok(oq_device_reserve(t->device, &extents, &err));
    unsigned char *poison = poisoned(t->device->workspace_size);
    t->ops->upload(t->device, t->device->workspace, poison, t->device->workspace_size);
    free(poison);
}

static oq_float_type type_on(const trial *t, storage stored_as) {
    return stored_as == AS_OPERAND ? t->device->compute_type : (oq_float_type)stored_as;
}

static size_t element_size(const trial *t, storage stored_as) {
    return stored_as == AS_BYTES ? 1 : oq_float_size(type_on(t, stored_as));
}

static void *place(trial *t, trial_array array, const void *values, size_t margin) {
    size_t size = element_size(t, array.stored_as), shift = t->misaligned ? pick(t, 4) : 0;
    array.lead = margin + shift * (array.stored_as == AS_BYTES ? 4 : size);
    array.bytes = array.lead + array.count * size + margin;
    unsigned char *image = poisoned(array.bytes);
    if (values && array.stored_as == AS_BYTES)
        memcpy(image + array.lead, values, array.count);
    for (size_t i = 0; values && array.stored_as != AS_BYTES && i < array.count; i++) {
        float value = ((const float *)values)[i];
        oq_store_float(image + array.lead, type_on(t, array.stored_as), i,
                       array.stored_as == AS_OPERAND ? oq_round_to(t->operand_type, value) : value);
    }
    oq_error err;
    void *allocation;
    assert_ok(t->ops->allocate(t->device, OQ_DEVICE_MEMORY, array.bytes, &allocation, &err));
    t->ops->upload(t->device, allocation, image, array.bytes);
    free(image);
    require(t->array_count < OQ_COUNT(t->arrays));
    array.allocation = allocation;
    t->arrays[t->array_count++] = array;
    return array.allocation + array.lead;
}

/* An input has no margins, so that a memory checker sees a read past its end. */
void *input(trial *t, const char *name, storage stored_as, const void *values, size_t count) {
    return place(t, (trial_array){.name = name, .stored_as = stored_as, .count = count}, values, 0);
}

void *output(trial *t, const char *name, storage stored_as, const void *values, size_t count, tolerance allowed) {
    return place(t, (trial_array){.name = name, .stored_as = stored_as, .count = count, .allowed = allowed}, values,
                 MARGIN);
}

double rounding_error(oq_float_type type) {
    return type == OQ_F32 ? 0x1p-24 : type == OQ_F16 ? 0x1p-11 : 0x1p-8;
}

tolerance for_sum(size_t terms, double size) {
    return (tolerance){size * 0x1p-24 * (32 * sqrt((double)terms) + 2 * (double)terms), 0x1p-20};
}

static unsigned char *fetch(const trial *t, const trial_array *array) {
    oq_error err;
    unsigned char *image = poisoned(array->bytes);
    assert_ok(t->ops->download(t->device, image, array->allocation, array->bytes, &err));
    size_t end = array->lead + array->count * element_size(t, array->stored_as);
    for (size_t i = 0; i < array->bytes; i++)
        if ((i < array->lead || i >= end) && image[i] != POISON)
            stop_test("variant %zu (%s): a write landed outside %s", t->variant, t->shape, array->name);
    return image;
}

static double element(const trial *t, const trial_array *array, const unsigned char *image, size_t i) {
    if (array->stored_as == AS_BYTES)
        return image[array->lead + i];
    return oq_load_float(image + array->lead, type_on(t, array->stored_as), i);
}

static bool matches(const trial *t, const trial_array *array, double got, double wanted) {
    oq_float_type type = array->stored_as == AS_OPERAND ? t->operand_type : OQ_F32;
    if (array->allowed.absolute == 0 && array->allowed.relative == 0)
        return got == reference_round(type, wanted);
    double subnormal_spacing = type == OQ_F16 ? 0x1p-24 : 0;
    return fabs(got - wanted) <= array->allowed.absolute + subnormal_spacing +
                                     (array->allowed.relative + rounding_error(type)) * fabs(wanted);
}

void trial_compare(const trial *actual, const trial *expected) {
    require(actual->array_count > 0 && actual->array_count == expected->array_count);
    for (size_t a = 0; a < actual->array_count; a++) {
        const trial_array *array = &actual->arrays[a], *model = &expected->arrays[a];
        unsigned char *image = fetch(actual, array), *model_image = fetch(expected, model);
        for (size_t i = 0; i < array->count; i++) {
            double got = element(actual, array, image, i), wanted = element(expected, model, model_image, i);
            if (!matches(actual, array, got, wanted))
                stop_test("variant %zu (%s): %s[%zu] is %.9g, not %.9g (allowed: %.3g + %.3g relative)",
                          actual->variant, actual->shape, array->name, i, got, wanted, array->allowed.absolute,
                          array->allowed.relative);
        }
        free(image);
        free(model_image);
    }
}
