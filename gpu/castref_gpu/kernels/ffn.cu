// The gate-first feed-forward layer for one token. A block owns a slice of the hidden units, one to a thread. It
// computes their gates, lists the live ones in order, and reads only those rows of up and down, into a partial sum
// of its own. `add_partials` then adds the sums in a fixed order.
#include "matvec.cuh"

struct FeedForward {
    Input x, latent;  // latent is LoPA's V x, with null values for a standard gate
    Matrix gate, up, down;
    const float* threshold;
    float* partials;  // (blocks, columns)
    u64* counts;      // zeros of the gate, rows of up read, rows of down read
    i64 activation, up_activation;
    i64 ahead;  // bytes that a block prefetches of each matrix
    i64 skip;
};

// Lists the rows and values of the threads that keep theirs, in thread order. Returns how many there are.
INLINE int compact(bool keep, int row, float value, int* rows, float* values) {
    __shared__ int kept_by_warp[32];
    u32 keepers = __ballot_sync(ALL_LANES, keep);
    if (LANE == 0) kept_by_warp[WARP] = __popc(keepers);
    __syncthreads();
    int place = __popc(keepers & ((1u << LANE) - 1)), total = 0;
    for (int warp = 0; warp < WARPS; warp++) {
        place += warp < WARP ? kept_by_warp[warp] : 0;
        total += kept_by_warp[warp];
    }
    if (keep) rows[place] = row, values[place] = value;
    __syncthreads();
    return total;
}

INLINE void prefetch_rows(const Matrix& m, const int* rows, int count, i64 bytes) {
    for (int i = WARP; i < count && (i + 1) * m.stride <= bytes; i += WARPS) prefetch(m.row(rows[i]), m.stride);
}

// out = the sum of factors[i] * row rows[i]. A thread owns at most eight columns, so that narrow formats fill a block.
INLINE void block_combine(const Matrix& m, const int* rows, const float* factors, int count, float* out) {
    typedef Packet<(BITS >= 16 ? 4 : BITS / 4)> Piece;
    constexpr int IN_FLIGHT = 8;
    FOR_THREADS(index, m.columns / Piece::VALUES) {
        float sums[Piece::VALUES] = {};
        for (int first = 0; first < count; first += IN_FLIGHT) {
            Piece pieces[IN_FLIGHT];
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++)
                if (first + i < count) pieces[i].load(m.row(rows[first + i]), m.columns, index);
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++) {
                if (first + i >= count) break;
                float factor = factors[first + i] * pieces[i].scale();
#pragma unroll
                for (int j = 0; j < Piece::VALUES; j++) sums[j] += factor * pieces[i].level(j);
            }
        }
#pragma unroll
        for (int j = 0; j < Piece::VALUES; j += 4)
            *(float4*)(out + index * Piece::VALUES + j) = float4{sums[j], sums[j + 1], sums[j + 2], sums[j + 3]};
    }
}

KERNEL(512, 2) feed_forward(FeedForward p) {
    Slice units(p.up.rows);
    bool lopa = p.latent.values, mine = threadIdx.x < units.count;
    int unit = units[threadIdx.x];
    float4* latent_memory = shared_memory + p.up.columns / 4;
    int* rows = (int*)(latent_memory + (lopa ? p.gate.columns / 4 : 0));
    float *values = (float*)rows + blockDim.x, *partials = values + blockDim.x;

    prefetch_slice(p.gate, units, p.ahead);
    float threshold = mine ? p.threshold[unit] : 0;
    release_next();
    await_previous();
    Staged x(p.x, p.up.columns, shared_memory);
    float g = block_dot(p.gate, units, units.count, lopa ? Staged(p.latent, p.gate.columns, latent_memory) : x, partials);
    if (lopa) g += x.at(unit % int(p.x.size));
    float gated = mine ? activate(p.activation, g, threshold) : 0;
    u32 dead = __ballot_sync(ALL_LANES, mine && gated == 0);
    if (LANE == 0 && dead) atomicAdd(p.counts, u64(__popc(dead)));

    int live = compact(mine && (gated != 0 || !p.skip), unit, gated, rows, values), kept = live;
    bool second_skip = p.skip && p.up_activation != IDENTITY;
    prefetch_rows(p.up, rows, live, p.ahead);
    if (!second_skip) prefetch_rows(p.down, rows, live, p.ahead);
    float lifted = activate(p.up_activation, block_dot(p.up, rows, live, x, partials), 0);
    mine = threadIdx.x < live;
    float hidden = mine && values[threadIdx.x] != 0 ? values[threadIdx.x] * lifted : 0;
    if (second_skip) {
        kept = compact(hidden != 0, mine ? rows[threadIdx.x] : 0, hidden, rows, values);
    } else {
        values[threadIdx.x] = hidden;
        __syncthreads();
    }
    if (threadIdx.x == 0) atomicAdd(p.counts + 1, u64(live)), atomicAdd(p.counts + 2, u64(kept));
    block_combine(p.down, rows, values, kept, p.partials + blockIdx.x * p.down.columns);
}

struct PartialSums {
    const float* partials;  // (count, columns)
    i64 count, columns;
    float* out;
    i64 size;  // of the columns that are not padding
};

// A block adds up 32 columns.
KERNEL(512, 4) add_partials(PartialSums p) {
    __shared__ float of_warp[16][32];
    release_next();
    await_previous();
    int column = blockIdx.x * 32 + LANE;
    float sum = WARP == 0 ? p.out[column] : 0;
#pragma unroll 9
    for (int i = WARP; i < p.count; i += WARPS) sum += p.partials[i * p.columns + column];
    of_warp[WARP][LANE] = sum;
    __syncthreads();
    if (WARP == 0 && column < p.size) {
        for (int warp = 1; warp < WARPS; warp++) sum += of_warp[warp][LANE];
        p.out[column] = sum;
    }
}
