// A further warp of the persistent kernel. It goes through the fetchers' steps ahead of them, as far as no choice is
// needed. While the ring is full and memory is idle, it has those rows brought into L2.
#pragma once
#include "ring.cuh"

INLINE bool is_scout() { return WARP == WORKING_WARPS + FETCHERS; }

struct Scout {
    static constexpr int LEAD_ROWS = LEAD_BYTES / PITCH;
    int position = 0;  // as `Ring::foreseen_rows`

    // Returns false once the fetchers have passed. Prefetches beside copies under way would only slow them.
    INLINE bool await_idle_memory() const {
        for (;; rest()) {
            Progress seen = Progress::read();
            if (position < seen.rows) return false;
            bool landed = Ring::barriers(seen.step - 1).full.is_open(Ring::phase(seen.step - 1));
            if (__ballot_sync(ALL_LANES, landed) && seen.wants_room && position - seen.rows <= LEAD_ROWS) return true;
        }
    }

    // These two stand in for those of `Ring`.
    INLINE bool await_choice(int) const { return false; }

    template <class Place>
    INLINE void fetch(const Rows& rows, const Warps& warps, int height, int strip, int strips, Place place) {
        bool in_time = await_idle_memory();
        position += height;
#pragma unroll 1
        for (int own = LANE; in_time && own < TILE_ROWS * warps.down; own += 32)
            if (int row = place(own / TILE_ROWS, own % TILE_ROWS); row >= 0)
                prefetch_run(rows.at(row, strip), strips * STRIP_BYTES);
    }
};
