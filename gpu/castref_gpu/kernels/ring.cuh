// How weights reach a block: through a ring of slots in shared memory. A slot holds one tile for each working warp,
// which is 16 rows by one strip. Further warps do nothing but fetch, so the next slots fill during the arithmetic, the
// barriers and the stages before.
#pragma once
#include "formats.cuh"
#include "stage.cuh"

constexpr int TILE_ROWS = 16, MOST_SLOTS = 16;
// Neighbouring rows of a slot are skewed by what a warp reads of each at once, so that they lie in different banks.
constexpr int SKEW = BITS == 16 ? 64 : 16;
constexpr int PITCH = (WORKING_WARPS * STRIP_BYTES + 127) / 128 * 128 + SKEW, SLOT_BYTES = TILE_ROWS * PITCH;

INLINE bool is_fetcher() { return threadIdx.x >= THREADS; }

// A block's working warps as a grid: `across` take neighbouring strips of the same rows, and `down` share the rows.
struct Warps {
    INT across;  // a power of two
    INT down;

    INLINE int column() const { return WARP & (across - 1); }
    INLINE int row() const { return across == WORKING_WARPS ? 0 : WARP >> __popc(across - 1); }
};

// The fetchers have part of a vector brought into L2, so that the workers need not wait for memory. It may be null.
INLINE void prefetch_floats(const float* vector, int first, int count) {
#ifdef __CUDA_ARCH__
#pragma unroll 1
    for (int at = first / 32 * 32 + 32 * (threadIdx.x - THREADS); vector && at < first + count; at += 32 * 32 * FETCHERS)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(vector + at));
#endif
}

// Some of a block's rows of a matrix.
struct Rows {
    const Matrix& matrix;
    int first;          // the block's
    const int* listed;  // those that are wanted, counted from that one; or null for all
};

// Fetchers and workers each have a copy, and go through the same steps, of one slot each.
struct Ring {
    struct Slot {
        Arrival full;
        Release empty;
    };
    int depth, slot = 0, lap = 0;
    u32 choice_laps = 0;  // a bit for each

    INLINE static Slot& state(int slot) {
        __shared__ Slot states[MOST_SLOTS];
        return states[slot];
    }
    // Each of the two opens when the workers have chosen the rows to fetch.
    INLINE static Release& chosen(int choice) {
        __shared__ Release choices[2];
        return choices[choice];
    }

    // It is also a barrier of the whole block.
    INLINE Ring(int depth) : depth(depth) {
        if (threadIdx.x < 2) chosen(threadIdx.x).start(WORKING_WARPS);
        if (threadIdx.x < depth) state(threadIdx.x).empty.start(WORKING_WARPS), state(threadIdx.x).full.start(FETCHERS);
        __syncthreads();
    }
    INLINE float4* end() const { return shared_memory + depth * (SLOT_BYTES / 16); }
    INLINE char* data() const { return (char*)shared_memory + slot * SLOT_BYTES; }
    INLINE void advance() {
        if (++slot == depth) slot = 0, lap ^= 1;
    }

    // All workers announce a choice, and all fetchers await it. A step must follow before the same is announced again.
    INLINE void announce(int choice) const {
        __syncwarp();
        if (LANE == 0) chosen(choice).arrive();
    }
    INLINE void await_choice(int choice) {
        chosen(choice).await(choice_laps >> choice & 1);
        choice_laps ^= 1 << choice;
    }

    // Fills a slot with `strips` strips from `strip` on. Row i of the tiles of the d-th row of warps is the wanted row
    // place(d, i), unless that is negative.
    template <class Place> INLINE void fetch(const Rows& rows, const Warps& warps, int strip, int strips, Place place) {
        state(slot).empty.await(lap ^ 1);
        int bytes = 0;
#pragma unroll 1
        for (int first = WARP - WORKING_WARPS; first < TILE_ROWS * warps.down; first += 32 * FETCHERS) {
            int own = first + LANE * FETCHERS, part = own / TILE_ROWS;
            int row = part < warps.down ? place(part, own % TILE_ROWS) : -1;
            if (row >= 0 && rows.listed) row = rows.listed[row];
            char* target = data() + own % TILE_ROWS * PITCH + part * warps.across * STRIP_BYTES;
            bytes += state(slot).full.copy(row >= 0, target, rows.matrix.row(rows.first + row) + strip * STRIP_BYTES,
                                            strips * STRIP_BYTES);
        }
        state(slot).full.close(bytes);
        advance();
    }

    // Calls use(the slot) once it is full, if `wanted`. Rows and strips that were not fetched are stale.
    template <class Use> INLINE void take(bool wanted, Use use) {
        state(slot).full.await(lap);
        if (wanted) use(data());
        __syncwarp();
        if (LANE == 0) state(slot).empty.arrive();
        advance();
    }
};

// A stage with a matrix, as a launch of its own.
template <class Arguments> INLINE void run_alone(const Arguments& p) {
    release_next();
    Ring ring(p.depth);
    Stage stage{int(blockIdx.x), ring.end()};
    if (is_fetcher()) fetch(p, stage, ring), finish_copies();
    else work(p, stage, ring);
}
