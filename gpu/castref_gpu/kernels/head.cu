// Turns the low-bit head's scores into logits, in place, by rescoring the top k rows. FORMAT is the exact head's.
#include "formats.cuh"
#include "select.cuh"

constexpr int DIGIT_BITS = 11, BINS = 1 << DIGIT_BITS;

// The `ordered` score of the last of the best rows is found a digit at a time, from the top, in a launch for each.
struct Cutoff {
    const float* scores;  // (T, stride) of the low-bit head
    i64 stride;
    INT vocab_size;
    INT exact_rows;
    INT shift;  // of this digit: 22, 11 and then 0
    INT token_blocks;
    u32* bins;  // (T, BINS + 2) counts of the digit's values, of the blocks that are done, and of the rows still wanted
    u32* floors;     // (T,) the digits so far
    const float* x;  // (T, x_stride) after the final norm
    i64 x_stride;
    const float* mean;   // (x_stride,) the head's mean row, padded with zeros
    float* mean_scores;  // (T,)
};

// The sum of the values of this thread and of all before it. The whole block calls this.
INLINE u32 running_total(u32 value) {
    __shared__ u32 of_warp[32];
    for (int distance = 1; distance < 32; distance *= 2) {
        u32 before = __shfl_sync(ALL_LANES, value, max(LANE - distance, 0));
        if (LANE >= distance) value += before;
    }
    if (LANE == 31) of_warp[WARP] = value;
    __syncthreads();
    return value + __reduce_add_sync(ALL_LANES, LANE < WARP ? of_warp[LANE] : 0);
}

// Each block counts some of a token's scores. The last to end chooses the digit, and clears the counts.
KERNEL(1024, 1) narrow_cutoff(Cutoff p) {
    __shared__ u32 counts[BINS];
    __shared__ bool last;
    release_next();
    int token = blockIdx.x / p.token_blocks, block = blockIdx.x % p.token_blocks;
    u32 *bins = p.bins + token * (BINS + 2), *arrived = bins + BINS, *still_wanted = arrived + 1;
    FOR_THREADS(bin, BINS) counts[bin] = 0;
    __syncthreads();
    await_previous();
    bool first = p.shift + DIGIT_BITS >= 32;
    u32 known = first ? 0 : ~0u << (p.shift + DIGIT_BITS), floor = first ? 0 : p.floors[token];
    u32 wanted = first ? p.exact_rows : *still_wanted;
    in_batches<4, int>(
        block * THREADS + threadIdx.x, p.vocab_size, p.token_blocks * THREADS,
        [&](int i) { return ordered(p.scores[token * p.stride + i]); },
        [&](int, u32 key) {
            if ((key & known) == floor) atomicAdd(counts + (key >> p.shift) % BINS, 1u);
        });
    if (first && block == p.token_blocks - 1) {
        float score = 0;
        FOR_THREADS(i, p.x_stride) score += p.x[token * p.x_stride + i] * p.mean[i];
        score = block_reduce(score, Sum());
        if (threadIdx.x == 0) p.mean_scores[token] = score;
    }
    __syncthreads();
    FOR_THREADS(bin, BINS)
        if (counts[bin]) atomicAdd(bins + bin, counts[bin]);
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) last = atomicInc(arrived, p.token_blocks - 1) == p.token_blocks - 1;
    __syncthreads();
    if (!last) return;

    __threadfence();
    FOR_THREADS(bin, BINS) counts[bin] = atomicExch(bins + bin, 0);
    __syncthreads();
    int each = BINS / THREADS, top = BINS - 1 - each * threadIdx.x;
    u32 own = 0;
    for (int k = 0; k < each; k++) own += counts[top - k];
    u32 above = running_total(own) - own;
    for (int bin = top; bin > top - each; above += counts[bin--])
        if (above < wanted && wanted <= above + counts[bin])
            p.floors[token] = floor | u32(bin) << p.shift, *still_wanted = wanted - above;
}

struct Rescore {
    Matrix head;
    float* logits;  // (T, stride)
    i64 stride;
    const float* x;            // (T, columns) after the final norm
    const u32* floors;         // (T,)
    const float* mean_scores;  // (T,)
    u64* counts;               // (T, COUNTS)
    INT token_blocks;          // at least enough for a thread to each row
    Trace trace;
};

// A block lists the best of its rows, and its warps score them in turn. Its rows lie far apart, since likely tokens
// have neighbouring ids.
KERNEL(256, 4) rescore(Rescore p) {
    __shared__ int listed[256], count;
    release_next();
    if (threadIdx.x == 0) count = 0;
    __syncthreads();
    await_previous();
    int token = blockIdx.x / p.token_blocks, own = blockIdx.x % p.token_blocks + threadIdx.x * p.token_blocks;
    float* logits = p.logits + token * p.stride;
    float4* x = shared_memory;
    auto load_input = [&](int i) { return ((const float4*)(p.x + i64(token) * p.head.columns))[i]; };
    across_block<4>(p.head.columns / 4, load_input, [&](int i, float4 values) { x[i] = values; });
    if (own < p.head.rows) {
        float score = logits[own];
        if (score == score && ordered(score) >= p.floors[token]) listed[atomicAdd(&count, 1)] = own;
        else logits[own] = score + p.mean_scores[token];
    }
    __syncthreads();
    typedef Packet<QUANTISED ? 1 : 4> Weights;
#pragma unroll 1
    for (int i = WARP; i < count; i += WARPS) {
        const char* row = p.head.row(listed[i]);
        auto load = [&](int index) {
            Weights weights;
            return weights.load(row, index), weights;
        };
        float sum = 0;
        across_warp<QUANTISED ? 16 : 4>(p.head.columns / Weights::VALUES, load, [&](int index, const Weights& weights) {
            float dot = 0;
#pragma unroll
            for (int j = 0; j < Weights::VALUES; j += 4) {
                float4 v = x[(index * Weights::VALUES + j) / 4];
                dot += weights.level(j) * v.x + weights.level(j + 1) * v.y + weights.level(j + 2) * v.z +
                       weights.level(j + 3) * v.w;
            }
            sum += dot * weights.scale();
        });
        sum = warp_reduce(sum, Sum());
        if (LANE == 0) logits[listed[i]] = sum, p.trace.record(token, listed[i], sum);
    }
    if (threadIdx.x == 0 && count) atomicAdd(p.counts + BYTES, u64(count) * p.head.row_bytes);
}
