// The persistent kernel of a graded model; see layers.cuh. It has no fetchers: each warp copies weights for itself.
#include "attention.cu"
#include "graded_gemv.cu"
#include "graded_finish.cu"
#include "graded_ffn.cu"

constexpr int FIRST_WORD = 0;
#include "layers.cuh"

INLINE void prefetch_vectors(const Attention&) {}

// Each stage's vectors are a different warp's to bring into L2.
template <int INDEX = 0> INLINE void prefetch_layer(int layer) {
    if (WARP == WORKING_WARPS - 1 - INDEX % WORKING_WARPS) prefetch_vectors(plan_of<INDEX>(layer).p);
    if constexpr (INDEX + 1 < STAGE_COUNT) prefetch_layer<INDEX + 1>(layer);
}

// Inlined, what each stage works out from its thread's index would be kept for all layers, in too few registers.
template <int INDEX> NOT_INLINE void work_stage(int layer) {
    __builtin_assume(threadIdx.x < THREADS);
    if (INDEX == 2 && layer + 1 < LAYERS) prefetch_layer(layer + 1);  // attention leaves memory idle
    each_block<INDEX>(layer, [&](const Plan<INDEX>& plan, const Stage& stage) { sync_workers(), work(plan.p, stage); });
}

template <int INDEX = 0> INLINE void work_layer(int layer, u64* stamps) {
    work_stage<INDEX>(layer), stamp(stamps, layer, INDEX);
    if constexpr (INDEX + 1 < STAGE_COUNT) work_layer<INDEX + 1>(layer, stamps);
}

KERNEL(THREADS, 1) run_layers(Layers p) {
    begin_layers(p);
    sync_workers();
#pragma unroll 1
    for (int layer = 0; layer < LAYERS; layer++) work_layer(layer, p.stamps), tallies::hand_in(p.counts);
}
