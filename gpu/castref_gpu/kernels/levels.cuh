// How a graded row's bits become its levels, as bytes; castref_engine/checkpoint/graded.py defines the format.
//
// A piece is 16 bytes of a plane, and holds 64 columns. The same word of each plane gives four quads of levels.
#pragma once
#include "common.cuh"

constexpr int DEPTHS = 3, PIECE_COLUMNS = 64;

// Of a piece, the column that byte j of that quad is.
INLINE constexpr int column_in_piece(int quad, int j) {
    return j % 2 * 32 + quad / 2 % 2 * 16 + quad / 4 * 4 + quad % 2 * 2 + j / 2;
}

INLINE constexpr float level_unit(int depth) { return depth == 1 ? 13.0f / 16 : depth == 2 ? 1 : 0.5f; }

INLINE constexpr int level_of(int depth, int code) {
    constexpr int FIRST[] = {10, 33}, SECOND[] = {2, 6, 10, 14, 19, 25, 33, 44};
    constexpr int UNEVEN[] = {39, 41, 45, 49, 53, 57, 61, 65, 69, 75, 81, 89, 101, 117};
    int half = 1 << (2 * depth - 1), i = code % half;
    int size = depth == 1 ? FIRST[i] : depth == 2 ? SECOND[i] : i < 18 ? 2 * i + 1 : UNEVEN[i - 18];
    return code < half ? -size : size;
}

// Each of the low four nibbles picks one of eight bytes. If its top bit is set, it gets 0 or -1, by that byte's sign.
INLINE u32 pick_bytes(u32 low, u32 high, u32 nibbles) {
#ifdef __CUDA_ARCH__
    u32 picked;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(nibbles));
    return picked;
#else
    return shim::pick_bytes(low, high, nibbles);
#endif
}

// The high half of a word, and its complement. Picks keep the logic unit busy, so these go to the multiplier.
INLINE u32 high_half(u32 word) {
#ifdef __CUDA_ARCH__
    asm("dp2a.lo.u32.u32 %0, %0, 0x100, 0;" : "+r"(word));
    return word;
#else
    return word >> 16;
#endif
}

INLINE u32 complement(u32 word) {
#ifdef __CUDA_ARCH__
    u32 minus_one = -gridDim.y;  // which the compiler must not know
    asm("mad.lo.u32 %0, %0, %1, %1;" : "+r"(word) : "r"(minus_one));
    return word;
#else
    return ~word;
#endif
}

// Tables of sixteen, by two planes' fields: the levels of depth 2, and the two halves of depth 3's magnitudes. A table
// is the sum of two picks, by a nibble and by its complement. The wrong one adds a sign, which the entries make up for.
enum Table { SECOND_LEVELS, SMALL_SIZES, LARGE_SIZES };

INLINE constexpr u32 four_entries(Table table, bool swapped, int first) {
    u32 word = 0;
    for (int i = first; i < first + 4; i++) {
        int nibble = i < 8 ? i : i ^ 7;
        int own = swapped ? nibble % 4 * 4 + nibble / 4 : nibble, other = own ^ (swapped ? 2 : 8);
        int entry = table == SECOND_LEVELS ? level_of(2, own) + (level_of(2, other) < 0)
                                           : level_of(3, (table == SMALL_SIZES ? 32 : 48) + own);
        word |= u32(entry & 255) << i % 4 * 8;
    }
    return word;
}

// The two addends for the low four nibbles, or for the high four.
template <Table TABLE, bool SWAPPED> INLINE void look_up(u32 nibbles, int half, u32& low, u32& high) {
    constexpr u32 A = four_entries(TABLE, SWAPPED, 0), B = four_entries(TABLE, SWAPPED, 4);
    constexpr u32 C = four_entries(TABLE, SWAPPED, 8), D = four_entries(TABLE, SWAPPED, 12);
    if (half) nibbles = high_half(nibbles);
    low = pick_bytes(A, B, nibbles), high = pick_bytes(C, D, complement(nibbles));
}

// The low two bits of each nibble of one word, and the high two of the other's.
INLINE u32 join_fields(u32 low, u32 high) {
#ifdef __CUDA_ARCH__
    asm("lop3.b32 %0, %0, %1, 0x33333333, 0xE4;" : "+r"(low) : "r"(high));  // the compiler would use two instructions
    return low;
#else
    return low & 0x33333333 | high & 0xCCCCCCCC;
#endif
}

INLINE u32 first_plane_codes(u32 word, int quad) {
    u32 codes = join_fields(word >> quad / 2 * 2, 0);
    return quad % 2 ? high_half(codes) : codes;
}

// Two sets of four quads, which is what one product of the tensor cores takes.
// - Depth 1: `words` are of two rows, and each gives a set.
// - Depth 2: they are a row's two planes, and its levels are the sum of the sets.
// - Depth 3: they are its three planes, and the second set is zeros.
template <int DEPTH> INLINE void decode_levels(const u32* words, u32 (&sets)[2][4]) {
    constexpr u32 FIRST =
        level_of(1, 0) & 255 | (level_of(1, 1) & 255) << 8 | level_of(1, 2) << 16 | level_of(1, 3) << 24;
#pragma unroll
    for (int quad = 0; quad < 4; quad++) {
        u32 &first = sets[0][quad], &second = sets[1][quad], codes = first_plane_codes(words[0], quad);
        int half = quad % 2;
        if constexpr (DEPTH == 1) {
            first = pick_bytes(FIRST, 0, codes), second = pick_bytes(FIRST, 0, first_plane_codes(words[1], quad));
        } else if constexpr (DEPTH == 2) {
            if (quad < 2) look_up<SECOND_LEVELS, true>(join_fields(words[0], words[1]), half, first, second);
            else look_up<SECOND_LEVELS, false>(join_fields(words[1], words[0]), half, first, second);
        } else {
            u32 small[2], large[2],
                nibbles = quad < 2 ? join_fields(words[2], words[1]) : join_fields(words[1], words[2]);
            if (quad < 2) {
                look_up<SMALL_SIZES, false>(nibbles, half, small[0], small[1]);
                look_up<LARGE_SIZES, false>(nibbles, half, large[0], large[1]);
            } else {
                look_up<SMALL_SIZES, true>(nibbles, half, small[0], small[1]);
                look_up<LARGE_SIZES, true>(nibbles, half, large[0], large[1]);
            }
            u32 is_large = pick_bytes(0xFF00FF00, 0, codes),
                negation = pick_bytes(0x0000FEFE, 0, codes);  // all are odd
            first = ((small[0] | small[1]) & ~is_large | (large[0] | large[1]) & is_large) ^ negation, second = 0;
        }
    }
}
