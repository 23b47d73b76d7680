// The persistent kernel for rows of one width; see layers.cuh. The fetchers run ahead of the workers, so the ring fills
// with the next stages' weights while this stage waits for its input.
#include "input_major_gemv.cu"
#include "output_major_gemv.cu"
#include "ffn.cu"
#include "partials.cu"
#ifdef WIDTH
#include "attention.cu"

INLINE void fetch(const Attention&, const Stage&, Ring&) {}
INLINE void prefetch_vectors(const Attention& p, const Stage& stage) {
    Span span(p, stage.block);
    for (int warp = WARP - WORKING_WARPS; warp < 2 && span.split < span.active; warp += FETCHERS)
        span.prefetch_page(span.start / PAGE, warp);
}
INLINE void work(const Attention& p, const Stage& stage, Ring&) { work(p, stage); }
#endif

INLINE void fetch(const PartialSums&, const Stage&, Ring&) {}
INLINE void prefetch_vectors(const PartialSums& p, const Stage& stage) {
    int first = stage.block * 4 * p.block_quads, count = min(4 * p.block_quads, p.size - first);
    prefetch_floats(p.column_scales, first, count), prefetch_floats(p.bias, first, count);
}
INLINE void work(const PartialSums& p, const Stage& stage, Ring&) { work(p, stage); }

constexpr int FIRST_WORD = RING_ROWS * (PITCH / 16);
#include "layers.cuh"

template <int INDEX = 0> INLINE void fetch_layer(Ring& ring, int layer) {
    each_block<INDEX>(layer, [&](const Plan<INDEX>& plan, const Stage& stage) {
        prefetch_vectors(plan.p, stage), ring.begin_stage();
        fetch(plan.p, stage, ring);
    });
    if constexpr (INDEX + 1 < STAGE_COUNT) fetch_layer<INDEX + 1>(ring, layer);
}

// Inlined, what each stage works out from its thread's index would be kept for all layers, in too few registers.
template <int INDEX> NOT_INLINE Ring work_stage(Ring ring, int layer) {
    ring.size = RING_ROWS;
    __builtin_assume(threadIdx.x < THREADS);
    each_block<INDEX>(layer,
                      [&](const Plan<INDEX>& plan, const Stage& stage) { sync_workers(), work(plan.p, stage, ring); });
    return ring;
}

template <int INDEX = 0> INLINE void work_layer(Ring& ring, int layer, u64* stamps) {
    ring = work_stage<INDEX>(ring, layer), stamp(stamps, layer, INDEX);
    if constexpr (INDEX + 1 < STAGE_COUNT) work_layer<INDEX + 1>(ring, layer, stamps);
}

KERNEL(BOUND, 1) run_layers(Layers p) {
    begin_layers(p);
    Ring ring(RING_ROWS);
    if (is_fetcher()) {
#pragma unroll 1
        for (int layer = 0; layer < LAYERS; layer++) fetch_layer(ring, layer);
        return finish_copies();
    }
#pragma unroll 1
    for (int layer = 0; layer < LAYERS; layer++) work_layer(ring, layer, p.stamps), tallies::hand_in(p.counts);
}
