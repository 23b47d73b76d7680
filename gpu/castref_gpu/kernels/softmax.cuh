// The arithmetic of attention: a softmax whose sums grow round by round, and are joined at the end.
#pragma once
#include "stage.cuh"

constexpr int PAGE = 128;
#if CACHE_BITS == 32
typedef float Element;
#else
typedef bf16 Element;
#endif

// Sixteen bytes of a key or of a value.
struct Vector {
    static constexpr int VALUES = 16 / sizeof(Element);
    u32 words[4];

    // It passes the L1 cache, which then keeps the tokens and their page tables.
    INLINE void load(const char* start, int index) {
#ifdef __CUDA_ARCH__
        asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                     : "l"(start + 16 * index));
#else
        load_aligned(words, start + 16 * index, 16);
#endif
    }

    INLINE float level(int i) const {
        u32 word = words[i * 4 / VALUES];
        return CACHE_BITS == 32 ? __uint_as_float(word) : half_of(word, i % 2);
    }
};

// A group of lanes shares a position, each with OWN vectors of its key and of its value.
constexpr int VECTORS = WIDTH / Vector::VALUES, HALF_PAGE_BYTES = PAGE * VECTORS * 16;
constexpr int GROUP = VECTORS > 16 ? 32 : VECTORS > 8 ? 16 : VECTORS > 4 ? 8 : VECTORS > 2 ? 4 : VECTORS;
constexpr int OWN = (VECTORS + GROUP - 1) / GROUP, OWN_VALUES = OWN * Vector::VALUES;
constexpr int GROUPS = THREADS / GROUP, MOST_IN_FLIGHT = OWN > 2 || GROUPS >= PAGE ? 1 : 4 / OWN;
constexpr int IN_FLIGHT =
    GROUPS * MOST_IN_FLIGHT > PAGE ? (PAGE + GROUPS - 1) / GROUPS : MOST_IN_FLIGHT;  // for a group

INLINE int own_vector(int k) { return threadIdx.x % GROUP + k * GROUP; }

// A group's next positions, which are every GROUPS-th. Keys and values are asked for together, so they wait once.
struct Round {
    Vector keys[IN_FLIGHT][OWN], values[IN_FLIGHT][OWN];

    INLINE void load(char* const* table, i64 offset, int first, int stop) {
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            u32 position = min(first + i * GROUPS, stop - 1);
            const char* key = table[position / PAGE] + offset + position % PAGE * VECTORS * 16;
#pragma unroll
            for (int k = 0; k < OWN; k++) {
                int vector = min(own_vector(k), VECTORS - 1);
                keys[i][k].load(key, vector), values[i][k].load(key + HALF_PAGE_BYTES, vector);
            }
        }
    }

    // Takes the i-th from a key and a value that follow each other in shared memory.
    INLINE void replace(int i, const Element* both) {
#pragma unroll
        for (int j = 0; j < 4 * OWN; j++) {
            const u32* key = (const u32*)both + 4 * min(own_vector(j / 4), VECTORS - 1) + j % 4;
            keys[i][j / 4].words[j % 4] = key[0], values[i][j / 4].words[j % 4] = key[4 * VECTORS];
        }
    }
};

// None of them may be NaN.
INLINE float warp_largest(float score) {
    auto flipped = [](int bits) { return bits < 0 ? bits ^ 0x7FFFFFFF : bits; };  // integers in the floats' order
    return __uint_as_float(flipped(__reduce_max_sync(ALL_LANES, flipped(__float_as_uint(score)))));
}

// A softmax's sums over some positions: the mixed values, and then the largest score and the weights' sum.
constexpr int PART = WIDTH + 4;

// A softmax's sums so far, relative to its largest score.
struct Mix {
    float largest = -3e38f, total = 0, values[OWN_VALUES] = {};

    INLINE void raise(float score) {
        float shrink = __expf(largest - score);
        largest = score, total = __fmul_rn(total, shrink);
#pragma unroll
        for (int j = 0; j < OWN_VALUES; j++) values[j] = __fmul_rn(values[j], shrink);
    }

    // Only the round's first `count` positions exist.
    INLINE void add(const Round& round, int count, const float* query, float cap) {
        float scores[IN_FLIGHT] = {}, best = largest;
#pragma unroll
        for (int j = 0; j < OWN_VALUES; j++) {
            int k = j / Vector::VALUES, vector = own_vector(k);
            float asked = vector < VECTORS ? query[vector * Vector::VALUES + j % Vector::VALUES] : 0;
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++)
                scores[i] = fmaf(asked, round.keys[i][k].level(j % Vector::VALUES), scores[i]);
        }
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            for (int distance = GROUP / 2; distance; distance >>= 1)
                scores[i] += __shfl_xor_sync(ALL_LANES, scores[i], distance);
            scores[i] = capped(scores[i], cap);
            if (i < count) best = fmaxf(best, scores[i]);
        }
        raise(best);
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            if (i >= count) break;
            float weight = __expf(scores[i] - largest);
            total += weight;
#pragma unroll
            for (int j = 0; j < OWN_VALUES; j++)
                values[j] = fmaf(weight, round.values[i][j / Vector::VALUES].level(j % Vector::VALUES), values[j]);
        }
    }

    // Joins the warp's groups, and writes their values, their largest score and their weights' sum.
    INLINE void write(float* out) {
        raise(warp_largest(largest));
        for (int distance = GROUP; distance < 32; distance *= 2) {
            total += __shfl_xor_sync(ALL_LANES, total, distance);
#pragma unroll
            for (int j = 0; j < OWN_VALUES; j++) values[j] += __shfl_xor_sync(ALL_LANES, values[j], distance);
        }
        if (LANE == 0) out[WIDTH] = largest, out[WIDTH + 1] = total;
#pragma unroll
        for (int j = 0; j < OWN_VALUES; j++)
            if (int vector = own_vector(j / Vector::VALUES); LANE < GROUP && vector < VECTORS)
                out[vector * Vector::VALUES + j % Vector::VALUES] = values[j];
    }
};

// Joins the first `count` parts in their order, and calls use(i, mixed value i, the largest score, the weights' sum).
template <class Use> INLINE void join(const float (&parts)[WORKING_WARPS][PART], int count, Use use) {
#pragma unroll 1
    for (int first = 32 * WARP; first < WIDTH; first += THREADS) {
        int i = min(first + LANE, WIDTH - 1), own = min(LANE, count - 1);
        float largest = warp_largest(parts[own][WIDTH]), weight = __expf(parts[own][WIDTH] - largest);
        float total = warp_reduce(LANE < count ? __fmul_rn(weight, parts[own][WIDTH + 1]) : 0, Sum());
        float mixed = sum_in_pairs<WORKING_WARPS>([&](int part) {
            return __fmul_rn(__shfl_sync(ALL_LANES, weight, part), part < count ? parts[part][i] : 0);
        });
        if (first + LANE < WIDTH) use(i, mixed, largest, total);
    }
}
