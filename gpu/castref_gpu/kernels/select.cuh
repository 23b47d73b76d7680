// Finds where the best of many scores end, within one block.
#pragma once
#include "common.cuh"

// An integer that sorts as the float does, with NaN above all.
INLINE u32 ordered(float value) {
    u32 bits = __float_as_uint(value + 0.0f);
    return value != value ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}

// The highest floor for which the entries with keys at or above it still amount to `wanted`. Bisection needs no sort.
template <class Amount> INLINE u32 highest_floor(const float* keys, int count, double wanted, Amount amount) {
    u32 floor = 0;
    for (u32 bit = 1u << 31; bit; bit >>= 1) {
        double sum = 0;
#pragma unroll 8
        FOR_THREADS(i, count) sum += ordered(keys[i]) >= (floor | bit) ? amount(keys[i]) : 0;
        sum = block_reduce(sum, Sum());
        if (sum >= wanted && sum > 0) floor |= bit;
    }
    return floor;
}

struct One {
    INLINE float operator()(float) const { return 1; }
};
