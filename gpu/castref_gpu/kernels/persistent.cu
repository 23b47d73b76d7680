// All layers of a step in one launch, with a block on every multiprocessor. The fetchers run ahead of the workers, so
// the ring fills with the next stages' weights while this stage waits for its input.
//
// Each stage sends to a buffer of its own, once a layer, and the tags alternate. One bit is enough because the FFN
// holds all blocks within a layer of each other: each reads its whole input, and the next layer needs each one's sums.
#include "combine.cuh"
#include "ffn.cuh"
#include "partials.cuh"
#include "project.cuh"
#ifdef WIDTH
#include "attention.cuh"

INLINE void fetch(const Attention& p, const Stage& stage, Ring&) {
    Span span(p, stage.block);
    for (int warp = WARP - WORKING_WARPS; warp < 2 && span.split < span.active; warp += FETCHERS)
        span.prefetch_page(span.start / PAGE, warp);
}
INLINE void work(const Attention& p, const Stage& stage, Ring&) { work(p, stage); }
#endif

INLINE void fetch(const PartialSums&, const Stage&, Ring&) {}
INLINE void work(const PartialSums& p, const Stage& stage, Ring&) { work(p, stage); }

struct Layers {
    const u64* words;  // the stages' arguments: those that all layers have in common, and then each layer's own
    INT common_words;
    INT own_words;
    INT layers;
    INT depth;         // of the ring
    u64* stamps;       // (layers, STAGE_COUNT) the clock after each of the first block's stages, or null
};

// STAGES, which persistent.py writes, has one of these for each stage. Its statements fill in `p` from `common` and
// `own`. The last stage sends to the next layer.
#define STAGE(index, Arguments, blocks, ...)                                                    \
    {                                                                                           \
        Arguments p;                                                                            \
        __VA_ARGS__                                                                             \
        _Pragma("unroll 1") for (int block = blockIdx.x; block < (blocks); block += gridDim.x)  \
            run(p, Stage{block, memory, tag, tag ^ (index == STAGE_COUNT - 1)});                \
        if (stamps && blockIdx.x == 0 && threadIdx.x == 0) *stamps++ = clock_now();             \
    }

template <class Run> INLINE void each_stage(const Layers& all, const u64* common, float4* memory, u64* stamps, Run run) {
    const u64* own = common + all.common_words;
#pragma unroll 1
    for (int layer = 0; layer < all.layers; layer++, own += all.own_words) {
        u32 tag = (all.layers - layer) % 2;  // so that the last layer's output has none
        STAGES
    }
}

KERNEL(BOUND, 1) run_layers(Layers p) {
    KNOWN_FIELDS
    release_next();
    int count = p.common_words + p.layers * p.own_words;
    u64* words = (u64*)(shared_memory + p.depth * (SLOT_BYTES / 16));
    for (int i = threadIdx.x; i < count; i += blockDim.x) words[i] = p.words[i];
    Ring ring(p.depth);
    float4* memory = ring.end() + (count + 1) / 2;
    if (is_fetcher()) {
        each_stage(p, words, memory, nullptr, [&](const auto& arguments, const Stage& stage) { fetch(arguments, stage, ring); });
        return finish_copies();
    }
    each_stage(p, words, memory, p.stamps, [&](const auto& arguments, const Stage& stage) {
        work(arguments, stage, ring);
        sync_workers();
    });
}
