// Reads weights of BITS bits: 32 and 16 are floats, 8 and 4 are codes with a bf16 scale for every 32.
// On the device a row is its words and then its scales, so that the words start on 16 bytes.
#pragma once
#include "common.cuh"

constexpr int PER_WORD = 32 / BITS;
constexpr bool SCALED = BITS <= 8;

struct Matrix {
    const char* data;
    i64 stride, rows, columns;  // stride in bytes; columns filled up with zeros to a multiple of 32

    INLINE const char* row(int index) const { return data + index * stride; }
};

// Consecutive weights of a row, as one load. Loading and using are apart so that many loads can be in flight.
template <int WORDS> struct Packet {
    static constexpr int VALUES = WORDS * PER_WORD;
    u32 words[WORDS];
    bf16 scale_bits;

    // Weights are read once a token, so they are marked as the first to leave the cache.
    INLINE void load(const char* row, int columns, int index) {
        if constexpr (WORDS == 4) {
            uint4 v = __ldcs((const uint4*)row + index);
            words[0] = v.x, words[1] = v.y, words[2] = v.z, words[3] = v.w;
        } else if constexpr (WORDS == 2) {
            uint2 v = __ldcs((const uint2*)row + index);
            words[0] = v.x, words[1] = v.y;
        } else {
            words[0] = __ldcs((const u32*)row + index);
        }
        if (SCALED) scale_bits = __ldcs((const bf16*)(row + columns / PER_WORD * 4) + index / (32 / VALUES));
    }

    INLINE float scale() const { return SCALED ? to_float(scale_bits) : 1; }

    // Weight i before its scale.
    INLINE float level(int i) const {
        u32 word = words[i / PER_WORD];
        int shift = i % PER_WORD * BITS;
        if constexpr (SCALED) {
            // Integer-to-float conversion is slow. Under this exponent the code's lowest bit is worth one.
            if (shift >= 16) word >>= 16, shift -= 16;
            u32 raised = (word & (~0u >> (32 - BITS)) << shift) | (150 - shift) << 23;
            return __uint_as_float(raised) - float((1 << (23 - shift)) + (1 << (BITS - 1)));
        }
        return __uint_as_float(BITS == 32 ? word : shift ? word & 0xFFFF0000u : word << 16);
    }
};
