// All layers of a decode step in one launch, with a block on every multiprocessor. The fetchers run ahead of the
// workers, so the ring fills with the next stages' weights while this stage waits for its input.
//
// Each stage sends to a buffer of its own, once a layer, and the tags alternate. One bit is enough because the FFN
// holds all blocks within a layer of each other: each reads its whole input, and the next layer needs each one's sums.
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

// The shared memory after the ring starts with a copy of `Layers::words`.
constexpr int WORDS = COMMON_WORDS + LAYERS * LAYER_WORDS;
INLINE u64* own_words() { return (u64*)(shared_memory + RING_ROWS * (PITCH / 16)); }

struct Layers {
    const u64* words;  // the stages' arguments: those that all layers have in common, and then each layer's own
    u64* counts;       // (tokens, COUNTS)
    u64* stamps;       // (LAYERS, STAGE_COUNT) the clock after each of the first block's stages, or null
};

// STAGES, which persistent.py writes, has one of these for each stage. Its statements fill in `p` and `blocks`, which
// need at most so many ROUNDS of the grid, from `common` and `own`.
template <int INDEX> struct Plan;
#define STAGE(index, Arguments, rounds, ...)                           \
    template <> struct Plan<index> {                                   \
        static constexpr int ROUNDS = rounds;                          \
        Arguments p;                                                   \
        int blocks;                                                    \
        INLINE Plan(const u64* common, const u64* own) { __VA_ARGS__ } \
    };
STAGES

// The last stage sends to the next layer, and the last layer's output has no tag.
template <int INDEX, class Run> INLINE void each_block(int layer, Run run) {
    Plan<INDEX> plan(own_words(), own_words() + COMMON_WORDS + layer * LAYER_WORDS);
    u32 tag = (LAYERS - layer) & 1;
#pragma unroll 1
    for (int round = 0, block = blockIdx.x; round < plan.ROUNDS && block < plan.blocks; round++, block += gridDim.x)
        run(plan, Stage{block, (float4*)own_words() + (WORDS + 1) / 2, tag, tag ^ (INDEX == STAGE_COUNT - 1)});
}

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
    ring = work_stage<INDEX>(ring, layer);
    if (stamps && blockIdx.x == 0 && threadIdx.x == 0) stamps[layer * STAGE_COUNT + INDEX] = clock_now();
    if constexpr (INDEX + 1 < STAGE_COUNT) work_layer<INDEX + 1>(ring, layer, stamps);
}

KERNEL(BOUND, 1) run_layers(Layers p) {
    release_next();
    for (int i = threadIdx.x; i < WORDS; i += blockDim.x) own_words()[i] = p.words[i];
    tallies::clear();
    Ring ring(RING_ROWS);
    if (is_fetcher()) {
#pragma unroll 1
        for (int layer = 0; layer < LAYERS; layer++) fetch_layer(ring, layer);
        return finish_copies();
    }
#pragma unroll 1
    for (int layer = 0; layer < LAYERS; layer++) work_layer(ring, layer, p.stamps), tallies::hand_in(p.counts);
}
