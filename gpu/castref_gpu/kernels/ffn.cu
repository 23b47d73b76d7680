// The gate-first feed-forward layer for one token, in two launches.
#include "matvec.cuh"

// The sum of `count` over the threads before this one, and over all. A barrier must separate two calls.
INLINE int block_offset(int count, int& total) {
    __shared__ int of_warp[32];
    int through = count;
    for (int distance = 1; distance < 32; distance <<= 1) {
        int below = __shfl_up_sync(ALL_LANES, through, distance);
        through += LANE >= distance ? below : 0;
    }
    if (LANE == 31) of_warp[WARP] = through;
    __syncthreads();
    int theirs = LANE < WARPS ? of_warp[LANE] : 0;
    total = __reduce_add_sync(ALL_LANES, theirs);
    return __reduce_add_sync(ALL_LANES, LANE < WARP ? theirs : 0) + through - count;
}

INLINE void prefetch_rows(const Matrix& m, const int* rows, int count, int bytes) {
#pragma unroll 1
    for (int i = WARP; i < count && (i + 1) * m.stride <= bytes; i += WARPS) prefetch(m.row(rows[i]), m.stride);
}

INLINE void tally(u64* count, bool condition) {
    u32 votes = __ballot_sync(ALL_LANES, condition);
    if (LANE == 0 && votes) atomicAdd(count, u64(__popc(votes)));
}

struct GateAndUp {
    Input x, latent;  // latent is LoPA's V x, with null values for a standard gate
    Matrix gate, up, down;
    const float* threshold;
    float* hidden;        // (H,) written where a unit is listed
    unsigned char* live;  // (H,) whether a unit's row of down is needed
    u64* counts;          // zeros of the gate, rows of up read, rows of down read
    INT activation, up_activation, skip, block_rows;
    INT ahead, ahead_up, ahead_down;  // bytes that a block prefetches of each matrix
    INT rolling;
    float* partials;
};

