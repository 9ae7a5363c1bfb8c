/* A trial is one run of an op on one device. A case draws its shapes and values from the trial's seeded generator and
 * registers its arrays, so running it on two devices gives two lists of arrays to compare. */
#ifndef OQ_TESTS_KERNELS_TRIAL_H
#define OQ_TESTS_KERNELS_TRIAL_H

#include "kernels/device.h"
#include "tests/support/testing.h"

typedef enum { AS_F32 = OQ_F32, AS_F16 = OQ_F16, AS_BF16 = OQ_BF16, AS_OPERAND, AS_BYTES } storage;

/* An element may be off by absolute + relative * |expected|. If either is set, an operand may also be off by its own
 * rounding; if neither is, it must be the expected value correctly rounded. */
typedef struct {
    double absolute, relative;
} tolerance;

#define EXACT ((tolerance){0, 0})

typedef struct {
    const char *name;
    storage stored_as;
    size_t count, lead, bytes; /* `bytes` includes the margins; the elements start after `lead` of them */
    tolerance allowed;
    unsigned char *allocation;
} trial_array;

typedef struct {
    oq_device *device;
    const oq_backend *ops;
    oq_float_type operand_type; /* of the device under test, to which the reference's operands are rounded too */
    size_t variant;
    uint64_t random_state;
    bool misaligned;
    char shape[160];
    trial_array arrays[24];
    void *host_blocks[32];
    size_t array_count, host_block_count;
} trial;

void trial_begin(trial *t, oq_device *device, oq_float_type operand_type, size_t variant);
void trial_end(trial *t);
/* Fails the test unless every array of `actual` matches, and nothing around it was written. */
void trial_compare(const trial *actual, const trial *expected);

/* Names the shape for failure messages. */
void describe(trial *t, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Gives the device exactly the workspace that it asks for, full of NaN. */
void reserve(trial *t, oq_extents extents);

size_t pick(trial *t, size_t choices);
bool flip(trial *t);
float uniform(trial *t, float low, float high);
#define ONE_OF(t, array) ((array)[pick((t), OQ_COUNT(array))])
#define IN_TURN(t, array) ((array)[(t)->variant % OQ_COUNT(array)])

/* Host arrays, which last until trial_end. `noise` is bell-shaped and stays within 3 deviations of 0. */
void *host_zeros(trial *t, size_t bytes);
float *noise(trial *t, size_t count, float deviation);
float *between(trial *t, size_t count, float low, float high);
uint32_t *shuffled(trial *t, size_t count);
/* Makes a group of values of about this size one of the kinds that quantizers get wrong, or leaves it alone. */
void make_awkward(trial *t, float *w, size_t count, float size);

/* Device arrays. `values` are floats unless stored AS_BYTES. An output without values starts as NaN. */
void *input(trial *t, const char *name, storage stored_as, const void *values, size_t count);
void *output(trial *t, const char *name, storage stored_as, const void *values, size_t count, tolerance allowed);

/* The relative error of rounding to a type. */
double rounding_error(oq_float_type type);
/* For a float sum of `terms` values of about this size and of either sign, in any order. */
tolerance for_sum(size_t terms, double size);

#endif
