// The rotation of a graded row: a Hadamard transform of each part, and then a Hartley transform across the parts.
#pragma once
#include "stage.cuh"

// Where a column lies in a row in shared memory. The gaps keep every way of reading it clear of bank conflicts.
INLINE int spread(u32 column) { return column + column / 32 * 2; }

template <int MOST> INLINE void butterflies(float (&values)[MOST], int count) {
#pragma unroll
    for (int span = 1; span < MOST; span *= 2) {
        if (span >= count) break;
#pragma unroll
        for (int pair = 0; pair < MOST / 2; pair++) {
            int low = 2 * pair - pair % span;
            float a = values[low], b = values[low + span];
            values[low] = a + b, values[low + span] = a - b;
        }
    }
}

// Transforms each `part` of a spread row in place, without scaling. If `whole`, the row starts as integers. All
// workers call it after a barrier, and it ends with one.
NOT_INLINE void hadamard(float* row, int size, int part, bool whole) {
    __builtin_assume(__isShared(row));
#pragma unroll 1
    FOR_THREADS(run, size / 32) {
        Floats<2>* pairs = (Floats<2>*)(row + spread(32 * run));
        float values[32];
#pragma unroll
        for (int k = 0; k < 16; k++) {
            Floats<2> pair = pairs[k];
            values[2 * k] = pair.of[0], values[2 * k + 1] = pair.of[1];
        }
#pragma unroll
        for (int k = 0; k < 32; k++)
            if (whole) values[k] = int(__float_as_uint(values[k]));
        butterflies(values, 32);
#pragma unroll
        for (int k = 0; k < 16; k++) pairs[k] = {values[2 * k], values[2 * k + 1]};
    }
    sync_workers();
#pragma unroll 1
    for (int shift = 5; 1 << shift < part; shift += 4) {
        int count = min(part >> shift, 16), within = (1 << shift) - 1, apart = spread(1 << shift);
#pragma unroll 1
        FOR_THREADS(i, size >> __popc(count - 1)) {
            float *first = row + spread((i & ~within) * count + (i & within)), values[16];
#pragma unroll
            for (int k = 0; k < 16; k++) values[k] = k < count ? first[k * apart] : 0;
            butterflies(values, count);
#pragma unroll
            for (int k = 0; k < 16; k++)
                if (k < count) first[k * apart] = values[k];
        }
        sync_workers();
    }
}

// Entry (a, b) of the Hartley matrix is entry a b, modulo `odd`, of this table. A barrier must follow.
INLINE void fill_hartley(float* table, int odd) {
#pragma unroll 1
    FOR_THREADS(k, odd) table[k] = k ? cospif(2.0f * k / odd) + sinpif(2.0f * k / odd) : 1;
}

struct Rotation {
    INT size;  // the columns, padded to whole pieces
    INT odd;   // its odd factor

    INLINE int part() const { return size / odd; }
    INLINE float gain() const { return rsqrtf(size); }

    // An even column and the next one, of a row that `hadamard` has left. They still lack the `gain`.
    INLINE Floats<2> across(const float* row, const float* table, u32 column) const {
        if (odd == 1) return *(const Floats<2>*)(row + spread(column));
        Floats<2> sums = {};
        int own = column / part(), entry = 0;
#pragma unroll 4
        for (int other = 0; other < odd; other++) {
            Floats<2> pair = *(const Floats<2>*)(row + spread(column % part()) + other * spread(part()));
            sums = {fmaf(table[entry], pair.of[0], sums.of[0]), fmaf(table[entry], pair.of[1], sums.of[1])};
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
    INT odd;            // the odd factor of `parts`
    INT block_results;  // at most THREADS
    INT quads;          // a power of two: at least those of a partial sum that a block reads
    INT shares;         // a power of two: the threads for each of those. Together they fill whole warps.

    INLINE int column(u32 result) const {
        return result / 4 % parts * (columns / parts) + result / (4 * parts) * 4 + result % 4;
    }
    INLINE int results(int block) const { return max(min(block_results, columns - block * block_results), 0); }
    INLINE int gathered_rows() const { return quads * shares / max(quads, 32); }

    // This thread's result. All workers call it, for a block that has some results, and it ends with a barrier.
    INLINE float finish(int job, int block, float4* memory, const Stage& stage) const {
        Quad* gathered = (Quad*)memory;  // (gathered_rows, quads)
        float *finished = (float*)(gathered + gathered_rows() * quads), *table = finished + block_results;
        u32 start = block * block_results, wanted = results(block), first_quad = start / (4 * parts) * parts;
        fill_hartley(table, odd);
        gather(job, first_quad, ((start + wanted - 1) / (4 * parts) + 1) * parts, gathered, stage);
        sync_workers();
        u32 powers = parts / odd;
#pragma unroll 1
        FOR_THREADS(i, (4 * wanted + 31) / 32 * 32) {  // four lanes share a result
            u32 result = start + min(u32(i) / 4, wanted - 1), own = result / 4 % parts;
            const float* values = (const float*)(gathered + result / (4 * parts) * parts - first_quad) + result % 4;
            float sum = 0;
#pragma unroll 4
            for (u32 term = i % 4; term < parts * gathered_rows(); term += 4) {
                u32 row = gathered_rows() == 1 ? 0 : term / parts, other = term - row * parts;
                float weight = odd == 1 ? 1 : table[own / powers * (other / powers) % odd];
                if (__popc(own & other & (powers - 1)) % 2) weight = -weight;
                sum = fmaf(weight, values[4 * (row * quads + other)], sum);
            }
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
            int quad = i & (quads - 1);
            const float* own = partials + i64(job) * count * columns + column(4 * (first_quad + quad));
            Quad sum = {};
#pragma unroll 1
            for (int first = i / quads; first < count && first_quad + quad < stop_quad; first += ROUNDS * shares) {
                Quad loaded[ROUNDS];
                stage.receive(
                    loaded, [&](int k) { return first + k * shares < count; },
                    [&](int k) { return own + (first + k * shares) * columns; });
#pragma unroll
                for (int k = 0; k < 4 * ROUNDS; k++) sum.of[k % 4] += loaded[k / 4].of[k % 4];
            }
            for (int distance = quads; distance < 32; distance *= 2)
#pragma unroll
                for (int j = 0; j < 4; j++) sum.of[j] += __shfl_xor_sync(ALL_LANES, sum.of[j], distance);
            if (LANE < quads) gathered[i / max(quads, 32) * quads + quad] = sum;
        }
    }
};