INLINE void block_combine(const Matrix& m, const int* rows, const float* factors, int count, float* out) {
    typedef Packet<(BITS >= 16 ? 4 : BITS / 4)> Piece;
    constexpr int IN_FLIGHT = 8;
#pragma unroll 1
    FOR_THREADS(index, m.columns / Piece::VALUES) {
        float sums[Piece::VALUES] = {};
#pragma unroll 1
        for (int first = 0; first < count; first += IN_FLIGHT) {
            Piece pieces[IN_FLIGHT];
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++) pieces[i].load(m.row(rows[min(first + i, count - 1)]), m.columns, index);
            __syncwarp(__activemask());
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

// A block owns a slice of the hidden units, one to a thread. It computes their gates, lists the live ones in
// order, and reads only those rows of up. Meanwhile their rows of down are on their way to L2.
KERNEL(1024, 1) gate_and_up(GateAndUp p) {
    Slice units(p.up.rows, p.block_rows);
    bool lopa = p.latent.values, mine = threadIdx.x < units.count;
    Staged x(p.up.columns, shared_memory), gate_input(p.gate.columns, lopa ? x.end() : x.quads);
    int *rows = (int*)gate_input.end(), unit = units[threadIdx.x];
    float *gates = (float*)rows + blockDim.x, *partials = gates + blockDim.x;

    prefetch_slice(p.gate, units, lopa ? p.latent : p.x, p.ahead);
    float threshold = mine ? p.threshold[unit] : 0;
    release_next();
    await_previous();
    if (lopa) gate_input.fill(p.latent, p.gate.columns);
    x.fill(p.x, p.up.columns);
    __syncthreads();
    float g = block_dot(p.gate, units, units.count, gate_input, partials, p.rolling) * gate_input.scale(lopa ? p.latent : p.x);
    if (lopa) g += x.at(u32(unit) % u32(p.x.size)) * x.scale(p.x);
    float gated = mine ? activate(p.activation, g, threshold) : 0;
    bool listed = mine && (gated != 0 || !p.skip);
    int count, place = block_offset(listed, count);
    if (listed) rows[place] = unit, gates[place] = gated;
    else if (mine) p.live[unit] = 0;
    __syncthreads();
    prefetch_rows(p.up, rows, count, p.ahead_up);
    prefetch_rows(p.down, rows, count, p.ahead_down);
    tally(p.counts, mine && gated == 0), tally(p.counts + 1, listed);

    float lifted = activate(p.up_activation, block_dot(p.up, rows, count, x, partials, p.rolling) * x.scale(p.x), 0);
    listed = threadIdx.x < count;
    float hidden = listed && gates[threadIdx.x] != 0 ? gates[threadIdx.x] * lifted : 0;
    bool needed = listed && (hidden != 0 || !p.skip || p.up_activation == IDENTITY);
    if (listed) p.hidden[rows[threadIdx.x]] = hidden, p.live[rows[threadIdx.x]] = needed;
    tally(p.counts + 2, needed);
    if (p.partials) {
        gates[threadIdx.x] = hidden;
        __syncthreads();
        block_combine(p.down, rows, gates, count, p.partials + blockIdx.x * p.down.columns);
    }
}

struct Down {
    Matrix down;
    const float* hidden;
    const uint4* live;  // filled up with zeros to a multiple of 32
    float* out;
    INT size, skip;  // size counts the columns that are not padding
};

// Bit i says whether the i-th of 16 flags is set.
INLINE u32 as_bits(uint4 flags) {
    constexpr u32 GATHER = 0x01020408;
    return flags.x * GATHER >> 24 | flags.y * GATHER >> 24 << 4 | flags.z * GATHER >> 24 << 8 | flags.w * GATHER >> 24 << 12;
}

// A block owns 32 columns, and adds every live row's share of them to the output. So no sum crosses blocks.
KERNEL(1024, 1) down(Down p) {
    typedef Packet<(BITS >= 16 ? 4 : BITS / 4)> Piece;
    constexpr int ROW_LANES = 32 / Piece::VALUES, IN_FLIGHT = BITS >= 16 ? 7 : 8;
    unsigned short* list = (unsigned short*)shared_memory;
    int piece = blockIdx.x * ROW_LANES + threadIdx.x % ROW_LANES, groups = blockDim.x / ROW_LANES;
    int column = blockIdx.x * 32 + threadIdx.x;
    release_next();
    await_previous();
    if (blockIdx.x * 32 >= p.size) return;
    float total = WARP == 0 ? p.out[column] : 0, sums[Piece::VALUES] = {};
#pragma unroll 1
    for (int start = 0; start < p.down.rows; start += 32 * blockDim.x) {
        int count = min(p.down.rows - start, 32 * int(blockDim.x)), own = 32 * threadIdx.x;
        if (p.skip) {
            u32 bits = own < count ? as_bits(p.live[(start + own) / 16]) | as_bits(p.live[(start + own) / 16 + 1]) << 16 : 0;
#pragma unroll 1
            for (int place = block_offset(__popc(bits), count); bits; bits &= bits - 1) list[place++] = own + __ffs(bits) - 1;
            __syncthreads();
        }
#pragma unroll 1
        for (int first = WARP * (32 / ROW_LANES); first < count; first += IN_FLIGHT * groups) {
            Piece pieces[IN_FLIGHT];
            float factors[IN_FLIGHT];
#pragma unroll
            for (int k = 0, i = first + LANE / ROW_LANES; k < IN_FLIGHT; k++, i += groups) {
                int unit = start + (p.skip ? list[min(i, count - 1)] : min(i, count - 1));
                pieces[k].load_shared_line(p.down.row(unit), p.down.columns, piece);
                factors[k] = i < count ? p.hidden[unit] : 0;
            }
            __syncwarp();
#pragma unroll
            for (int k = 0; k < IN_FLIGHT; k++) {
                float factor = factors[k] * pieces[k].scale();
#pragma unroll
                for (int j = 0; j < Piece::VALUES; j++) sums[j] += factor * pieces[k].level(j);
            }
        }
    }
    // Lanes trade halves of their sums until each has one column, as in block_dot.
    int held = LANE % ROW_LANES * Piece::VALUES;
#pragma unroll
    for (int half = Piece::VALUES / 2, distance = 16; half; half /= 2, distance /= 2) {
        bool upper = LANE & distance;
        held += upper * half;
#pragma unroll
        for (int j = 0; j < half; j++)
            sums[j] = (upper ? sums[j + half] : sums[j]) + __shfl_xor_sync(ALL_LANES, upper ? sums[j] : sums[j + half], distance);
    }
    __shared__ float of_warp[32][32];
    of_warp[WARP][held] = sums[0];
    __syncthreads();
    if (WARP || column >= p.size) return;
#pragma unroll 8
    for (int warp = 0; warp < WARPS; warp++) total += of_warp[warp][LANE];
    p.out[column] = total;
}

struct PartialSums {
    const float* partials;  // (count, columns)
    INT count, columns;
    float* out;
    INT size;  // of the columns that are not padding
};

// A block adds up 32 columns.
KERNEL(512, 2) add_partials(PartialSums p) {
    __shared__ float of_warp[16][32];
    release_next();
    await_previous();
    int column = blockIdx.x * 32 + LANE;
    if (column >= p.columns) return;
    float sum = WARP == 0 ? p.out[column] : 0;
#pragma unroll 1
    for (int first = WARP; first < p.count; first += 17 * WARPS) {
        float v[17];
#pragma unroll
        for (int k = 0; k < 17; k++) v[k] = first + k * WARPS < p.count ? p.partials[(first + k * WARPS) * p.columns + column] : 0;
#pragma unroll
        for (int k = 0; k < 17; k++) sum += v[k];
    }
    of_warp[WARP][LANE] = sum;
    __syncthreads();
    if (WARP == 0 && column < p.size) {
#pragma unroll 5
        for (int warp = 1; warp < WARPS; warp++) sum += of_warp[warp][LANE];
        p.out[column] = sum;
    }
}
