// A warp's products of small bf16 matrices. A register holds a pair of neighbouring values.
#pragma once
#include "common.cuh"

INLINE u32 round_pair(float low, float high) {
#ifdef __CUDA_ARCH__
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    bf16 halves[2];
    store(halves, low), store(halves + 1, high);
    return halves[0] | u32(halves[1]) << 16;
#endif
}

INLINE u32 multiply_pairs(u32 a, u32 b) {
#ifdef __CUDA_ARCH__
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000u));  // a plain product needs Hopper
    return a;
#else
    return round_pair(half_of(a, 0) * half_of(b, 0), half_of(a, 1) * half_of(b, 1));
#endif
}

// sums += a b, where a is (16, 16) and b is (16, 8). Lane 4 g + q holds rows g and g + 8 of a, column g of b, and
// columns 2 q and 2 q + 1 of those rows of the sums.
INLINE void multiply(float (&sums)[4], const u32* upper, const u32* lower, const u32* b) {
#ifdef __CUDA_ARCH__
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%10, %11, %12, %13};"
        : "=f"(sums[0]), "=f"(sums[1]), "=f"(sums[2]), "=f"(sums[3])
        : "r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1]), "r"(b[0]), "r"(b[1]), "f"(sums[0]), "f"(sums[1]),
          "f"(sums[2]), "f"(sums[3]));
#else
    shim::multiply(sums, upper, lower, b);
#endif
}

// Four (8, 8) matrices from shared memory. Lane 8 m + r gives row r of matrix m. Lane 4 g + q gets, of each, pair q of
// row g, or of column g if they are TRANSPOSED.
template <bool TRANSPOSED> INLINE void load_matrices(u32 (&pairs)[4], const bf16* row) {
#ifdef __CUDA_ARCH__
    u32 place = __cvta_generic_to_shared(row);
    if (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                     : "r"(place)
                     : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                     : "r"(place)
                     : "memory");
#else
    shim::load_matrices(pairs, row, TRANSPOSED);
#endif
}
