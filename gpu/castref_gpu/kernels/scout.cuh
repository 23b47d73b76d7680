// A further warp of the persistent kernel. It goes through the fetchers' steps ahead of them, as far as no choice is
// needed, and brings those rows into L2. So memory has work even while the ring is full.
#pragma once
#include "ring.cuh"

INLINE bool is_scout() { return WARP == WORKING_WARPS + FETCHERS; }

struct Scout {
    static constexpr int LEAD_ROWS = LEAD_BYTES / PITCH, BURST_ROWS = 4;
    Pace pace;
    u32 position = 0;  // as `Ring::progress`

    INLINE int lead() const { return position - __shfl_sync(ALL_LANES, LANE ? 0 : atomicAdd(Ring::progress(), 0u), 0); }

    // These two stand in for those of `Ring`.
    INLINE bool await_choice(int, const Guess&) const { return false; }

    template <class Place>
    INLINE void fetch(const Rows& rows, const Warps& warps, int height, int strip, int strips, Place place) {
        int ahead;
        while ((ahead = lead()) > LEAD_ROWS) Pace::rest();
        position += height;
        if (ahead < 0) return;
#pragma unroll 1
        for (int first = 0; first < height; first += BURST_ROWS) {
            while (!pace.is_due()) Pace::rest();
            int wanted = 0;
#pragma unroll 1
            for (int part = LANE / BURST_ROWS; part - LANE / BURST_ROWS < warps.down; part += 32 / BURST_ROWS) {
                int row = part < warps.down ? place(part, first + LANE % BURST_ROWS) : -1;
                if (row >= 0) prefetch_run(rows.at(row, strip), strips * STRIP_BYTES);
                wanted += __popc(__ballot_sync(ALL_LANES, row >= 0));
            }
            pace.spend(wanted * strips * STRIP_BYTES);
        }
    }
};
