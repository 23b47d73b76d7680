// The gate-first feed-forward layer for one token. A block owns a slice of the hidden units, one to a thread. It
// computes their gates, lists the live ones in order, and reads only those rows of up and down, into a partial sum
// of its own. `add_partials` then adds the sums in a fixed order.
#include "matvec.cuh"

struct FeedForward {
    Input x;
    Input latent;                 // the gate's input if that is not x: LoPA's V x, or x thinned; else null values
    Matrix gate;
    Matrix up;                    // in a two-matrix layer its data is null, which takes a kernel for casts
    Matrix down;
    const float* threshold;       // (d_ff,)
    float* partials;              // (blocks, columns)
    u64* counts;                  // (COUNTS,)
    INT activation;
    INT up_activation;
    INT skip;
    INT block_rows;               // of the gate; see `Slice`
    INT early_rows;               // likewise
    const int* chosen;            // (active,) for a mixture, as `route` lists them; each has its own run of blocks
    const float* expert_weights;  // (experts,)
    INT expert_units;
    INT expert_blocks;
    // Only the kernels for whole-model casts read the rest. Each may be null.
    const float* gate_bias;             // (d_ff,)
    const float* up_bias;               // (d_ff,)
    const float* down_bias;             // (d_model,)
    const float* thinned_x;             // (d_model,) after its norm and site X
    const float* activation_threshold;  // (d_ff,) site G
    const float* product_threshold;     // (d_ff,) site P
    const Request* sink;                // see `passes_whole`
};

// Lists the rows and values of the threads that keep theirs, in thread order. Returns how many there are.
INLINE int compact(bool keep, int row, float value, int* rows, float* values) {
    __shared__ int kept_by_warp[32];
    u32 keepers = __ballot_sync(ALL_LANES, keep);
    if (LANE == 0) kept_by_warp[WARP] = __popc(keepers);
    __syncthreads();
    int theirs = LANE < WARPS ? kept_by_warp[LANE] : 0;
    int place = __reduce_add_sync(ALL_LANES, LANE < WARP ? theirs : 0) + __popc(keepers & ((1u << LANE) - 1));
    if (keep) rows[place] = row, values[place] = value;
    __syncthreads();
    return __reduce_add_sync(ALL_LANES, theirs);
}

// out = the sum of factors[i] * row rows[i]. A thread owns at most eight columns, so narrow formats fill a block.
INLINE void block_combine(const Matrix& m, const int* rows, const float* factors, int count, float* out) {
    typedef Packet<(BITS >= 16 ? 4 : BITS / 4)> Piece;
    constexpr int IN_FLIGHT = SCALED ? 8 : 10;  // as many as the registers hold
#pragma unroll 1
    FOR_THREADS(index, m.columns / Piece::VALUES) {
        float sums[Piece::VALUES] = {};
#pragma unroll 1
        for (int first = 0; first < count; first += IN_FLIGHT) {
            Piece pieces[IN_FLIGHT];
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++)
                pieces[i].load(m.row(rows[min(first + i, count - 1)]), m.columns, index);
            keep_loads_together();
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++) {
                float factor = (first + i < count ? factors[first + i] : 0) * pieces[i].scale();
#pragma unroll
                for (int j = 0; j < Piece::VALUES; j++) sums[j] += factor * pieces[i].level(j);
            }
        }
#pragma unroll
        for (int j = 0; j < Piece::VALUES; j += 4)
            *(float4*)(out + index * Piece::VALUES + j) = float4{sums[j], sums[j + 1], sums[j + 2], sums[j + 3]};
    }
}

