// The arithmetic of an input-major GEMV, whose matrix has a row for each input: a block's sum of its rows, each times a
// factor for each token. A row is read only if some token's factor is not zero. There are two ways:
// - `sum_rows` multiplies and adds over a list of those rows, so its work follows their number. A warp adds its rows
//   one after another, and a row that only other tokens need adds an exact zero.
// - `sum_tiles` takes quantised rows on tensor cores. They round by where a row falls in a tile, so every row keeps its
//   place, fetched or not, and a token has the same bits whichever rows the others need. The factor is rounded to bf16,
//   and so is its product with a group's scale.
#pragma once
#include "ring.cuh"
#include "batch.cuh"

INLINE float fma_with_subnormals(float a, float b, float c) {
#ifdef __CUDA_ARCH__
    asm("fma.rn.f32 %0, %1, %2, %0;" : "+f"(c) : "f"(a), "f"(b));  // CuPy has the compiler flush them to zero
    return c;
#else
    return float(a * shim::exactly(__float_as_uint(b)) + c);
#endif
}

// Those of a block's rows that some token needs, in order. `Owners` is a `Share`.
template <class Owners> struct LiveRows {
    static constexpr int ROWS = Owners::ROWS, WORDS = ROWS / 32;
    struct Memory {
        ByToken factors[ROWS];  // of each listed row
        int rows[ROWS];
        int places[ROWS + 1];  // how many lie before each of the block's rows, and before its end
        u32 votes[WORKING_WARPS];
    };
    Memory* memory;

    INLINE LiveRows(float4* start) : memory((Memory*)start) {}
    INLINE float4* end() const { return (float4*)memory + (sizeof(Memory) + 15) / 16; }
    INLINE int count() const { return memory->places[ROWS]; }

    // Every worker says whether its tokens need its row. Returns that row's place in the list, or -1. A barrier must
    // follow.
    INLINE int list(bool needed) const {
        Owners::vote(memory->votes, needed);
        sync_workers();
        if (threadIdx.x / ROWS >= TOKENS) return -1;
        int row = Owners::row();
        u32 bits = Owners::needed(memory->votes, LANE % WORDS);
        int place = __reduce_add_sync(ALL_LANES, LANE < row / 32 ? __popc(bits) : 0);
        bits = __shfl_sync(ALL_LANES, bits, row / 32);
        place += __popc(bits & ((1u << LANE) - 1));
        bool live = bits >> LANE & 1;
        if (threadIdx.x < ROWS) {
            if (live) memory->rows[place] = row;
            memory->places[row] = place;
            if (row == ROWS - 1) memory->places[ROWS] = place + live;
        }
        return live ? place : -1;
    }

    INLINE void set_factors(int place, const float (&factors)[Owners::TURNS]) const {
        if (place >= 0)
            Owners::each_token([&](int turn, int t) { memory->factors[place].of[t] = factors[turn] * FACTOR_RAISE; });
    }
};

// How the blocks of a launch share a matrix. Each row of warps has its own partial sums.
struct SumShape {
    Warps warps;
    INT part_rows;  // of a row of warps, live or not
    INT block_strips;
    INT count;  // of the partial sums of one token and expert
    INT tiled;  // whether `sum_tiles` adds the rows up. A part then has whole tiles.

    INLINE int block_rows() const { return warps.down * part_rows; }
};

// A block's work. A row of warps takes the wanted rows of its part, and each of its warps every `across`-th strip.
struct SumPlan {
    const SumShape& shape;
    const int* places;  // of `LiveRows`, or null for all `count` rows
    int count, first_strip, stop_strip;

    INLINE SumPlan(const SumShape& shape, int columns, int count, const int* places, int first_strip)
        : shape(shape),
          places(places),
          count(count),
          first_strip(first_strip),
          stop_strip(min(first_strip + shape.block_strips, strips_of(columns))) {}

    // Of any part. Even without any, a slot follows the list, and the zeros are written.
    INLINE int most_rows() const {
        int most = shape.warps.down == 1 ? start(1) : __reduce_max_sync(ALL_LANES, start(LANE + 1) - start(LANE));
        return max(most, 1);
    }
    INLINE int start(int part) const {
        int row = min(part * shape.part_rows, count);
        return places ? places[row] : row;
    }
};

