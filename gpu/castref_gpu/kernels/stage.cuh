// A stage is one GEMV, attention or sum of partial sums. It runs as a launch of its own, or within the
// persistent kernel. There no barrier lies between stages: the last bit of every float that they pass is a tag, and a
// reader asks again until it sees the tag of its layer. A launch of its own drops that bit too, so both give the same.
#pragma once
#include "common.cuh"

#ifndef PERSISTENT
#define PERSISTENT 0
#endif

constexpr int WORKING_WARPS = THREADS / 32;

template <int COUNT> struct alignas(COUNT < 4 ? 4 * COUNT : 16) Floats {
    float of[COUNT];
};
typedef Floats<4> Quad;

#ifdef __CUDA_ARCH__
// All blocks are on the card, so no value is late for long. A fault ends the kernel after some tens of seconds.
constexpr u32 MOST_POLLS = 1 << 26;

// A barrier for so many of the block's threads.
INLINE void sync_first(int threads) { asm volatile("bar.sync 1, %0;" ::"r"(threads) : "memory"); }

// These pass the L1 cache, which does not see other multiprocessors' writes.
INLINE void load_fresh(Floats<1>& v, const float* place) {
    asm volatile("ld.relaxed.gpu.global.f32 %0, [%1];" : "=f"(v.of[0]) : "l"(place));
}
INLINE void load_fresh(Quad& v, const float* place) {
    asm volatile("ld.relaxed.gpu.global.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(v.of[0]), "=f"(v.of[1]), "=f"(v.of[2]), "=f"(v.of[3])
                 : "l"(place));
}

template <int COUNT> INLINE void store_fresh(float* place, const Floats<COUNT>& v) {
    if constexpr (COUNT == 1) asm volatile("st.relaxed.gpu.global.f32 [%0], %1;" ::"l"(place), "f"(v.of[0]));
    if constexpr (COUNT == 2)
        asm volatile("st.relaxed.gpu.global.v2.f32 [%0], {%1, %2};" ::"l"(place), "f"(v.of[0]), "f"(v.of[1]));
#pragma unroll
    for (int i = 0; i + 4 <= COUNT; i += 4)
        asm volatile("st.relaxed.gpu.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(place + i), "f"(v.of[i]),
                     "f"(v.of[i + 1]), "f"(v.of[i + 2]), "f"(v.of[i + 3]));
}

INLINE void let_others_run() {}
#else
using shim::MOST_POLLS, shim::sync_first, shim::load_fresh, shim::store_fresh, shim::let_others_run;
#endif

INLINE void sync_workers() { sync_first(THREADS); }

INLINE float with_tag(float value, u32 tag) { return __uint_as_float(__float_as_uint(value) & ~1u | tag); }

// One block's run of a stage.
struct Stage {
    int block;
    float4* memory;  // the shared memory beside the ring, which the next stage uses again
    u32 awaited_tag = 0, sent_tag = 0;

    // Before the first `receive` or `send`.
    INLINE void await_launch() const {
        if (!PERSISTENT) await_previous();
    }

    template <int COUNT> INLINE void send(float* place, Floats<COUNT> values) const {
#pragma unroll
        for (int i = 0; i < COUNT; i++) values.of[i] = with_tag(values.of[i], sent_tag);
        store_fresh(place, values);
    }
    INLINE void send(float* place, float value) const { send(place, Floats<1>{value}); }

    // values[k] becomes what is sent to place(k) if wanted(k), and otherwise zero. The loads are in flight together.
    // The compiler may still look at the first before it asks for the last, unless it is told to keep them TOGETHER.
    template <bool TOGETHER = false, int SIZE, int COUNT, class Wanted, class Place>
    INLINE void receive(Floats<SIZE> (&values)[COUNT], Wanted wanted, Place place) const {
        ask(values, wanted, place);
        if (TOGETHER) keep_loads_together();
        settle<TOGETHER>(values, wanted, place);
    }

    // The two halves of `receive`. Other loads between them wait at the same time.
    template <int SIZE, int COUNT, class Wanted, class Place>
    INLINE void ask(Floats<SIZE> (&values)[COUNT], Wanted wanted, Place place) const {
#pragma unroll
        for (int k = 0; k < COUNT; k++) {
            values[k] = {};
            if (wanted(k)) load_fresh(values[k], place(k));
        }
    }

    template <bool TOGETHER = false, int SIZE, int COUNT, class Wanted, class Place>
    INLINE void settle(Floats<SIZE> (&values)[COUNT], Wanted wanted, Place place) const {
#pragma unroll 1
        for (u32 polls = 0; PERSISTENT; polls++) {
            bool late[COUNT], any = false;
#pragma unroll
            for (int k = 0; k < COUNT; k++) any |= late[k] = wanted(k) & is_stale(values[k]);
            if (!any) break;
            if (polls == MOST_POLLS) __trap();
            let_others_run();
#pragma unroll
            for (int k = 0; k < COUNT; k++)
                if (late[k]) load_fresh(values[k], place(k));
            if (TOGETHER) keep_loads_together();
        }
#pragma unroll
        for (int i = 0; i < COUNT * SIZE; i++)
            values[i / SIZE].of[i % SIZE] = with_tag(values[i / SIZE].of[i % SIZE], 0);
    }

    INLINE float receive(bool wanted, const float* place) const {
        Floats<1> value[1];
        receive(value, [&](int) { return wanted; }, [&](int) { return place; });
        return value[0].of[0];
    }

    template <int SIZE> INLINE bool is_stale(const Floats<SIZE>& values) const {
        u32 differing = 0;
#pragma unroll
        for (int i = 0; i < SIZE; i++) differing |= __float_as_uint(values.of[i]) ^ awaited_tag;
        return differing & 1;
    }
};
