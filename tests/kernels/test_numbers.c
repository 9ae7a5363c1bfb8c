/* The 16-bit conversions against the definition of the formats, and Philox against published words. */
#include "kernels/philox.h"
#include "tests/kernels/engine_grids.h"
#include "tests/kernels/reference.h"
#include "tests/support/testing.h"

typedef struct {
    oq_float_type type;
    int fraction_bits, bias;
    uint32_t infinity;
} format;

static const format f16 = {OQ_F16, 10, 15, 0x7c00}, bf16 = {OQ_BF16, 7, 127, 0x7f80};

/* The value of a positive pattern. That of infinity gives the next power of two, which is what rounding compares to. */
static double value_of(const format *f, uint32_t pattern) {
    uint32_t one = 1U << f->fraction_bits, exponent = pattern / one, fraction = pattern % one;
    return exponent ? ldexp(one + fraction, (int)exponent - f->bias - f->fraction_bits)
                    : ldexp(fraction, 1 - f->bias - f->fraction_bits);
}

static void check_widening(const format *f) {
    for (uint32_t pattern = 0; pattern <= 0xffff; pattern++) {
        uint16_t half = (uint16_t)pattern;
        uint32_t magnitude = pattern & 0x7fff;
        float got = oq_load_float(&half, f->type, 0);
        float wanted = magnitude == f->infinity ? INFINITY : (float)value_of(f, magnitude);
        if (magnitude > f->infinity)
            require(isnan(got));
        else
            assert_int_equal(oq_float_bits(got), oq_float_bits(pattern >> 15 ? -wanted : wanted));
    }
}

static void every_16_bit_pattern_widens_exactly(void **state) {
    (void)state;
    check_widening(&f16);
    check_widening(&bf16);
}

/* Whether all floats with bits in [first, end) narrow to `pattern`, and their negatives to its negative. */
static bool all_narrow_to(const format *f, uint32_t first, uint32_t end, uint32_t pattern) {
    uint32_t wrong = 0, negative = pattern | 0x8000;
    if (f->type == OQ_F16)
        for (uint32_t bits = first; bits < end; bits++)
            wrong |= (oq_to_f16(oq_float_from_bits(bits)) ^ pattern) |
                     (oq_to_f16(oq_float_from_bits(bits | 1U << 31)) ^ negative);
    else
        for (uint32_t bits = first; bits < end; bits++)
            wrong |= (oq_to_bf16(oq_float_from_bits(bits)) ^ pattern) |
                     (oq_to_bf16(oq_float_from_bits(bits | 1U << 31)) ^ negative);
    return wrong == 0;
}

static void check_narrowing(const format *f) {
    uint32_t first = 0, first_nan = oq_float_bits(INFINITY) + 1;
    for (uint32_t pattern = 0; pattern < f->infinity; pattern++) {
        float midpoint = (float)((value_of(f, pattern) + value_of(f, pattern + 1)) / 2);
        uint32_t end = oq_float_bits(midpoint) + (pattern % 2 == 0);
        if (!all_narrow_to(f, first, end, pattern))
            stop_test("a float near %a does not narrow to %#x", value_of(f, pattern), pattern);
        first = end;
    }
    require(all_narrow_to(f, first, first_nan, f->infinity));
    for (uint32_t bits = first_nan; bits < 1U << 31; bits++) {
        float nan = oq_float_from_bits(bits);
        require(isnan(oq_round_to(f->type, nan)) && isnan(oq_round_to(f->type, -nan)));
    }
}

static void every_float_narrows_to_the_nearest_even(void **state) {
    (void)state;
    check_narrowing(&f16);
    check_narrowing(&bf16);
}

static void rounding_agrees_with_the_reference_and_the_compiler(void **state) {
    (void)state;
    for (uint32_t bits = 0; bits < oq_float_bits(INFINITY); bits += 1 << 11) {
        float value = oq_float_from_bits(bits);
        require(oq_round_to(OQ_F16, value) == reference_round(OQ_F16, value));
        require(oq_round_to(OQ_BF16, -value) == reference_round(OQ_BF16, -value));
#ifdef __FLT16_MAX__
        require(oq_round_to(OQ_F16, value) == (float)(_Float16)value);
#endif
    }
}