// CAST adds biases and thresholds. It is a separate kernel, so that other models spend no registers on them.
template <bool MIXTURE, bool CAST> INLINE void add_units(const FeedForward& p) {
    Slice units(p.gate, p.block_rows, p.early_rows, shared_memory);
    bool own_input = p.latent.values, mine = threadIdx.x < units.count;
    Staged x(p.up.columns, units.end()), gate_input(p.gate.columns, own_input ? x.end() : x.quads);
    int *rows = (int*)gate_input.end(), unit = units.start + threadIdx.x;
    float *values = (float*)rows + blockDim.x, *partials = values + blockDim.x;

    release_next();
    units.fetch_early(own_input ? p.latent : p.x);
    float threshold = mine && !MIXTURE ? p.threshold[unit] : 0, weight = 1;
    await_previous();
    if (MIXTURE) {
        int expert = p.chosen[blockIdx.x / p.expert_blocks], offset = blockIdx.x % p.expert_blocks * p.block_rows;
        units.start = expert * p.expert_units + offset, unit = units.start + threadIdx.x;
        units.count = expert < 0 ? 0 : max(0, min(p.block_rows, p.expert_units - offset));
        mine = threadIdx.x < units.count;
        if (mine) threshold = p.threshold[unit], weight = p.expert_weights[expert];
    }
    if (own_input) gate_input.fill(p.latent, p.gate.columns);
    x.fill(p.x, p.up.columns);
    units.await_early();
    // LoPA's rows can be too short for two loads from each lane.
    float g = SCALED && p.gate.columns <= 32 * Vector::VALUES
                  ? block_dot<1>(units, p.gate.columns, gate_input, partials)
                  : block_dot<2>(units, p.gate.columns, gate_input, partials);
    float x_scale = x.scale(p.x);
    if (CAST && p.thinned_x) {
        bool lopa = p.latent.gain;
        g = g * gate_input.scale(p.latent) + (lopa ? p.thinned_x[u32(unit) % u32(p.x.size)] : 0);
    } else {
        g = own_input ? g * gate_input.scale(p.latent) + x.at(u32(unit) % u32(p.x.size)) * x_scale : g * x_scale;
    }
    if (CAST && mine && p.gate_bias) g += p.gate_bias[unit];
    float gated = mine ? activate(p.activation, g, threshold) : 0;
    bool thins = CAST && p.thinned_x && !passes_whole(p.sink, 0);
    if (thins && mine) gated = thinned(gated, p.activation_threshold[unit]);
    u32 dead = __ballot_sync(ALL_LANES, mine && gated == 0);
    if (MIXTURE) gated *= weight;

    int live = compact(mine && (gated != 0 || !p.skip), unit, gated, rows, values), kept = live;
    bool has_up = !CAST || p.up.data;
    float lifted = has_up ? block_dot<2>(Listed{p.up, rows, live}, p.up.columns, x, partials) * x_scale : 1;
    mine = threadIdx.x < live;
    if (CAST && mine && p.up_bias) lifted += p.up_bias[rows[threadIdx.x]];
    float hidden = mine && values[threadIdx.x] != 0 ? values[threadIdx.x] * activate(p.up_activation, lifted, 0) : 0;
    if (thins && mine && has_up) hidden = thinned(hidden, p.product_threshold[rows[threadIdx.x]]);
    bool more_zeros = (thins && has_up) || p.up_activation != IDENTITY;
    if (more_zeros) {
        u32 late = __ballot_sync(ALL_LANES, mine && values[threadIdx.x] != 0 && hidden == 0);
        if (LANE == 0 && late) atomicAdd(p.counts + SPARED, u64(__popc(late)) * p.x.size);
    }
    if (p.skip && more_zeros) {
        kept = compact(hidden != 0, mine ? rows[threadIdx.x] : 0, hidden, rows, values);
    } else {
        values[threadIdx.x] = hidden;
        __syncthreads();
    }
    if (LANE == 0 && dead) atomicAdd(p.counts + DEAD, u64(__popc(dead)));
    if (threadIdx.x == 0 && has_up) atomicAdd(p.counts + UP_ROWS, u64(live));
    if (threadIdx.x == 0) atomicAdd(p.counts + DOWN_ROWS, u64(kept));
    block_combine(p.down, rows, values, kept, p.partials + blockIdx.x * p.down.columns);
    if (CAST && p.down_bias && blockIdx.x == 0) {
        __syncthreads();
        FOR_THREADS(i, p.x.size) p.partials[i] += p.down_bias[i];
    }
}

KERNEL(512, 2) feed_forward(FeedForward p) { add_units<false, false>(p); }
KERNEL(512, 2) mix_experts(FeedForward p) { add_units<true, false>(p); }
KERNEL(512, 2) feed_forward_cast(FeedForward p) { add_units<false, true>(p); }
KERNEL(512, 2) mix_experts_cast(FeedForward p) { add_units<true, true>(p); }

struct PartialSums {
    const float* partials;  // (count, columns)
    INT count;
    INT columns;
    float* out;             // (size,)
    INT size;               // of the columns that are not padding
};

// A block adds up 32 columns. It is small, so that the next launches can already sit beside it.
KERNEL(256, 6) add_partials(PartialSums p) {
    constexpr int IN_FLIGHT = 17;  // with eight warps, one round for the 132 blocks of an H100
    __shared__ float of_warp[8][32];
    release_next();
    await_previous();
    int column = blockIdx.x * 32 + LANE;
    if (column >= p.columns) return;
    float sum = WARP == 0 && column < p.size ? p.out[column] : 0;
#pragma unroll 1
    for (int first = WARP; first < p.count; first += IN_FLIGHT * WARPS) {
        float parts[IN_FLIGHT];
#pragma unroll
        for (int k = 0, i = first; k < IN_FLIGHT; k++, i += WARPS)
            parts[k] = i < p.count ? p.partials[i * p.columns + column] : 0;
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; k++) sum += parts[k];
    }
    of_warp[WARP][LANE] = sum;
    __syncthreads();
    if (WARP || column >= p.size) return;
#pragma unroll
    for (int warp = 1; warp < 8; warp++) sum += warp < WARPS ? of_warp[warp][LANE] : 0;
    p.out[column] = sum;
}
