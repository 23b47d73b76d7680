// Reads weights of BITS bits: 32 and 16 are floats; 8, 5 and 4 are codes with a bf16 scale for every 32.
// On the device a row is filled up with zeros to whole strips: 128 bytes of words, their scales, and any fifth bits.
#pragma once
#include "common.cuh"

constexpr int WORD_BITS = BITS == 5 ? 4 : BITS, PER_WORD = 32 / WORD_BITS;
constexpr bool SCALED = BITS <= 8;
[[maybe_unused]] constexpr int ZERO = SCALED ? 1 << (BITS - 1) % 8 : 0;  // the code of a zero weight

// Copies move multiples of 16 bytes, so int8's strips come in pairs, with both's scales after both's words.
constexpr int STRIP_COLUMNS = 32 * PER_WORD, STRIPS_TOGETHER = BITS == 8 ? 2 : 1;
constexpr int STRIP_BYTES = 128 + (SCALED ? 2 * PER_WORD : 0) + (BITS == 5 ? 32 : 0);

INLINE int strips_of(u32 columns) {
    return (columns + STRIPS_TOGETHER * STRIP_COLUMNS - 1) / (STRIPS_TOGETHER * STRIP_COLUMNS) * STRIPS_TOGETHER;
}

// Where a strip's parts lie in a row.
struct Strip {
    u32 words, scales, fifths;

    INLINE Strip(u32 strip) {
        u32 own = strip % STRIPS_TOGETHER, start = (strip - own) * STRIP_BYTES;
        words = start + 128 * own, scales = start + 128 * STRIPS_TOGETHER + 8 * own, fifths = scales + 16;
    }
};

struct Matrix {
    const char* data;  // (rows, stride)
    INT stride;        // in bytes
    INT rows;
    INT columns;       // filled up with zeros to a multiple of 32
    INT row_bytes;     // without any padding

    INLINE const char* row(int index) const { return data + u64(u32(index)) * u32(stride); }
};

// (word & mask) ^ bits as one instruction. Given two constants, the compiler would use two.
INLINE u32 mask_and_flip(u32 word, u32 mask, u32 bits) {
#ifdef __CUDA_ARCH__
    asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(word) : "r"(mask), "r"(bits));
    return word;
#else
    return (word & mask) ^ bits;
#endif
}

// Consecutive weights of a row, as one load. Loading and using are apart so that many loads can be in flight.
template <int WORDS> struct Packet {
    static constexpr int VALUES = WORDS * PER_WORD;
    u32 words[WORDS];
    bf16 scale_bits;
    u32 fifths;  // of the group, moved down to the first of these words

    // Weights are read once a token, so they are first to leave the cache.
    INLINE void load(const char* row, u32 index) {
        u32 word = SCALED ? index * WORDS % 32 : index * WORDS, group = word * PER_WORD / 32;
        Strip strip(SCALED ? index * WORDS / 32 : 0);
        const u32* at = (const u32*)(row + strip.words) + word;
        [[maybe_unused]] const bf16* scale_at = (const bf16*)(row + strip.scales) + group;
        if constexpr (BITS == 5) fifths = ((const u32*)(row + strip.fifths))[group] >> 2 * (word % 4);
#ifdef __CUDA_ARCH__
        if constexpr (WORDS == 4)
            asm volatile("ld.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
                         : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                         : "l"(at));
        else asm volatile("ld.cs.u32 %0, [%1];" : "=r"(words[0]) : "l"(at));
        if constexpr (SCALED) asm volatile("ld.cs.u16 %0, [%1];" : "=h"(scale_bits) : "l"(scale_at));
#else
        load_aligned(words, at, sizeof words);
        if (SCALED) scale_bits = *scale_at;
#endif
    }

    INLINE float scale() const { return SCALED ? to_float(scale_bits) : 1; }

    // Weight i before its scale.
    INLINE float level(int i) const {
        u32 word = words[i / PER_WORD];
        int shift = i % PER_WORD * WORD_BITS;
        if constexpr (SCALED) {
            u32 code = word >> shift & ~0u >> (32 - WORD_BITS);
            if (BITS == 5) code |= (fifths >> (i % 8 / 2 * 8 + i / 8 * 2 + i % 2) & 1) << 4;
            return __uint_as_float(code | 150 << 23) - float((1 << 23) + ZERO);  // a conversion would be slower
        }
        return BITS == 32 ? __uint_as_float(word) : half_of(word, shift);
    }
};
