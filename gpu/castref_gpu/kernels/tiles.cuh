// sums.cuh's product on tensor cores, for codes. They round by where a row falls in a tile, so every row keeps its
// place, fetched or not, and a token has the same bits whichever rows the others need. The factor is rounded to bf16,
// and so is its product with a group's scale.
#pragma once
#include "codes.cuh"
#include "sums.cuh"

// A block's factors, and the rows that some token needs. `Owners` is a `Share`.
template <class Owners> struct TiledRows {
    struct Memory {
        uint4 no_scales;                         // zeros, in place of the stale ones of a row that is not needed
        bf16 factors[TOKENS][Owners::ROWS + 8];  // the tokens' lie in different banks
        u32 votes[WORKING_WARPS];
    };
    Memory* memory;

    INLINE TiledRows(float4* start) : memory((Memory*)start) {}
    INLINE float4* end() const { return (float4*)memory + (sizeof(Memory) + 15) / 16; }
    INLINE bool is_needed(int row) const { return Owners::needed(memory->votes, row / 32) >> row % 32 & 1; }
    INLINE int count() const {
        int rows = 0;
#pragma unroll
        for (int word = 0; word < Owners::ROWS / 32; word++) rows += __popc(Owners::needed(memory->votes, word));
        return rows;
    }

    // Every worker says whether its tokens need its row. A barrier must follow.
    INLINE void set(bool needed, const float (&factors)[Owners::TURNS]) const {
        Owners::vote(memory->votes, needed);
        Owners::each_token(
            [&](int turn, int t) { store(memory->factors[t] + Owners::row(), factors[turn] * OPERAND_RAISE); });
        if (threadIdx.x == 0) memory->no_scales = uint4{};
    }
};

// All the block's rows, or if `chosen` those that are needed.
template <class Owners>
INLINE void fetch_tiles(Ring& ring, const Rows& rows, const SumPlan& plan, const TiledRows<Owners>& tiled,
                        bool chosen) {
    const Warps& warps = plan.shape.warps;
#pragma unroll 1
    for (int strip = plan.first_strip; strip < plan.stop_strip; strip += warps.across)
#pragma unroll 1
        for (int first = 0; first < plan.shape.part_rows; first += TILE_ROWS) {
            auto place = [&](int part, int i) {
                int row = part * plan.shape.part_rows + first + i;
                return (chosen ? tiled.is_needed(row) : row < plan.count) ? row : -1;
            };
            ring.fetch(rows, warps, TILE_ROWS, strip, min(warps.across, plan.stop_strip - strip), place);
        }
}

// A warp's sums of its strip. Lane 4 g + q has four of each group's columns, for the products' columns 2 q and 2 q + 1.
// Those are tokens. For one token they are groups instead, so that all groups share the registers.
struct TileSums {
    static constexpr u32 ONES = 0x3F803F80;
    float sums[ALONE ? 1 : PER_WORD][2][4] = {};
    // Of the factors times the scales, to take the zero's code off. For tokens, a row is a group.
    float totals[4] = {};

    // A pair of int8's strips has its eight scales together.
    INLINE static int first_scale() { return WARP % STRIPS_TOGETHER * PER_WORD; }

    // The tile's rows start at the block's row `first`.
    template <class Owners> INLINE void add(const Tiles& tiles, const TiledRows<Owners>& tiled, int first) {
        const char* stored = tiles.row(LANE % 16) + Strip(WARP - WARP % STRIPS_TOGETHER).scales;
        u32 scales[4];  // of group g, for rows 2 q and 2 q + 1, and for those eight further
        load_matrices<true>(
            scales, (const bf16*)(tiled.is_needed(first + LANE % 16) ? stored : (char*)&tiled.memory->no_scales));
        const u32* own = (const u32*)(tiled.memory->factors[LANE / 4 % TOKENS] + first) + LANE % 4;
        u32 factors[2] = {own[0], own[4]}, scaled[2];
        if (ALONE) {
            scaled[0] = multiply_pairs(factors[0], scales[0]), scaled[1] = multiply_pairs(factors[1], scales[1]);
            u32 ones[2] = {ONES, ONES};
            multiply(totals, ones, ones, scaled);
        }
        each_group<true>(tiles, [&](int group, const Pairs& upper, const Pairs& lower) {
            u32 operand[2];
#pragma unroll
            for (int k = 0; k < 2; k++) {
                if (ALONE) operand[k] = LANE / 4 == first_scale() + group ? scaled[k] : 0;
                else
                    operand[k] = multiply_pairs(
                        factors[k], __shfl_sync(ALL_LANES, scales[k], 4 * (first_scale() + group) + LANE % 4));
            }
#pragma unroll
            for (int n = 0; n < 2; n++) {
                u32 even[2] = {upper.of[2 * n], lower.of[2 * n]}, odd[2] = {upper.of[2 * n + 1], lower.of[2 * n + 1]};
                multiply(sums[ALONE ? 0 : group][n], even, odd, operand);
            }
            u32 one = LANE / 4 == group ? ONES : 0, ones[2] = {one, one};
            if (!ALONE) multiply(totals, ones, ones, operand);
        });
    }

    // use(token, group, the sums of this lane's four columns).
    template <class Use> INLINE void finish(Use use) const {
#pragma unroll
        for (int i = 0; i < (ALONE ? 2 : 2 * PER_WORD); i++) {
            float total = ALONE ? totals[i % 2] : __shfl_sync(ALL_LANES, totals[i % 2], i / 2 * 4 + LANE % 4);
            float offset = __fmul_rn(total, -ZERO / OPERAND_RAISE);
            Quad values;
#pragma unroll
            for (int j = 0; j < 4; j++)
                values.of[j] =
                    fmaf(sums[i / 2][j / 2][j % 2 * 2 + i % 2], 1 / PRODUCTS_LOWERED / pair_excess(j), offset);
            int column = LANE % 4 * 2 + i % 2, token = ALONE ? 0 : column,
                group = ALONE ? column - first_scale() : i / 2;
            if (token < TOKENS && group >= 0 && group < PER_WORD) use(token, group, values);
        }
    }
};

// The twin of `fetch_tiles`. The block is the `block`-th along the matrix's rows.
template <class Owners>
INLINE void sum_tiles(Ring& ring, const SumPlan& plan, const TiledRows<Owners>& tiled, int block, const Turn& turn,
                      const Partials& partials, const Stage& stage) {
    const Warps& warps = plan.shape.warps;
    int part = warps.row(), start = part * plan.shape.part_rows;
#pragma unroll 1
    for (int first_strip = plan.first_strip; first_strip < plan.stop_strip; first_strip += warps.across) {
        int strip = first_strip + warps.column();
        bool working = part < warps.down && strip < plan.stop_strip;
        TileSums sums;
#pragma unroll 1
        for (int first = 0; first < plan.shape.part_rows; first += TILE_ROWS)
            ring.take(TILE_ROWS, working, [&](const Tiles& tiles) { sums.add(tiles, tiled, start + first); });
        if (!working) continue;
        sums.finish([&](int token, int group, const Quad& values) {
            int column = strip * STRIP_COLUMNS + 32 * group;
            if (!turn.serves(token) || column >= partials.columns) return;
            float* place = partials.row(plan.shape, turn.run(token), block, part) + column;
            if (BITS != 8) return stage.send(place + LANE / 4 * 4, values);
            stage.send(place + LANE / 4 * 2, Floats<2>{values.of[0], values.of[1]});
            stage.send(place + LANE / 4 * 2 + 16, Floats<2>{values.of[2], values.of[3]});
        });
    }
}