/* The known answer of the Random123 library for a counter and key of zero. */
static void philox_gives_the_published_words(void **state) {
    (void)state;
    static const uint32_t words[] = {0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8};
    for (size_t i = 0; i < OQ_COUNT(words); i++)
        assert_int_equal(oq_philox_word(0, i), words[i]);
}

static void candidate_grids_are_storable_and_include_the_unclipped_one(void **state) {
    (void)state;
    static const oq_bounds ranges[] = {{1, -1}, {0.3F, -0.01F}, {0, -5}, {2, 0}, {0, 0}, {1e9F, -1e9F}};
    for (size_t trial = 0; trial < 14 * OQ_COUNT(ranges); trial++) {
        oq_grid grid = {2 + (int)(trial % 7), 64, trial / 7 % 2, OQ_BF16, OQ_PLAIN_GRID, 0};
        oq_bounds range = ranges[trial / 14];
        oq_group_grid plain = oq_fit_group(&grid, range);
        bool found = false;
        for (int i = 0; i < OQ_CANDIDATES; i++) {
            oq_group_grid fit = oq_candidate_grid(&grid, NULL, range, i);
            require(fit.scale >= OQ_MIN_SCALE && fit.scale == reference_round(OQ_F16, fit.scale));
            require(fit.zero >= 0 && fit.zero <= oq_grid_top(&grid) && fit.zero == rintf(fit.zero));
            require(!grid.symmetric || fit.zero == plain.zero);
            found |= fit.scale == plain.scale &&
                     (fit.zero == plain.zero || fit.scale == OQ_MIN_SCALE || fit.scale == OQ_MAX_SCALE);
        }
        require(found);
    }
}

static void assert_storable(const oq_grid *grid, oq_super_scales super_scales, oq_group_grid fit) {
    float sizes[] = {fabsf(fit.scale), grid->symmetric ? 0 : fit.zero * fit.scale},
          unit[] = {super_scales.scale, super_scales.offset};
    require(grid->symmetric ? fit.scale != 0 && fit.zero == ldexpf(1, grid->bits - 1) : fit.scale > 0 && fit.zero >= 0);
    for (size_t i = 0; i < 2; i++) {
        float count = grid->max_sub_scale ? nearbyintf(sizes[i] / unit[i]) : 0;
        float stored = grid->max_sub_scale ? count * reference_round(grid->scale_type, unit[i])
                                           : reference_round(grid->scale_type, sizes[i]);
        require(count <= (float)grid->max_sub_scale && fabsf(stored - sizes[i]) <= 2e-7F * sizes[i]);
    }
}

static void engine_grids_are_storable_and_cover_their_weights(void **state) {
    (void)state;
    static const float sizes[] = {1, 0.02F, 0, 1e-9F, 1e9F};
    for (size_t trial = 0; trial < 10 * OQ_COUNT(sizes) * OQ_COUNT(engine_grids); trial++) {
        const oq_grid *grid = &engine_grids[trial % OQ_COUNT(engine_grids)];
        float weights[OQ_SUPER_BLOCK], size = sizes[trial % OQ_COUNT(sizes)];
        oq_group_grid fits[16] = {{0}};
        for (size_t j = 0; j < OQ_SUPER_BLOCK; j++)
            weights[j] = size * ((float)oq_philox_word(trial, j) * 0x1p-31F - 1);
        oq_super_scales super_scales = oq_fit_run(grid, weights, fits);
        for (size_t j = 0; j < oq_run_columns(grid); j++) {
            oq_group_grid fit = fits[j / grid->group_size];
            assert_storable(grid, super_scales, fit);
            assert_storable(
                grid, super_scales,
                oq_candidate_grid(grid, &super_scales, (oq_bounds){size, -size / 3}, (int)(j % OQ_CANDIDATES)));
            float miss = (oq_encode(grid, fit, weights[j]) - fit.zero) * fit.scale - weights[j];
            require(size > 1 || fabsf(miss) <= fabsf(fit.scale));
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_16_bit_pattern_widens_exactly),
        cmocka_unit_test(every_float_narrows_to_the_nearest_even),
        cmocka_unit_test(rounding_agrees_with_the_reference_and_the_compiler),
        cmocka_unit_test(candidate_grids_are_storable_and_include_the_unclipped_one),
        cmocka_unit_test(engine_grids_are_storable_and_cover_their_weights),
        cmocka_unit_test(philox_gives_the_published_words),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