INLINE void fetch_sums(Ring& ring, const Rows& rows, const SumPlan& plan) {
    const Warps& warps = plan.shape.warps;
    int most_rows = plan.most_rows();
#pragma unroll 1
    for (int strip = plan.first_strip; strip < plan.stop_strip; strip += warps.across)
#pragma unroll 1
        for (int first = 0; first < most_rows; first += TILE_ROWS) {
            auto place = [&](int part, int i) {
                return (i += first + plan.start(part)) < plan.start(part + 1) ? i : -1;
            };
            int height = min(most_rows - first, TILE_ROWS);
            ring.fetch(rows, warps, height, strip, min(warps.across, plan.stop_strip - strip), place);
        }
}

// A lane's sums of its word's columns.
struct Columns {
    typedef Floats<PER_WORD> Values;
    Values sums[TOKENS] = {};
    ByToken totals = {};  // of the factors, to take the zero's code off at the end

    INLINE void add(const char* row, const Strip& own, ByToken factors) {
        LaneWord word(row, own);
        FOR_TOKENS(t) {
            float factor = QUANTISED ? __fmul_rn(factors.of[t], word.scale) : factors.of[t];
            if (QUANTISED) totals.of[t] = __fadd_rn(totals.of[t], factor);
#pragma unroll
            for (int j = 0; j < PER_WORD; j++)
                sums[t].of[j] = fma_with_subnormals(factor, LaneWord::level(word.words[j % 2], j), sums[t].of[j]);
        }
    }

    INLINE Values finished(int token) const {
        Values values = sums[token];
        float offset = __fmul_rn(totals.of[token], -ZERO / FACTOR_RAISE);
#pragma unroll
        for (int j = 0; QUANTISED && j < PER_WORD; j++)
            values.of[j] = fmaf(values.of[j], LaneWord::restoring(j), offset);
        return values;
    }
};

// Where a launch's sums go.
struct Partials {
    float* sums;  // (tokens, active, shape.count, columns)
    INT columns;

    INLINE float* row(const SumShape& shape, int run, int block, int part) const {
        return sums + i64(run * shape.count + block * shape.warps.down + part) * columns;
    }
};

// The workers' side of `fetch_sums`. The block is the `block`-th along the matrix's rows.
INLINE void sum_rows(Ring& ring, const SumPlan& plan, const ByToken* factors, int block, const Turn& turn,
                     const Partials& partials, const Stage& stage) {
    const Warps& warps = plan.shape.warps;
    int part = warps.row(), start = plan.start(part), rows = plan.start(part + 1) - start, most_rows = plan.most_rows();
    Strip own = LaneWord::places();
#pragma unroll 1
    for (int first_strip = plan.first_strip; first_strip < plan.stop_strip; first_strip += warps.across) {
        int column = (first_strip + warps.column()) * STRIP_COLUMNS + LANE * PER_WORD;
        bool working = part < warps.down && first_strip + warps.column() < plan.stop_strip;
        Columns sums;
#pragma unroll 1
        for (int first = 0; first < most_rows; first += TILE_ROWS)
            ring.take(min(most_rows - first, TILE_ROWS), working, [&](const Tiles& tiles) {
                const char* row = tiles.first;
                const ByToken* next = factors + start + first;
                constexpr int TOGETHER = ALONE ? 8 : 2;
                int left = min(TILE_ROWS, rows - first);
#pragma unroll 1
                for (; left >= TOGETHER; left -= TOGETHER, row += TOGETHER * PITCH, next += TOGETHER)
#pragma unroll
                    for (int i = 0; i < TOGETHER; i++) sums.add(row + i * PITCH, own, next[i]);
#pragma unroll 1
                for (; left > 0; left--, row += PITCH) sums.add(row, own, *next++);
            });
        if (!working || column >= partials.columns) continue;
        FOR_TOKENS(t) {
            if (turn.serves(t))
                stage.send(partials.row(plan.shape, turn.run(t), block, part) + column, sums.finished(t));
        }
    }
}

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

    // Strips that lie together have their eight scales together.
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

// The workers' side of `fetch_tiles`. The block is the `block`-th along the matrix's rows.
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
            if (WORD_BITS == 4) return stage.send(place + LANE / 4 * 4, values);
            stage.send(place + LANE / 4 * 2, Floats<2>{values.of[0], values.of[1]});
            stage.send(place + LANE / 4 * 2 + 16, Floats<2>{values.of[2], values.of[3]});
        });
    }
}
