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

// The same among one key for each thread.
INLINE u32 floor_among_threads(u32 key, int wanted) {
    u32 floor = 0;
#pragma unroll 1
    for (u32 bit = 1u << 31; bit; bit >>= 1)
        if (__syncthreads_count(key >= (floor | bit)) >= wanted) floor |= bit;
    return floor;
}

// The `ordered` key of the last of the best `wanted`. So many threads' own best keys bound it from below, and few keys
// lie above that bound, so that two passes over the keys usually do in place of 32.
INLINE u32 floor_of_best(const float* keys, int count, int wanted) {
    __shared__ u32 above[1024], found;
    if (threadIdx.x == 0) found = 0;
    u32 best = 0;
    auto load = [&](int i) { return keys[i]; };
    across_block<16>(count, load, [&](int, float key) { best = Max()(best, ordered(key)); });
    u32 bound = floor_among_threads(best, wanted);
    across_block<16>(count, load, [&](int, float key) {
        if (ordered(key) < bound) return;
        if (u32 place = atomicAdd(&found, 1u); place < blockDim.x) above[place] = ordered(key);
    });
    __syncthreads();
    if (found > blockDim.x) return highest_floor(keys, count, wanted, One());
    return floor_among_threads(threadIdx.x < found ? above[threadIdx.x] : 0, wanted);
}
