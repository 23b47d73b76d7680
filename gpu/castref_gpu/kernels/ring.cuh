// How weights reach a block: through a ring buffer of rows in shared memory. A slot is up to 16 of them, which hold one
// tile for each working warp, a strip wide. Further warps, the fetchers, only copy, so the next slots' rows arrive
// during the workers' arithmetic, the barriers and the stages before.
#pragma once
#include "formats.cuh"
#include "stage.cuh"

// Asynchronous copies from global to shared memory, and the barriers between those who start them and those who read
// them. From Hopper on they are the copy engine's, which takes a whole run of bytes at once.
#ifdef __CUDA_ARCH__
#ifndef BULK_COPIES
#define BULK_COPIES (__CUDA_ARCH__ >= 900)
#endif
// On compute capability 12.0 a copy to a cluster is a call into the driver. Compilers before CUDA 12.8 know no other.
#if __CUDA_ARCH__ >= 1000
#define BULK_TARGET "shared::cta"
#else
#define BULK_TARGET "shared::cluster"
#endif
#if __CUDA_ARCH__ >= 900
#define CHECK_PHASE "mbarrier.try_wait.parity.shared.b64"
#else
#define CHECK_PHASE "mbarrier.test_wait.parity.shared.b64"
#endif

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
    // of 16 bytes. Weights are read once a pass, so they are first to leave the L2 cache.
    INLINE int copy(bool wanted, char* target, const char* source, int bytes) {
        u32 lanes = __ballot_sync(ALL_LANES, wanted), place = shared_address(target);
        u64 policy;
        asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
#if BULK_COPIES
        if (wanted)
            asm volatile("cp.async.bulk." BULK_TARGET
                         ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
                         "[%3], %4;" ::"r"(place),
                         "l"(source), "r"(bytes), "r"(shared_address(this)), "l"(policy)
                         : "memory");
#else
        // Four runs go at a time, each by eight lanes. One after another, each would wait for its shuffles.
        // The shuffle also keeps uniform registers out of the address; see `start_copy` of planes.cuh.
#pragma unroll 1
        for (int first = 0; first < 32 && lanes >> first; first += 4) {
            int own = first + LANE / 8, left = lanes >> own & 1 ? bytes - LANE % 8 * 16 : 0;
            u32 to = __shfl_sync(ALL_LANES, place, own) + LANE % 8 * 16;
            u64 from = __shfl_sync(ALL_LANES, u64(source), own) + LANE % 8 * 16;
#pragma unroll 1
            for (; left > 0; left -= 6 * 128, to += 6 * 128, from += 6 * 128)
#pragma unroll
                for (int at = 0; at < 6 * 128; at += 128)
                    if (at < left)
                        asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(to + at),
                                     "l"(from + at), "l"(policy)
                                     : "memory");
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
using shim::Arrival, shim::Release, shim::finish_copies;
#endif

constexpr int TILE_ROWS = 16, MOST_SLOTS = 16;  // in the ring at once
constexpr int PITCH = (WORKING_WARPS * STRIP_BYTES + 127) / 128 * 128 + SKEW;

INLINE bool is_fetcher() { return threadIdx.x >= THREADS; }

// The fetchers have part of a vector brought into L2, so that the workers need not wait for memory. It may be null.
INLINE void prefetch_floats(const float* vector, int first, int count) {
    int start = first / 32 * 32 + 32 * (threadIdx.x - THREADS);
#pragma unroll 1
    for (int at = start; vector && at < first + count; at += 32 * 32 * FETCHERS) prefetch_line(vector + at);
}

// A block's working warps as a grid: `across` take neighbouring strips of the same rows, and `down` share the rows.
struct Warps {
    INT across;  // a power of two
    INT down;

    INLINE int column() const { return WARP & (across - 1); }
    INLINE int row() const { return across == WORKING_WARPS ? 0 : WARP >> __popc(across - 1); }
};

// Some of a block's rows of a matrix.
struct Rows {
    const Matrix& matrix;
    int first;          // the block's
    const int* listed;  // those that are wanted, counted from that one; or null for all

    INLINE const char* at(int wanted, int strip) const {
        int row = first + (listed ? listed[wanted] : wanted);
#if CACHED_WEIGHTS  // to time all but memory
        row %= 64;
#endif
        return matrix.row(row) + strip * STRIP_BYTES;
    }
};

// A slot's rows of the ring.
struct Tiles {
    const char* first;
    int height;

    // A warp always reads 16 rows. Those beyond the slot's belong to others, so the last one stands in for them.
    INLINE const char* row(int i) const { return first + min(i, height - 1) * PITCH; }
};

// Fetchers and workers each have a copy, and go through the same slots.
struct Ring {
    struct Barriers {
        Arrival full;
        Release empty;
    };
    int size;      // in rows
    int next = 0;  // the row after the last slot's
    u32 slot = 0;
    // For fetchers only:
    int laps_rows = 0;    // the rows of all earlier laps
    int began = -size;    // in lane i: where the latest slot with barriers i began, counting those rows
    u32 choice_laps = 0;  // a bit for each choice
    u32 stage_slot = 0;   // the stage's first
    bool early = false;   // whether the workers have yet to get through that one

    INLINE static Barriers& barriers(u32 slot) {
        __shared__ Barriers all[MOST_SLOTS];
        return all[slot % MOST_SLOTS];
    }
    INLINE static int phase(u32 slot) { return slot / MOST_SLOTS % 2; }
    // Each of the two opens when the workers have chosen the rows to fetch.
    INLINE static Release& chosen(int choice) {
        __shared__ Release choices[2];
        return choices[choice];
    }

    // It is also a barrier of the whole block.
    INLINE Ring(int size) : size(size) {
        if (threadIdx.x < 2) chosen(threadIdx.x).start(WORKING_WARPS);
        if (threadIdx.x < MOST_SLOTS)
            barriers(threadIdx.x).empty.start(WORKING_WARPS), barriers(threadIdx.x).full.start(FETCHERS);
        __syncthreads();
    }
    INLINE float4* end() const { return shared_memory + size * (PITCH / 16); }

    INLINE char* allot(int height) {
        if (next + height > size) next = 0, laps_rows += size;
        next += height;
        return (char*)shared_memory + (next - height) * PITCH;
    }

    // All workers announce a choice, and all fetchers await it. A slot must follow before the same is announced again.
    INLINE void announce(int choice) const { chosen(choice).arrive(); }
    INLINE void await_choice(int choice) {
        chosen(choice).await(choice_laps >> choice & 1);
        choice_laps ^= 1 << choice, early = false;
    }

    // Waits until the workers are done with the rows just allotted, and with this slot's barriers.
    INLINE void await_room() const {
        u32 may_stay = __ballot_sync(ALL_LANES, began >= max(laps_rows + next - size, 0));
        u32 last_to_leave = slot - 1 - min(__popc(may_stay), MOST_SLOTS - 1);
        barriers(last_to_leave).empty.await(phase(last_to_leave));
    }

    // Copies under way hold up every load behind them, such as those of the stage that the workers are still in. So
    // the slots of a later stage come one at a time.
    INLINE void begin_stage() { stage_slot = slot, early = true; }
    INLINE void hold_back() {
        early = slot == stage_slot || !__ballot_sync(ALL_LANES, barriers(stage_slot).empty.is_open(phase(stage_slot)));
        if (early) barriers(slot - 1).full.await(phase(slot - 1));
    }

    // Fills a slot of `height` rows with `strips` strips from `strip` on. Row i of the tiles of the d-th row of warps
    // is the wanted row place(d, i), unless that is negative.
    template <class Place>
    INLINE void fetch(const Rows& rows, const Warps& warps, int height, int strip, int strips, Place place) {
        char* tiles = allot(height);
        await_room();
        if (PERSISTENT && early) hold_back();
        if (LANE == slot % MOST_SLOTS) began = laps_rows + next - height;
        int bytes = 0;
#pragma unroll 1
        for (int first = 0; first < TILE_ROWS * warps.down; first += 32 * FETCHERS) {
            u32 own = first + LANE * FETCHERS + WARP % FETCHERS, part = own / TILE_ROWS;
            int row = part < warps.down ? place(part, own % TILE_ROWS) : -1;
            char* target = tiles + own % TILE_ROWS * PITCH + part * warps.across * STRIP_BYTES;
            const char* source = row < 0 ? nullptr : rows.at(row, strip);
            bytes += barriers(slot).full.copy(row >= 0, target, source, strips * STRIP_BYTES);
        }
        barriers(slot++).full.close(bytes);
    }

    // Calls use(the slot's `Tiles`) once they are there, if `wanted`. Rows and strips that were not fetched are stale.
    template <class Use> INLINE void take(int height, bool wanted, Use use) {
        Tiles tiles{allot(height), height};
        barriers(slot).full.await(phase(slot));
        if (wanted) use(tiles);
        barriers(slot++).empty.arrive();
    }
};

// A stage with a matrix, as a launch of its own.
template <class Arguments> INLINE void run_alone(const Arguments& p) {
    release_next();
    Ring ring(p.ring_rows);
    Stage stage{int(blockIdx.x), ring.end()};
    if (is_fetcher()) prefetch_vectors(p, stage), fetch(p, stage, ring), finish_copies();
    else work(p, stage, ring);
}
