// Turns the low-bit head's scores into logits, in place, by rescoring the top k rows. FORMAT is the exact head's.
#include "formats.cuh"
#include "select.cuh"

struct Cutoff {
    const float* scores;  // (T, stride) of the low-bit head
    i64 stride;
    INT vocab_size;
    INT exact_rows;
    const float* x;  // (T, x_stride) after the final norm
    i64 x_stride;
    const float* mean;   // (x_stride,) the head's mean row, padded with zeros
    u32* floors;         // (T,) the `ordered` score of the last of the best rows
    float* mean_scores;  // (T,)
};

// One token a block.
KERNEL(1024, 1) find_cutoff(Cutoff p) {
    release_next();
    await_previous();
    u32 floor = floor_of_best(p.scores + blockIdx.x * p.stride, p.vocab_size, p.exact_rows);
    float score = 0;
    FOR_THREADS(i, p.x_stride) score += p.x[blockIdx.x * p.x_stride + i] * p.mean[i];
    score = block_reduce(score, Sum());
    if (threadIdx.x == 0) p.floors[blockIdx.x] = floor, p.mean_scores[blockIdx.x] = score;
}

struct Rescore {
    Matrix head;
    float* logits;  // (T, stride)
    i64 stride;
    const float* x;            // (T, columns) after the final norm
    const u32* floors;         // (T,)
    const float* mean_scores;  // (T,)
    u64* counts;               // (T, COUNTS)
    INT token_blocks;          // enough for a thread to each row
    Trace trace;
};

// A warp scores the best of its 32 rows in turn. They lie far apart, since likely tokens have neighbouring ids.
KERNEL(256, 4) rescore(Rescore p) {
    release_next();
    await_previous();
    int token = blockIdx.x / p.token_blocks, first = blockIdx.x % p.token_blocks * WARPS + WARP;
    int apart = p.token_blocks * WARPS, own = first + LANE * apart;
    float* logits = p.logits + token * p.stride;
    const float* x = p.x + i64(token) * p.head.columns;
    bool mine = own < p.head.rows;
    float score = mine ? logits[own] : 0, logit = score + p.mean_scores[token];
    u32 best = __ballot_sync(ALL_LANES, mine && score == score && ordered(score) >= p.floors[token]);
#pragma unroll 1
    for (int lane = 0; lane < 32; lane++) {
        if (!(best >> lane & 1)) continue;
        float sum = 0;
#pragma unroll 4
        for (int index = LANE; index < p.head.columns / Packet<4>::VALUES; index += 32) {
            Packet<4> weights;
            weights.load(p.head.row(first + lane * apart), index);
            float dot = 0;
#pragma unroll
            for (int j = 0; j < Packet<4>::VALUES; j++) dot += weights.level(j) * x[index * Packet<4>::VALUES + j];
            sum += dot * weights.scale();
        }
        sum = warp_reduce(sum, Sum());
        if (LANE == lane) logit = sum, p.trace.record(token, own, sum);
    }
    if (mine) logits[own] = logit;
    if (LANE == 0 && best) atomicAdd(p.counts + BYTES, u64(__popc(best)) * p.head.row_bytes);
}
