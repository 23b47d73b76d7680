// The weight formats: how a row lies on the device, and how its words become numbers. No other kernel file tells one
// quantised format from another. A file is compiled for one FORMAT, and formats.py lays the rows out.
//
// A row is padded with zeros to whole strips. A strip is 128 bytes of words, then their bf16 scales, one for each group
// of 32 weights, and then any fifth bits.
#pragma once
#include "tensor_cores.cuh"

enum Format { F32, BF16, INT8, INT5, INT4 };

// The bits of a weight that lie in the words, and the code of a zero weight.
constexpr int WORD_BITS = FORMAT == F32 ? 32 : FORMAT == BF16 ? 16 : FORMAT == INT8 ? 8 : 4, PER_WORD = 32 / WORD_BITS;
[[maybe_unused]] constexpr int ZERO = FORMAT == INT8 ? 128 : FORMAT == INT5 ? 16 : FORMAT == INT4 ? 8 : 0;
constexpr bool QUANTISED = FORMAT != F32 && FORMAT != BF16;

// Copies move multiples of 16 bytes, so int8's strips come in pairs, with both's scales after both's words.
constexpr int STRIP_COLUMNS = 32 * PER_WORD, STRIPS_TOGETHER = FORMAT == INT8 ? 2 : 1;
constexpr int STRIP_BYTES = 128 + (QUANTISED ? 2 * PER_WORD : 0) + (FORMAT == INT5 ? 32 : 0);
// Neighbouring rows in shared memory are skewed by what a warp reads of each at once, to lie in different banks.
[[maybe_unused]] constexpr int SKEW = FORMAT == BF16 ? 64 : 16;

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
    INT columns;    // padded with zeros to a multiple of 32
    INT row_bytes;  // without any padding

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

// From global memory: consecutive weights of a row. Loading and using are apart so that many loads can be in flight.
template <int WORDS> struct Packet {
    static constexpr int VALUES = WORDS * PER_WORD;
    u32 words[WORDS];
    bf16 scale_bits;
    u32 fifths;  // of the group, moved down to the first of these words

    // Weights are read once a token, so they are first to leave the cache.
    INLINE void load(const char* row, u32 index) {
        u32 word = QUANTISED ? index * WORDS % 32 : index * WORDS, group = word * PER_WORD / 32;
        Strip strip(QUANTISED ? index * WORDS / 32 : 0);
        const u32* at = (const u32*)(row + strip.words) + word;
        [[maybe_unused]] const bf16* scale_at = (const bf16*)(row + strip.scales) + group;
        if constexpr (FORMAT == INT5) fifths = ((const u32*)(row + strip.fifths))[group] >> 2 * (word % 4);
#ifdef __CUDA_ARCH__
        if constexpr (WORDS == 4)
            asm volatile("ld.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
                         : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                         : "l"(at));
        else asm volatile("ld.cs.u32 %0, [%1];" : "=r"(words[0]) : "l"(at));
        if constexpr (QUANTISED) asm volatile("ld.cs.u16 %0, [%1];" : "=h"(scale_bits) : "l"(scale_at));
#else
        load_aligned(words, at, sizeof words);
        if (QUANTISED) scale_bits = *scale_at;
#endif
    }

    INLINE float scale() const { return QUANTISED ? to_float(scale_bits) : 1; }

    // Weight i before its scale.
    INLINE float level(int i) const {
        u32 word = words[i / PER_WORD];
        int shift = i % PER_WORD * WORD_BITS;
        if constexpr (QUANTISED) {
            u32 code = word >> shift & ~0u >> (32 - WORD_BITS);
            if (FORMAT == INT5) code |= (fifths >> (i % 8 / 2 * 8 + i / 8 * 2 + i % 2) & 1) << 4;
            return __uint_as_float(code | 150 << 23) - float((1 << 23) + ZERO);  // a conversion would be slower
        }
        return FORMAT == F32 ? __uint_as_float(word) : half_of(word, shift);
    }
};

// From shared memory, for multiply-adds: one lane's word of its warp's strip. A code that is only masked out of its
// word is a subnormal float, 2^-149 times its value, and needs no conversion. Factors are raised to bring the products
// back into range.
[[maybe_unused]] constexpr float FACTOR_RAISE = QUANTISED ? 0x1p90f : 1;

struct LaneWord {
    u32 words[2];  // of the even columns, and of the odd
    float scale;

    // Of this lane's word, scale and fifth bits in a row.
    INLINE static Strip places() {
        Strip own(WARP);
        own.words += 4 * LANE, own.scales += LANE * PER_WORD / 32 * 2, own.fifths += LANE / 4 * 4;
        return own;
    }

    INLINE LaneWord(const char* row, const Strip& own) {
        u32 word = words[0] = words[1] = *(const u32*)(row + own.words);
        if constexpr (FORMAT == INT5) {
            u32 fifths = *(const u32*)(row + own.fifths) >> LANE % 4 * 2;
            words[0] = mask_and_flip(word, 0x0F0F0F0F, fifths << 4 & 0x10101010);
            words[1] = mask_and_flip(word >> 4, 0x0F0F0F0F, fifths << 3 & 0x10101010);
        }
        scale = QUANTISED ? to_float(*(const bf16*)(row + own.scales)) : 1;
    }

