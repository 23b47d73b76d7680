// Copies from global to shared memory that go on beside the arithmetic, and the barriers between those who start them
// and those who read them. From Hopper on they are the copy engine's, which takes a whole run of bytes at once.
#pragma once
#include "common.cuh"

#ifdef __CUDA_ARCH__
#ifndef BULK_COPIES
#define BULK_COPIES (__CUDA_ARCH__ >= 900)
#endif
#if __CUDA_ARCH__ >= 900
#define CHECK_PHASE "mbarrier.try_wait.parity.shared.b64"
#else
#define CHECK_PHASE "mbarrier.test_wait.parity.shared.b64"
#endif

// A barrier for so many of the block's threads.
INLINE void sync_first(int threads) { asm volatile("bar.sync 1, %0;" ::"r"(threads) : "memory"); }

INLINE u32 shared_address(const void* place) { return __cvta_generic_to_shared(place); }

// A barrier that opens once a lap.
struct Phases {
    u64 state;

    INLINE void expect(u32 arrivals) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    }

    INLINE bool is_open(int lap) {
        u32 open;
        asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                     : "=r"(open)
                     : "r"(shared_address(this)), "r"(lap)
                     : "memory");
        return open;
    }

    // Until it has opened in the lap of that parity. At the start, an odd lap has just ended.
    INLINE void await(int lap) {
        for (u32 open = 0; !open;)
            asm volatile("{ .reg .pred p; " CHECK_PHASE " p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                         : "=r"(open)
                         : "r"(shared_address(this)), "r"(lap)
                         : "memory");
    }
};

// Opens when so many warps have arrived. Every lane does: a single one is no quicker, and misleads racecheck.
struct Release : Phases {
    INLINE void start(int warps) { expect(32 * warps); }
    INLINE void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }
};

// Opens when so many warps have called `close`, and their copies have landed.
struct Arrival : Phases {
    INLINE void start(int warps) {
        expect(32 * warps);
#if BULK_COPIES
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
    }

    // A warp's lanes each ask for a run of the same length, or none. Returns all their bytes. Both ends are multiples
    // of 16 bytes. Weights are read once a step, so they are first to leave the L2 cache.
    INLINE int copy(bool wanted, char* target, const char* source, int bytes) {
        u32 lanes = __ballot_sync(ALL_LANES, wanted), place = shared_address(target);
#if BULK_COPIES
        u64 policy;
        asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
        if (wanted)
            asm volatile(
                "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
                "[%3], %4;" ::"r"(place),
                "l"(source), "r"(bytes), "r"(shared_address(this)), "l"(policy)
                : "memory");
#else
#pragma unroll 1
        for (u32 left = lanes; left; left &= left - 1) {
            u32 to = __shfl_sync(ALL_LANES, place, __ffs(left) - 1);
            u64 from = __shfl_sync(ALL_LANES, u64(source), __ffs(left) - 1);
            for (int at = 16 * LANE; at < bytes; at += 512)
                asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to + at), "l"(from + at) : "memory");
        }
#endif
        return __popc(lanes) * bytes;
    }

    // `bytes` is what this warp's copies add up to.
    INLINE void close(int bytes) {
#if BULK_COPIES
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                     "r"(LANE ? 0 : bytes)
                     : "memory");
#else
        asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
#endif
    }
};

// A thread must not end before copies of its own.
INLINE void finish_copies() {
    if (!BULK_COPIES) asm volatile("cp.async.wait_all;" ::: "memory");
}
#else
using shim::Arrival, shim::Release, shim::sync_first, shim::finish_copies;
#endif
