// Reads weights of BITS bits: 32 and 16 are floats, 8 and 4 are codes with a bf16 scale for every 32.
// On the device a row is its words and then its scales, so that the words start on 16 bytes.
#pragma once
#include "common.cuh"

constexpr int PER_WORD = 32 / BITS;
constexpr bool SCALED = BITS <= 8;

struct Matrix {
    const char* data;  // (rows, stride)
    INT stride;        // in bytes
    INT rows;
    INT columns;       // filled up with zeros to a multiple of 32

    INLINE const char* row(int index) const { return data + u64(u32(index)) * u32(stride); }
};

// (word & mask) | bits as one instruction. Given two constants, the compiler would use two.
INLINE u32 mask_and_set(u32 word, u32 mask, u32 bits) {
#ifdef __CUDA_ARCH__
    asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(word) : "r"(mask), "r"(bits));
    return word;
#else
    return (word & mask) | bits;
#endif
}

// Consecutive weights of a row, as one load. Loading and using are apart so that many loads can be in flight.
template <int WORDS> struct Packet {
    static constexpr int VALUES = WORDS * PER_WORD;
    u32 words[WORDS];
    bf16 scale_bits;

    // The row is in global or in shared memory. Weights are read once a token, so they are first to leave the cache.
    INLINE void load(const char* row, u32 columns, u32 index) {
        const u32* at = (const u32*)row + index * WORDS;
        [[maybe_unused]] const bf16* scale_at = (const bf16*)(row + columns / PER_WORD * 4) + index / (32 / VALUES);
#ifdef __CUDA_ARCH__
        if constexpr (WORDS == 4)
            asm volatile("ld.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
                         : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                         : "l"(at));
        else if constexpr (WORDS == 2)
            asm volatile("ld.cs.v2.u32 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "l"(at));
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
        int shift = i % PER_WORD * BITS;
        if constexpr (SCALED) {
            // Integer-to-float conversion is slow. Under this exponent the code's lowest bit is worth one.
            if (shift >= 16) word >>= 16, shift -= 16;
            u32 raised = mask_and_set(word, ~0u >> (32 - BITS) << shift, (150 - shift) << 23);
            return __uint_as_float(raised) - float((1 << (23 - shift)) + (1 << (BITS - 1)));
        }
        return __uint_as_float(BITS == 32 ? word : shift ? word & 0xFFFF0000u : word << 16);
    }
};