    // A subnormal has 24 bits, so codes above those are moved down.
    INLINE static constexpr int bit_of(int j) { return FORMAT == INT5 ? j / 2 * 8 : j * WORD_BITS; }
    INLINE static float level(u32 word, int j) {
        if (!QUANTISED) return FORMAT == F32 ? __uint_as_float(word) : half_of(word, j);
        return __uint_as_float((bit_of(j) < 24 ? word : word >> 24) & (2 * ZERO - 1) << bit_of(j) % 24);
    }

    // What a sum of raised factors times `level(word, j)` must be multiplied by.
    INLINE static constexpr float restoring(int j) { return 0x1p59f / (1 << bit_of(j) % 24); }
};

// From shared memory, for tensor cores: pairs of codes. A masked code is a subnormal bf16, 2^-133 times its value. One
// mask finds two codes that lie 16 bits apart.
struct alignas(16) Pairs {
    u32 of[4];
};

// The other operand is raised to bring the products back into range. They are then so much smaller than they should be.
[[maybe_unused]] constexpr float OPERAND_RAISE = QUANTISED ? 0x1p96f : 1, PRODUCTS_LOWERED = QUANTISED ? 0x1p-37f : 1;

// int4's odd pairs are left four bits up in their halves, which spares a shift.
INLINE constexpr float pair_excess(int pair) { return FORMAT == INT4 && pair % 2 ? 16 : 1; }

INLINE Pairs byte_pairs(u32 first, u32 second) {
    return Pairs{first & 0x00FF00FF, __byte_perm(first, 0, 0x4341), second & 0x00FF00FF,
                 __byte_perm(second, 0, 0x4341)};
}

INLINE u32 subtract_apart(u32 a, u32 b) {
#ifdef __CUDA_ARCH__
    asm("mad.lo.u32 %0, %1, -1, %0;" : "+r"(a) : "r"(b));
    return a;
#else
    return a - b;
#endif
}

// `fifths` has int5's fifth bits of the word, moved down to bits 0 and 1 of each byte.
INLINE Pairs nibble_pairs(u32 word, u32 fifths) {
    if (FORMAT == INT4) {  // the subtraction can go to a unit that is less busy than that of the masks
        u32 bytes = __byte_perm(word, 0, 0x4341), low = bytes & 0x000F000F;
        return Pairs{word & 0x000F000F, word & 0x00F000F0, low, subtract_apart(bytes, low)};
    }
    auto pair = [&](int i) {
        return mask_and_flip(word >> 4 * i, 0x000F000F, fifths >> (i / 2 * 8 + i % 2) << 4 & 0x00100010);
    };
    return Pairs{pair(0), pair(1), pair(2), pair(3)};
}

// use(group, pairs of the upper eight rows, pairs of the lower) for each group of the warp's tile.
// Lane 4 g + q has row g's word q of every 16 bytes. If TRANSPOSED, it has their g-th two bytes of rows 2 q and 2 q
// + 1.
template <bool TRANSPOSED, class Tiles, class Use> INLINE void each_group(const Tiles& tiles, Use use) {
    Strip own(WARP);
    auto fifths = [&](int group, int half) -> u32 {
        if (FORMAT != INT5) return 0;
        auto of_row = [&](int row) { return tiles.row(8 * half + row) + own.fifths + 4 * group; };
        if (!TRANSPOSED) return *(const u32*)of_row(LANE / 4) >> LANE % 4 * 2;
        auto two_bytes = [&](int row) -> u32 { return ((const bf16*)of_row(row))[LANE / 4 % 2]; };
        return (two_bytes(LANE % 4 * 2) | two_bytes(LANE % 4 * 2 + 1) << 16) >> LANE / 8 * 2;
    };
    const char* words = tiles.row(LANE % 16) + own.words + LANE / 16 * 16;
    u32 loaded[4][4];  // the upper and lower rows of 16 bytes, and then of the next 16
#pragma unroll
    for (int k = 0; k < 4; k++) load_matrices<TRANSPOSED>(loaded[k], (const bf16*)(words + 32 * k));
#pragma unroll
    for (int group = 0; group < PER_WORD; group++) {
        const u32* both = FORMAT == INT8 ? loaded[group % 4] : loaded[group / 2] + group % 2 * 2;
        if (FORMAT == INT8) use(group, byte_pairs(both[0], both[2]), byte_pairs(both[1], both[3]));
        else use(group, nibble_pairs(both[0], fifths(group, 0)), nibble_pairs(both[1], fifths(group, 1)));
    }
}

// Four lanes share a group of the input, and each takes the octet of columns whose codes `each_group` gives it.
INLINE int quad_of_octet(int octet, int half) {
    return FORMAT == INT8 ? octet / 4 * 8 + 4 * half + octet % 4 : 2 * octet + half;
}
INLINE constexpr int first_of_pair(int pair) {
    return FORMAT == BF16 ? 2 * pair : FORMAT == INT8 ? pair / 2 * 4 + pair % 2 : pair;
}
[[maybe_unused]] constexpr int PAIR_DISTANCE = 16 / WORD_BITS;
