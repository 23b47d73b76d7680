// The tokens that share one reading of the weights. A kernel is compiled for TOKENS of them, and a token's arithmetic
// is the same for any TOKENS. A run with fewer repeats its last, and writes no result for the repeats.
#pragma once
#include "common.cuh"

#define FOR_TOKENS(t) _Pragma("unroll") for (int t = 0; t < TOKENS; t++)

constexpr bool ALONE = TOKENS == 1;  // then registers are left to unroll loops

struct alignas(TOKENS < 4 ? 4 * TOKENS : 16) ByToken {
    float of[TOKENS];
};

struct Input {
    const float* values;  // (tokens, stride), filled up with zeros like a matrix's columns
    const float* gain;    // (stride,) filled up likewise, or null for no RMSNorm
    INT size;
    INT stride;
    INT tokens;
    double eps;

    INLINE const float* of(int token) const { return values + min(token, tokens - 1) * stride; }
};

INLINE float add_squares(float sum, float4 v) {
    return fmaf(v.w, v.w, fmaf(v.z, v.z, fmaf(v.y, v.y, fmaf(v.x, v.x, sum))));
}

// The scales of an input's RMSNorm. Every thread gives its sums of squares, and after a barrier any may ask.
struct Norm {
    float* of_warp;  // (TOKENS, 32)

    INLINE Norm(float4* memory) : of_warp((float*)memory) {}
    INLINE float4* end() const { return (float4*)(of_warp + 32 * TOKENS); }

    INLINE void give(const ByToken& squares) const {
        FOR_TOKENS(t) {
            float sum = warp_reduce(squares.of[t], Sum());
            if (LANE == 0) of_warp[32 * t + WARP] = sum;
        }
    }

    INLINE float scale(const Input& x, int token) const {
        if (!x.gain) return 1;
        float squares = 0;
#pragma unroll
        for (int warp = 0; warp < THREADS / 32; warp++) squares += of_warp[32 * token + warp];
        return rsqrtf(fmaf(squares, __fdividef(1, x.size), x.eps));
    }
};

// The experts that the tokens take. Each place of `chosen` has its own run of blocks, and of partial sums.
struct Mixture {
    const int* chosen;     // (tokens, active) as `route` lists them; null if the layer is no mixture
    const float* weights;  // (tokens, stride)
    INT stride;
    INT active;            // 1 if the layer is no mixture
    INT blocks;            // for one expert, or for the whole layer
};

// A block's expert. The blocks of the first token that takes it serve every token that does.
struct Turn {
    int expert = 0;  // -1 where a token takes too few: the block then only clears that token's sums
    int block;       // among the expert's
    int* runs;       // (TOKENS,) each token's place in `chosen`, or -1 if the block does not serve it

    // It is also a barrier.
    INLINE Turn(const Mixture& mixture, int tokens) : block(blockIdx.x) {
        __shared__ int own_runs[TOKENS];
        int token = threadIdx.x, run = token < tokens ? token : -1;
        if (mixture.chosen) {
            await_previous();
            int listed = blockIdx.x / mixture.blocks;
            expert = mixture.chosen[listed], block = blockIdx.x % mixture.blocks;
            run = token == listed / mixture.active ? listed : -1;
#pragma unroll 1
            for (int k = token * mixture.active; token < tokens && k < (token + 1) * mixture.active; k++)
                if (expert >= 0 && mixture.chosen[k] == expert) run = k;
        }
        runs = own_runs;
        if (token < TOKENS) runs[token] = run;
        __syncthreads();
    }

    INLINE bool serves(int token) const { return runs[token] >= 0; }

    INLINE bool needless(const Mixture& mixture) const {
        if (ALONE || !mixture.chosen) return false;
        bool earlier = false;
        for (int token = blockIdx.x / mixture.blocks / mixture.active; token--;) earlier |= serves(token);
        return earlier;
    }
};

// How threads share a block's pairs of a row and a token, for up to MOST rows. A thread keeps to one row, and a warp's
// threads have the same tokens.
template <int MOST> struct Share {
    static constexpr int ROWS = MOST < THREADS ? MOST : THREADS, AT_ONCE = THREADS / ROWS;
    static constexpr int TURNS = (TOKENS + AT_ONCE - 1) / AT_ONCE;

    INLINE static int row() { return threadIdx.x % ROWS; }

    // use(turn, token) for each of this thread's tokens.
    template <class Use> INLINE static void each_token(Use use) {
#pragma unroll
        for (int turn = 0; turn < TURNS; turn++)
            if (int token = turn * AT_ONCE + threadIdx.x / ROWS; token < TOKENS) use(turn, token);
    }
};

// Adds the number of this warp's threads for which `holds`, times `each`, to a count.
INLINE void tally(u64* count, bool holds, i64 each) {
    u32 votes = __ballot_sync(ALL_LANES, holds);
    if (LANE == 0 && votes) atomicAdd(count, u64(__popc(votes) * each));
}
