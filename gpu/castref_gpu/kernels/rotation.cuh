// The rotation of a graded row: a Hadamard transform of each part, and then a Hartley transform across the parts.
#pragma once
#include "stage.cuh"

// Where a column lies in a row in shared memory. The gaps keep the transform clear of bank conflicts.
INLINE int spread(u32 column) { return column + column / 32 * 4; }

// The transform of eight values, from its step `first` on.
INLINE void butterflies(Floats<8>& values, int first) {
#pragma unroll
    for (int step = 0; step < 3; step++)
#pragma unroll
        for (int pair = 0; pair < 4 && step >= first; pair++) {
            int span = 1 << step, low = 2 * pair - pair % span;
            float a = values.of[low], b = values.of[low + span];
            values.of[low] = a + b, values.of[low + span] = a - b;
        }
}

// Transforms each `part` of a spread row in place, without scaling. With WHOLE, the row starts as integers. All
// workers call it after a barrier, and it ends with one.
template <bool WHOLE> INLINE void hadamard(float* row, int size, int part) {
#pragma unroll 1
    FOR_THREADS(run, size / 8) {
        Floats<8> values = *(const Floats<8>*)(row + spread(8 * run));
#pragma unroll
        for (int k = 0; k < 8 && WHOLE; k++) values.of[k] = int(__float_as_uint(values.of[k]));
        butterflies(values, 0), *(Floats<8>*)(row + spread(8 * run)) = values;
    }
    sync_workers();
    for (int done = 3, steps = __popc(part - 1); done < steps; done += 3) {
        int shift = min(done, steps - 3), within = (1 << shift) - 1;
#pragma unroll 1
        FOR_THREADS(i, size / 8) {
            float* first = row + spread((i & ~within) * 8 + (i & within));
            Floats<8> values;
#pragma unroll
            for (int k = 0; k < 8; k++) values.of[k] = first[spread(k << shift)];
            butterflies(values, done - shift);
#pragma unroll
            for (int k = 0; k < 8; k++) first[spread(k << shift)] = values.of[k];
        }
        sync_workers();
    }
}

// Entry (a, b) of the Hartley matrix is entry a b, modulo `odd`, of this table. A barrier must follow.
INLINE void fill_hartley(float* table, int odd) {
#pragma unroll 1
    FOR_THREADS(k, odd > 1 ? odd : 0) table[k] = 1.41421356f * cospif(2.0f * k / odd - 0.25f);
}

struct Rotation {
    INT size;     // the columns, padded to whole pieces
    INT odd;      // its odd factor
    double unit;  // one over its root

    INLINE int part() const { return size / odd; }
    INLINE float gain() const { return unit; }

    // Neighbouring columns of a row that `hadamard` has left. They still lack the `gain`.
    template <int COUNT> INLINE Floats<COUNT> across(const float* row, const float* table, u32 column) const {
        if (odd == 1) return *(const Floats<COUNT>*)(row + spread(column));
        Floats<COUNT> sums = {};
        int own = column / part(), entry = 0;
#pragma unroll 4
        for (int other = 0; other < odd; other++) {
            auto values = *(const Floats<COUNT>*)(row + spread(column % part()) + other * spread(part()));
#pragma unroll
            for (int k = 0; k < COUNT; k++) sums.of[k] = fmaf(table[entry], values.of[k], sums.of[k]);
            entry += entry + own < odd ? own : own - odd;
        }
        return sums;
    }
};

// Blocks' partial sums, each rotated only within `parts` equal parts. A result needs the same place of every part, so
// results are numbered by their quad of places, then by their part, and a block takes a run of them.
struct PartSums {
    const float* partials;  // (jobs, count, columns)
    INT count;
    INT columns;
    INT parts;
    const Quad* weights;  // (parts, 4, lane_quads) of a result's terms; each of four lanes has every fourth
    INT block_results;    // at most THREADS
    INT quads;            // a power of two: at least those of a partial sum that a block reads
    INT shares;           // a power of two: the threads for each of those. Together they fill whole warps.

