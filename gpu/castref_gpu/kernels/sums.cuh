// The product with a matrix whose rows are inputs: a block's sum of its rows, each times a factor for each token.
// A row is read only if some token's factor is not zero. A warp adds its rows one after another, so that a row which
// only other tokens need adds an exact zero. The work follows the rows that are read, which suits very few of them.
#pragma once
#include "batch.cuh"
#include "ring.cuh"

// A code that is only masked out of its word is a subnormal float, 2^-149 times its value, and needs no conversion.
// Factors are raised to bring the products back into range.
constexpr float RAISE = SCALED ? 0x1p90f : 1;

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
            Owners::each_token([&](int turn, int t) { memory->factors[place].of[t] = factors[turn] * RAISE; });
    }
};

// How the blocks of a launch share a matrix. Each row of warps has its own partial sums.
struct SumShape {
    Warps warps;
    INT part_rows;  // of a row of warps, live or not
    INT block_strips;
    INT count;  // of the partial sums of one token and expert
    INT tiled;  // whether tiles.cuh adds the rows up. A part then has whole tiles.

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

    // Of any part. Even without any, a step follows the list, and the zeros are written.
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

    // A subnormal has 24 bits, so codes above those are moved down.
    INLINE static constexpr int bit_of(int j) { return BITS == 5 ? j / 2 * 8 : j * WORD_BITS; }
    INLINE static float weight(u32 word, int j) {
        if (!SCALED) return BITS == 32 ? __uint_as_float(word) : half_of(word, j);
        return __uint_as_float((bit_of(j) < 24 ? word : word >> 24) & (2 * ZERO - 1) << bit_of(j) % 24);
    }

    // `own` has the places of this lane's word, scale and fifth bits in the row.
    INLINE void add(const char* row, const Strip& own, ByToken factors) {
        u32 word = *(const u32*)(row + own.words), words[2] = {word, word};  // of the even columns, and of the odd
        if constexpr (BITS == 5) {
            u32 fifths = *(const u32*)(row + own.fifths) >> LANE % 4 * 2;
            words[0] = mask_and_flip(word, 0x0F0F0F0F, fifths << 4 & 0x10101010);
            words[1] = mask_and_flip(word >> 4, 0x0F0F0F0F, fifths << 3 & 0x10101010);
        }
        float scale = SCALED ? to_float(*(const bf16*)(row + own.scales)) : 1;
        FOR_TOKENS(t) {
            float factor = SCALED ? __fmul_rn(factors.of[t], scale) : factors.of[t];
            if (SCALED) totals.of[t] = __fadd_rn(totals.of[t], factor);
#pragma unroll
            for (int j = 0; j < PER_WORD; j++)
                sums[t].of[j] = fma_with_subnormals(factor, weight(words[j % 2], j), sums[t].of[j]);
        }
    }

    INLINE Values finished(int token) const {
        Values values = sums[token];
        float offset = __fmul_rn(totals.of[token], -ZERO / RAISE);
#pragma unroll
        for (int j = 0; SCALED && j < PER_WORD; j++)
            values.of[j] = fmaf(values.of[j], 0x1p59f / (1 << bit_of(j) % 24), offset);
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

// The twin of `fetch_sums`. The block is the `block`-th along the matrix's rows.
INLINE void sum_rows(Ring& ring, const SumPlan& plan, const ByToken* factors, int block, const Turn& turn,
                     const Partials& partials, const Stage& stage) {
    const Warps& warps = plan.shape.warps;
    int part = warps.row(), start = plan.start(part), rows = plan.start(part + 1) - start, most_rows = plan.most_rows();
    Strip own(WARP);
    own.words += 4 * LANE, own.scales += LANE * PER_WORD / 32 * 2, own.fifths += LANE / 4 * 4;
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
