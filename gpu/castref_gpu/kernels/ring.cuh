// How weights reach a block: through a ring of rows in shared memory. A step takes up to 16 of them, which hold one
// tile for each working warp, a strip wide. Further warps do nothing but fetch, so the next steps' rows arrive during
// the arithmetic, the barriers and the stages before.
#pragma once
#include "formats.cuh"
#include "stage.cuh"

constexpr int TILE_ROWS = 16, MOST_STEPS = 16;  // in the ring at once
// Neighbouring rows of the ring are skewed by what a warp reads of each at once, so that they lie in different banks.
constexpr int SKEW = BITS == 16 ? 64 : 16;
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
        return matrix.row(first + (listed ? listed[wanted] : wanted)) + strip * STRIP_BYTES;
    }
};

// A step's rows of the ring.
struct Tiles {
    const char* first;
    int height;

    // A warp always reads 16 rows. Those beyond the step's belong to others, so the last one stands in for them.
    INLINE const char* row(int i) const { return first + min(i, height - 1) * PITCH; }
};

// Fetchers and workers each have a copy, and go through the same steps.
struct Ring {
    struct Barriers {
        Arrival full;
        Release empty;
    };
    int size;      // in rows
    int next = 0;  // the row after the last step's
    u32 step = 0;
    // For fetchers only:
    int laps_rows = 0;    // the rows of all earlier laps
    int began = -size;    // in lane i: where the latest step with barriers i began, counting those rows
    u32 choice_laps = 0;  // a bit for each choice
    u32 stage_step = 0;   // the stage's first
    bool early = false;   // whether the workers have yet to get through that one

    INLINE static Barriers& barriers(u32 step) {
        __shared__ Barriers all[MOST_STEPS];
        return all[step % MOST_STEPS];
    }
    INLINE static int phase(u32 step) { return step / MOST_STEPS % 2; }
    // Each of the two opens when the workers have chosen the rows to fetch.
    INLINE static Release& chosen(int choice) {
        __shared__ Release choices[2];
        return choices[choice];
    }

    // It is also a barrier of the whole block.
    INLINE Ring(int size) : size(size) {
        if (threadIdx.x < 2) chosen(threadIdx.x).start(WORKING_WARPS);
        if (threadIdx.x < MOST_STEPS)
            barriers(threadIdx.x).empty.start(WORKING_WARPS), barriers(threadIdx.x).full.start(FETCHERS);
        __syncthreads();
    }
    INLINE float4* end() const { return shared_memory + size * (PITCH / 16); }

    INLINE char* allot(int height) {
        if (next + height > size) next = 0, laps_rows += size;
        next += height;
        return (char*)shared_memory + (next - height) * PITCH;
    }

    // All workers announce a choice, and all fetchers await it. A step must follow before the same is announced again.
    INLINE void announce(int choice) const { chosen(choice).arrive(); }
    INLINE void await_choice(int choice) {
        chosen(choice).await(choice_laps >> choice & 1);
        choice_laps ^= 1 << choice, early = false;
    }

    // Waits until the workers are done with the rows just allotted, and with this step's barriers.
    INLINE void await_room() const {
        u32 may_stay = __ballot_sync(ALL_LANES, began >= max(laps_rows + next - size, 0));
        u32 last_to_leave = step - 1 - min(__popc(may_stay), MOST_STEPS - 1);
        barriers(last_to_leave).empty.await(phase(last_to_leave));
    }

    // Copies under way hold up every load behind them, such as those of the stage that the workers are still in. So
    // the steps of a later stage come one at a time.
    INLINE void begin_stage() { stage_step = step, early = true; }
    INLINE void hold_back() {
        early = step == stage_step || !__ballot_sync(ALL_LANES, barriers(stage_step).empty.is_open(phase(stage_step)));
        if (early) barriers(step - 1).full.await(phase(step - 1));
    }

    // Fills a step of `height` rows with `strips` strips from `strip` on. Row i of the tiles of the d-th row of warps
    // is the wanted row place(d, i), unless that is negative.
    template <class Place>
    INLINE void fetch(const Rows& rows, const Warps& warps, int height, int strip, int strips, Place place) {
        char* tiles = allot(height);
        await_room();
        if (PERSISTENT && early) hold_back();
        if (LANE == step % MOST_STEPS) began = laps_rows + next - height;
        int bytes = 0;
#pragma unroll 1
        for (int first = 0; first < TILE_ROWS * warps.down; first += 32 * FETCHERS) {
            u32 own = first + LANE * FETCHERS + WARP % FETCHERS, part = own / TILE_ROWS;
            int row = part < warps.down ? place(part, own % TILE_ROWS) : -1;
            char* target = tiles + own % TILE_ROWS * PITCH + part * warps.across * STRIP_BYTES;
            const char* source = row < 0 ? nullptr : rows.at(row, strip);
            bytes += barriers(step).full.copy(row >= 0, target, source, strips * STRIP_BYTES);
        }
        barriers(step++).full.close(bytes);
    }

    // Calls use(the step's `Tiles`) once they are there, if `wanted`. Rows and strips that were not fetched are stale.
    template <class Use> INLINE void take(int height, bool wanted, Use use) {
        Tiles tiles{allot(height), height};
        barriers(step).full.await(phase(step));
        if (wanted) use(tiles);
        barriers(step++).empty.arrive();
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