    INLINE int column(u32 result) const {
        return result / 4 % parts * (columns / parts) + result / (4 * parts) * 4 + result % 4;
    }
    INLINE int results(int block) const { return max(min(block_results, columns - block * block_results), 0); }
    INLINE int terms() const { return quads * shares / max(quads, 32) * parts; }  // that `gather` leaves for a result
    INLINE int lane_quads() const { return (terms() + 15) / 16; }

    // This thread's result. All workers call it, for a block that has some results, and it ends with a barrier.
    INLINE float finish(int job, int block, float4* memory, const Stage& stage) const {
        constexpr int EARLY = 3;  // quads of weights that are loaded before the wait
        float* finished = (float*)memory;
        Quad* gathered = (Quad*)memory + (block_results + 3) / 4;  // (the block's quads of places, terms)
        u32 start = block * block_results, wanted = results(block), first_span = start / (4 * parts);
        auto result_of = [&](u32 i) { return start + min(i / 4, wanted - 1); };
        auto weights_of = [&](u32 i) { return weights + (result_of(i) / 4 % parts * 4 + i % 4) * lane_quads(); };
        int lanes = (4 * block_results + 31) / 32 * 32;
        Quad early[EARLY];
#pragma unroll
        for (int k = 0; k < EARLY; k++)
            if (k < lane_quads() && threadIdx.x < lanes) early[k] = weights_of(threadIdx.x)[k];
        gather(job, first_span * parts, ((start + wanted - 1) / (4 * parts) + 1) * parts, gathered, stage);
        sync_workers();
#pragma unroll 1
        FOR_THREADS(i, lanes) {
            const float* values =
                gathered[(result_of(i) / (4 * parts) - first_span) * terms() + i % 4].of + result_of(i) % 4;
            float sum = 0;
            auto add = [&](int k, const Quad& own) {
#pragma unroll
                for (int j = 0, term = 16 * k; j < 4; j++, term += 4)
                    if (term + 3 < terms() || term + i % 4 < terms()) sum = fmaf(own.of[j], values[4 * term], sum);
            };
#pragma unroll
            for (int k = 0; k < EARLY; k++)
                if (k < lane_quads()) add(k, lanes <= THREADS || i < THREADS ? early[k] : weights_of(i)[k]);
#pragma unroll 1
            for (int k = EARLY; k < lane_quads(); k++) add(k, weights_of(i)[k]);
            sum += __shfl_xor_sync(ALL_LANES, sum, 1), sum += __shfl_xor_sync(ALL_LANES, sum, 2);
            if (i % 4 == 0 && i / 4 < wanted) finished[i / 4] = sum;
        }
        sync_workers();
        return threadIdx.x < wanted ? finished[threadIdx.x] : 0;
    }

    INLINE void gather(int job, int first_quad, int stop_quad, Quad* gathered, const Stage& stage) const {
        constexpr int ROUNDS = 6;  // in flight together
#pragma unroll 1
        FOR_THREADS(i, quads * shares) {
            u32 quad = i & (quads - 1);
            const float* own = partials + i64(job) * count * columns + column(4 * (first_quad + quad));
            Quad sum = {};
#pragma unroll 1
            for (int first = i / quads; first < count && first_quad + quad < stop_quad; first += ROUNDS * shares) {
                Quad loaded[ROUNDS];
                stage.receive<true>(
                    loaded, [&](int k) { return first + k * shares < count; },
                    [&](int k) { return own + (first + k * shares) * columns; });
#pragma unroll
                for (int k = 0; k < 4 * ROUNDS; k++) sum.of[k % 4] += loaded[k / 4].of[k % 4];
            }
            for (int distance = quads; distance < 32; distance *= 2)
#pragma unroll
                for (int j = 0; j < 4; j++) sum.of[j] += __shfl_xor_sync(ALL_LANES, sum.of[j], distance);
            if (LANE < quads && first_quad + quad < stop_quad)
                gathered[quad / parts * terms() + i / max(quads, 32) * parts + quad % parts] = sum;
        }
    }
};
