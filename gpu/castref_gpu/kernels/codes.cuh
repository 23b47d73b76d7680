// A tile's codes as the tensor cores take them. A code that is only masked out of its word is a subnormal bf16, 2^-133
// times its value, and needs no conversion. One mask finds two codes that lie 16 bits apart.
#pragma once
#include "ring.cuh"
#include "tensor_cores.cuh"

struct alignas(16) Pairs {
    u32 of[4];
};

// The other operand is raised to bring the products back into range. They are then so much smaller than they should be.
[[maybe_unused]] constexpr float OPERAND_RAISE = SCALED ? 0x1p96f : 1, PRODUCTS_LOWERED = SCALED ? 0x1p-37f : 1;

// int4's odd pairs are left four bits up in their halves, which spares a shift.
INLINE constexpr float pair_excess(int pair) { return BITS == 4 && pair % 2 ? 16 : 1; }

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
    if (BITS == 4) {  // the subtraction can go to a unit that is less busy than that of the masks
        u32 bytes = __byte_perm(word, 0, 0x4341), low = bytes & 0x000F000F;
        return Pairs{word & 0x000F000F, word & 0x00F000F0, low, subtract_apart(bytes, low)};
    }
    auto pair = [&](int i) {
        return mask_and_flip(word >> 4 * i, 0x000F000F, fifths >> (i / 2 * 8 + i % 2) << 4 & 0x00100010);
    };
    return Pairs{pair(0), pair(1), pair(2), pair(3)};
}

// use(group, pairs of the upper eight rows, pairs of the lower) for each group of the warp's tile.
// Lane 4 g + q has row g's word q of every 16 bytes. If TURNED, it has their g-th two bytes of rows 2 q and 2 q + 1.
template <bool TURNED, class Use> INLINE void each_group(const Tiles& tiles, Use use) {
    Strip own(WARP);
    auto fifths = [&](int group, int half) -> u32 {
        if (BITS != 5) return 0;
        auto of_row = [&](int row) { return tiles.row(8 * half + row) + own.fifths + 4 * group; };
        if (!TURNED) return *(const u32*)of_row(LANE / 4) >> LANE % 4 * 2;
        auto two_bytes = [&](int row) -> u32 { return ((const bf16*)of_row(row))[LANE / 4 % 2]; };
        return (two_bytes(LANE % 4 * 2) | two_bytes(LANE % 4 * 2 + 1) << 16) >> LANE / 8 * 2;
    };
    const char* words = tiles.row(LANE % 16) + own.words + LANE / 16 * 16;
    u32 loaded[4][4];  // the upper and lower rows of 16 bytes, and then of the next 16
#pragma unroll
    for (int k = 0; k < 4; k++) load_matrices<TURNED>(loaded[k], (const bf16*)(words + 32 * k));
#pragma unroll
    for (int group = 0; group < PER_WORD; group++) {
        const u32* both = BITS == 8 ? loaded[group % 4] : loaded[group / 2] + group % 2 * 2;
        if (BITS == 8) use(group, byte_pairs(both[0], both[2]), byte_pairs(both[1], both[3]));
        else use(group, nibble_pairs(both[0], fifths(group, 0)), nibble_pairs(both[1], fifths(group, 1)));
    }
}
