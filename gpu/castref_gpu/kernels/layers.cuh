// All layers of a decode step in one launch, with a block on every multiprocessor: what the two such kernels share.
// The file that includes this has defined its stages, and FIRST_WORD, where its own shared memory ends, in quads.
//
// Each stage sends to a buffer of its own, once a layer, and the tags alternate. One bit is enough because the FFN
// holds all blocks within a layer of each other: each reads its whole input, and the next layer needs each one's sums.
#pragma once

// Shared memory goes on with a copy of `Layers::words`, in whole lines, and then with the stages' own.
constexpr int WORDS = COMMON_WORDS + LAYERS * LAYER_WORDS;
INLINE u64* own_words() { return (u64*)(shared_memory + FIRST_WORD); }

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

template <int INDEX> INLINE Plan<INDEX> plan_of(int layer) {
    return Plan<INDEX>(own_words(), own_words() + COMMON_WORDS + layer * LAYER_WORDS);
}

// The last stage sends to the next layer, and the last layer's output has no tag.
template <int INDEX, class Run> INLINE void each_block(int layer, Run run) {
    Plan<INDEX> plan = plan_of<INDEX>(layer);
    u32 tag = (LAYERS - layer) & 1;
#pragma unroll 1
    for (int round = 0, block = blockIdx.x; round < plan.ROUNDS && block < plan.blocks; round++, block += gridDim.x)
        run(plan, Stage{block, (float4*)own_words() + (WORDS + 15) / 16 * 8, tag, tag ^ (INDEX == STAGE_COUNT - 1)});
}

// A barrier of the whole block must follow.
INLINE void begin_layers(const Layers& p) {
    release_next();
    for (int i = threadIdx.x; i < WORDS; i += blockDim.x) own_words()[i] = p.words[i];
    tallies::clear();
}

INLINE void stamp(u64* stamps, int layer, int stage) {
    if (stamps && blockIdx.x == 0 && threadIdx.x == 0) stamps[layer * STAGE_COUNT + stage] = clock_now();
}
