// Prefetches into L2. Copies that wait for memory hold up every load behind them, and so the stages' results; prefetches
// do not, nor do copies of what they brought. But a busy cache may drop them, so they go at the pace of memory.
#pragma once
#include "stage.cuh"

// Both ends are multiples of 16 bytes.
INLINE void prefetch_run(const char* start, int bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
#elif !defined(__CUDA_ARCH__)
    shim::prefetch(start, bytes);
#endif
}

// The fetchers have part of a vector brought in, so that the workers need not wait for memory. It may be null.
INLINE void prefetch_floats(const float* vector, int first, int count) {
#ifdef __CUDA_ARCH__
#pragma unroll 1
    for (int at = first / 32 * 32 + 32 * (threadIdx.x - THREADS); vector && at < first + count; at += 32 * 32 * FETCHERS)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(vector + at));
#endif
}

// One multiprocessor's share of the bandwidth.
struct Pace {
    static constexpr int BURST_BYTES = 8000;
#ifdef __CUDA_ARCH__
    u32 due = clock();

    INLINE bool is_due() const { return u32(clock()) - due < 0xFFF00000u; }
    INLINE void spend(int bytes) {
        u32 now = clock(), clocks = bytes * CLOCKS_PER_KB / 1024;
        due = (now - due < clocks ? due : now) + clocks;  // a short delay is made up for
    }
    INLINE static void rest() { __nanosleep(40); }
#else
    bool is_due() const { return true; }
    void spend(int) {}
    static void rest() { shim::pause(); }
#endif
};
