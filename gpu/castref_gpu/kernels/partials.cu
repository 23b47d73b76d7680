// Adds up blocks' partial sums, in a fixed order.
#include "batch.cuh"

struct PartialSums {
    const float* partials;  // (tokens, count, columns)
    INT tokens;
    INT count;
    INT columns;                 // a multiple of 32
    INT block_quads;             // a block's columns, in fours: a power of two, up to 32
    const float* column_scales;  // (columns,) or null
    const float* bias;           // (columns,) or null
    const float* residual;       // (tokens, columns) or null
    float* out;                  // (tokens, columns)
    INT size;                    // of the columns that are not padding
    float* relayed;  // (tokens, columns) or null. It is sent again, so that its readers wait for this stage.
};

// Leaves each warp's sums of its share of the partial sums in `of_warp`, (TOKENS, WORKING_WARPS, block_quads).
INLINE void add_by_warp(const PartialSums& p, const Stage& stage, Quad* of_warp) {
    constexpr int ROUNDS = ALONE ? 3 : 1;  // in flight together. Three take in the 132 blocks of an H100.
    int quad = threadIdx.x % p.block_quads, parts = THREADS / p.block_quads;
    int column = 4 * (stage.block * p.block_quads + quad);
    Quad sums[TOKENS] = {};
#pragma unroll 1
    for (int first = threadIdx.x / p.block_quads; first < p.count; first += ROUNDS * parts) {
        auto row = [&](int k) { return first + k / TOKENS * parts; };
        auto wanted = [&](int k) { return row(k) < p.count && (ALONE || k % TOKENS < p.tokens) && column < p.size; };
        Quad loaded[ROUNDS * TOKENS];
        stage.receive(loaded, wanted,
                      [&](int k) { return p.partials + (k % TOKENS * p.count + row(k)) * p.columns + column; });
#pragma unroll
        for (int i = 0; i < 4 * ROUNDS * TOKENS; i++) sums[i / 4 % TOKENS].of[i % 4] += loaded[i / 4].of[i % 4];
    }
    FOR_TOKENS(t) {
        for (int distance = p.block_quads; distance < 32; distance *= 2)
#pragma unroll
            for (int j = 0; j < 4; j++) sums[t].of[j] += __shfl_xor_sync(ALL_LANES, sums[t].of[j], distance);
        if (LANE < p.block_quads) of_warp[(t * WORKING_WARPS + WARP) * p.block_quads + LANE] = sums[t];
    }
}

INLINE void work(const PartialSums& p, const Stage& stage) {
    int width = 4 * p.block_quads, results = (ALONE ? 1 : p.tokens) * width;
    auto column_of = [&](int i) { return stage.block * width + i % width; };
    auto place_of = [&](int i) { return i / width * p.columns + column_of(i); };
    int i = threadIdx.x;
    auto inside = [&] { return i < results && column_of(i) < p.size; };
    auto read = [&](const float* vector, float absent) { return inside() && vector ? vector[column_of(i)] : absent; };
    auto source = [&](int k) { return k ? p.relayed : p.residual; };
    auto wanted = [&](int k) { return inside() && source(k); };
    auto place = [&](int k) { return source(k) + place_of(i); };
    float scale = read(p.column_scales, 1), bias = read(p.bias, 0);
    Floats<1> sent[2];  // the residual, and what is relayed
    stage.await_launch();
    if (stage.block * width >= p.size) return;
    stage.ask(sent, wanted, place);
    add_by_warp(p, stage, (Quad*)stage.memory);
    stage.settle(sent, wanted, place);
    sync_workers();
#pragma unroll 1
    for (; i < results; i += THREADS) {
        if (i >= THREADS) scale = read(p.column_scales, 1), bias = read(p.bias, 0), stage.receive(sent, wanted, place);
        if (!inside()) continue;
        const float* of_warp = (const float*)stage.memory + i / width * WORKING_WARPS * width + i % width;
        float total = sum_in_pairs<WORKING_WARPS>([&](int warp) { return of_warp[warp * width]; });
        stage.send(p.out + place_of(i), fmaf(total, scale, bias + sent[0].of[0]));
        if (p.relayed) stage.send(p.relayed + place_of(i), sent[1].of[0]);
    }
}

#if !PERSISTENT
// It is small, so that the next launch can already sit beside it.
KERNEL(THREADS, ALONE ? 3 : 2) add_partials(PartialSums p) {
    KNOWN_FIELDS
    release_next();
    work(p, Stage{int(blockIdx.x), shared_memory});
}
#endif
