/* Small integers packed into 32-bit words, lowest bit first and across word boundaries. The words of one stream lie
 * `stride` words apart, so a stream can be a row or a column of a matrix. */
#ifndef OQ_FORMATS_BIT_STREAM_H
#define OQ_FORMATS_BIT_STREAM_H

#include <assert.h>
#include <stdint.h>
#include <string.h>

static inline size_t oq_stream_words(size_t count, int bits) {
    return (count * (size_t)bits + 31) / 32;
}

/* The words must start as zeros. */
static inline void oq_stream_put(uint32_t *words, size_t stride, size_t index, int bits, uint32_t value) {
    size_t word = index * (size_t)bits / 32, shift = index * (size_t)bits % 32;
    words[word * stride] |= value << shift;
    if (shift + (size_t)bits > 32)
        words[(word + 1) * stride] |= value >> (32 - shift);
}

/* `words` need not be aligned. */
static inline uint32_t oq_read_word(const uint8_t *words, size_t index) {
    uint32_t word;
    memcpy(&word, words + 4 * index, sizeof word);
    return word;
}

/* The stream starts at word `first`. */
static inline uint32_t oq_stream_get(const uint8_t *words, size_t first, size_t stride, size_t index, int bits) {
    size_t word = first + index * (size_t)bits / 32 * stride, shift = index * (size_t)bits % 32;
    uint32_t value = oq_read_word(words, word) >> shift;
    if (shift + (size_t)bits > 32)
        value |= oq_read_word(words, word + stride) << (32 - shift);
    return value & ((1U << bits) - 1);
}

/* A word whose lanes of `lane` bits each have their lowest `bits` set. */
static inline uint64_t oq_lane_mask(int lane, int bits) {
    return (UINT64_MAX >> (64 - bits)) * (lane == 64 ? 1 : UINT64_MAX / (UINT64_MAX >> (64 - lane)));
}

/* A whole stream whose words are neighbours, and start as zeros. Eight values fill `bits` bytes, and close ranks in
 * pairs, then in fours, then all together. */
static inline void oq_stream_pack(uint32_t *words, const uint8_t *values, size_t count, int bits) {
    assert(bits >= 1 && bits <= 8);
    uint64_t ones = oq_lane_mask(16, 8), twos = oq_lane_mask(32, 16), fours = oq_lane_mask(64, 32);
    size_t done = 0, bytes = count * (size_t)bits / 8;
    for (size_t at = 0; done + 8 <= count && at + 8 <= bytes; done += 8, at += (size_t)bits) {
        uint64_t x;
        memcpy(&x, values + done, sizeof x);
        x = (x & ones) | (x & ~ones) >> (8 - bits);
        x = (x & twos) | (x & ~twos) >> (16 - 2 * bits);
        x = (x & fours) | (x & ~fours) >> (32 - 4 * bits);
        memcpy((char *)words + at, &x, sizeof x);
    }
    for (; done < count; done++)
        oq_stream_put(words, 1, done, bits, values[done]);
}

static inline void oq_stream_unpack(uint8_t *values, const uint8_t *words, size_t count, int bits) {
    assert(bits >= 1 && bits <= 8);
    uint64_t ones = oq_lane_mask(16, bits), twos = oq_lane_mask(32, 2 * bits), fours = oq_lane_mask(64, 4 * bits);
    size_t done = 0, bytes = count * (size_t)bits / 8;
    for (size_t at = 0; done + 8 <= count && at + 8 <= bytes; done += 8, at += (size_t)bits) {
        uint64_t x;
        memcpy(&x, words + at, sizeof x);
        x = (x & fours) | (x >> 4 * bits & fours) << 32;
        x = (x & twos) | (x >> 2 * bits & twos) << 16;
        x = (x & ones) | (x >> bits & ones) << 8;
        memcpy(values + done, &x, sizeof x);
    }
    for (; done < count; done++)
        values[done] = (uint8_t)oq_stream_get(words, 0, 1, done, bits);
}

#endif
