// The tokens that share one reading of the weights. A kernel is compiled for TOKENS of them, and a token's arithmetic
// is the same for any TOKENS. A batch with fewer repeats its last, and writes no result for the repeats.
#pragma once
#include "stage.cuh"

#define FOR_TOKENS(t) _Pragma("unroll") for (int t = 0; t < TOKENS; t++)

constexpr bool ALONE = TOKENS == 1;  // then registers are left to unroll loops

typedef Floats<TOKENS> ByToken;

struct Input {
    const float* values;  // (tokens, stride), padded with zeros like a matrix's columns
    const float* gain;    // (stride,) padded likewise, or null for no RMSNorm
    INT size;             // in the persistent kernel a multiple of 4, since no stage sends the padding
    INT stride;
    INT tokens;
    double eps;

    INLINE const float* of(int token) const { return values + (ALONE ? 0 : min(token, tokens - 1) * stride); }
};

INLINE float add_squares(float sum, const Quad& v) {
    return fmaf(v.of[3], v.of[3], fmaf(v.of[2], v.of[2], fmaf(v.of[1], v.of[1], fmaf(v.of[0], v.of[0], sum))));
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
        float squares = sum_in_pairs<WORKING_WARPS>([&](int warp) { return of_warp[32 * token + warp]; });
        return rsqrtf(fmaf(squares, 1.0f / x.size, x.eps));
    }
};

// The experts that the tokens take. Each place of `chosen` has its own run of blocks, and of partial sums.
struct Mixture {
    const int* chosen;     // (tokens, active) as `route` lists them; null if the layer is no mixture
    const float* weights;  // (tokens, stride)
    INT stride;
    INT active;  // 1 if the layer is no mixture
    INT blocks;  // for one expert, or for the whole layer
};

// A block's expert. The blocks of the first token that takes it serve every token that does.
struct Turn {
    int expert = 0;  // -1 where a token takes too few: the block then only clears that token's sums
    int block;       // among the expert's
    int tokens;
    int* runs = nullptr;    // (TOKENS,) in a mixture: see `run`
    bool needless = false;  // whether an earlier token's blocks do the work

    // In a mixture it is also a barrier of the whole block, so the persistent kernel takes none.
    INLINE Turn(const Mixture& mixture, int tokens, const Stage& stage) : block(stage.block), tokens(tokens) {
        if (!mixture.chosen) return;
        stage.await_launch();
        int listed = block / mixture.blocks, asking = listed / mixture.active;
        int token = threadIdx.x, run = token == asking ? listed : -1;
        expert = mixture.chosen[listed], block %= mixture.blocks, runs = shared_runs();
#pragma unroll 1
        for (int k = token * mixture.active; token < tokens && k < (token + 1) * mixture.active; k++)
            if (expert >= 0 && mixture.chosen[k] == expert) run = k;
        if (token < TOKENS) runs[token] = run;
        __syncthreads();
        for (int earlier = 0; !ALONE && earlier < asking; earlier++) needless |= serves(earlier);
    }
    INLINE static int* shared_runs() {
        __shared__ int runs[TOKENS];
        return runs;
    }

    // A token's place in `chosen`, or -1 if the block does not serve it.
    INLINE int run(int token) const { return runs ? runs[token] : ALONE || token < tokens ? token : -1; }
    INLINE bool serves(int token) const { return run(token) >= 0; }
};

// How threads share a block's pairs of a row and a token, for up to MOST rows. A thread keeps to one row, and a warp's
// threads have the same tokens.
template <int MOST> struct Share {
    static constexpr int ROWS = MOST < THREADS ? MOST : THREADS, AT_ONCE = THREADS / ROWS;
    static constexpr int TURNS = (TOKENS + AT_ONCE - 1) / AT_ONCE;

    INLINE static int row() { return threadIdx.x % ROWS; }
    INLINE static int token(int turn) { return turn * AT_ONCE + threadIdx.x / ROWS; }

    // use(turn, token) for each of this thread's tokens.
    template <class Use> INLINE static void each_token(Use use) {
#pragma unroll
        for (int turn = 0; turn < TURNS; turn++)
            if (token(turn) < TOKENS) use(turn, ALONE ? 0 : token(turn));
    }

    // Every worker says whether its tokens need its row. `votes` has a word for each warp.
    INLINE static void vote(u32* votes, bool needed) {
        u32 own = __ballot_sync(ALL_LANES, needed);
        if (LANE == 0) votes[WARP] = own;
    }

    // After a barrier: whether some token needs each of the 32 rows of that word.
    INLINE static u32 needed(const u32* votes, int word) {
        u32 bits = 0;
#pragma unroll
        for (int k = 0; k < min(TOKENS, AT_ONCE); k++) bits |= votes[k * (ROWS / 32) + word];
        return bits;
    }
};

// What a block counts. It reaches global memory in one addition, since all blocks' go to one place and queue there.
namespace tallies {
INLINE u32* own() {
    __shared__ u32 counts[TOKENS * COUNTS];
    return counts;
}

// A barrier must follow.
INLINE void clear() {
    if (threadIdx.x < TOKENS * COUNTS) own()[threadIdx.x] = 0;
}

INLINE void add(int token, Count count, u32 amount) { atomicAdd(own() + token * COUNTS + count, amount); }

// Adds `each` for every thread of this warp for which `holds`.
INLINE void add_each(int token, Count count, bool holds, u32 each) {
    u32 votes = __ballot_sync(ALL_LANES, holds);
    if (LANE == 0 && votes) add(token, count, __popc(votes) * each);
}

// All workers call it, at least once a layer. `counts` is (tokens, COUNTS).
INLINE void hand_in(u64* counts) {
    sync_workers();
    if (int i = THREADS - 1 - threadIdx.x; i < TOKENS * COUNTS)
        if (u32 amount = atomicExch(own() + i, 0)) atomicAdd(counts + i, u64(amount));
}
}  // namespace tallies
