// The arithmetic of an output-major GEMV, whose matrix has a row for each output: a block's dot products of its rows
// with each token's input. Except in f32, tensor cores take 16 rows at once. A group's sum starts from what the zero's
// code takes off, and is then multiplied by the group's scale.
#pragma once
#include "batch.cuh"
#include "ring.cuh"

// The tokens' inputs in shared memory: times their gain, padded with zeros to whole strips, and except in f32 rounded
// to bf16. The scale of the RMSNorm is left for the results, so that the input needs one pass.
struct Staged {
    static constexpr int OCTET_BYTES = FORMAT == F32 ? 32 : 16;
    Norm norm;
    int octets;

    INLINE Staged(int columns, float4* memory) : norm(memory), octets(strips_of(columns) * (STRIP_COLUMNS / 8)) {}
    // Each token's start is moved by 64 bytes, so that two tokens' groups lie in different banks.
    INLINE char* at(int token, int octet) const {
        return (char*)norm.end() + token * (octets * OCTET_BYTES + 64) + octet * OCTET_BYTES;
    }
    // What the zero's code adds to each group's sum, negated.
    INLINE float* offsets(int token) const { return (float*)at(TOKENS, 0) + token * (octets / 4); }
    INLINE float4* end() const { return (float4*)offsets(QUANTISED ? TOKENS : 0); }

    // A barrier must follow.
    INLINE void fill(const Input& x, const Stage& stage) const {
        ByToken squares = {};
#pragma unroll 1
        FOR_THREADS(octet, octets) {
            auto inside = [&](int k) { return 4 * quad_of_octet(octet, k % 2) < x.size; };
            Quad gains[2], values[2 * TOKENS];
#pragma unroll
            for (int k = 0; k < 2; k++)
                gains[k] = inside(k) && x.gain ? ((const Quad*)x.gain)[quad_of_octet(octet, k)] : Quad{1, 1, 1, 1};
            stage.receive(values, inside, [&](int k) { return x.of(k / 2) + 4 * quad_of_octet(octet, k % 2); });
            FOR_TOKENS(t) {
                squares.of[t] = add_squares(add_squares(squares.of[t], values[2 * t]), values[2 * t + 1]);
                Floats<8> scaled;
#pragma unroll
                for (int j = 0; j < 8; j++)
                    scaled.of[j] = __fmul_rn(values[2 * t + j / 4].of[j % 4], gains[j / 4].of[j % 4]);
                if constexpr (FORMAT == F32) *(Floats<8>*)at(t, octet) = scaled;
                else put_rounded(t, octet, scaled.of);
            }
        }
        if (x.gain) norm.give(squares);
    }

    INLINE void put_rounded(int token, int octet, const float* values) const {
        Pairs pairs;
        float sum = 0;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            float raise = OPERAND_RAISE / pair_excess(i);
            u32 pair = round_pair(values[first_of_pair(i)] * raise, values[first_of_pair(i) + PAIR_DISTANCE] * raise);
            pairs.of[i] = pair, sum = fmaf(half_of(pair, 0) + half_of(pair, 1), 1 / raise, sum);
        }
        *(Pairs*)at(token, octet) = pairs;
        if (!QUANTISED) return;
        sum += __shfl_xor_sync(ALL_LANES, sum, 1), sum += __shfl_xor_sync(ALL_LANES, sum, 2);
        if (LANE % 4 == 0) offsets(token)[octet / 4] = sum * (-ZERO * PRODUCTS_LOWERED);
    }
};

// A row of warps takes every `down`-th run of 16 rows, and each of its warps every `across`-th strip.
INLINE void fetch_dots(Ring& ring, const Rows& rows, int stop, const Warps& warps) {
    int strips = strips_of(rows.matrix.columns);
#pragma unroll 1
    for (int first = 0; first < stop; first += warps.down * TILE_ROWS) {
        auto place = [&](int part, int i) { return (i += first + part * TILE_ROWS) < stop ? i : -1; };
#pragma unroll 1
        for (int strip = 0; strip < strips; strip += warps.across)
            ring.fetch(rows, warps, min(stop - first, TILE_ROWS), strip, min(warps.across, strips - strip), place);
    }
}

// As one instruction. Given a branch, the compiler would work the factors out again in each.
INLINE void add_if(bool wanted, float a, float b, float& sum) {
#ifdef __CUDA_ARCH__
    asm("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p fma.rn.ftz.f32 %0, %1, %2, %0; }"
        : "+f"(sum)
        : "f"(a), "f"(b), "r"(u32(wanted)));
#else
    if (wanted) sum = fmaf(a, b, sum);
#endif
}

// A warp's sums of 16 rows. Lane 4 g + q has rows g and g + 8. Each quarter of a strip has sums of its own. In f32, and
// for one token's codes, they are lane q's. Otherwise that lane has all quarters of tokens 2 q and 2 q + 1.
struct TileDots {
    static constexpr bool BY_LANE = FORMAT == F32 || (QUANTISED && ALONE);
    static constexpr int HELD = FORMAT == F32 || ALONE ? TOKENS : 2, QUARTERS = QUANTISED && !ALONE ? 4 : 1;
    static constexpr int QUARTER_GROUPS = (PER_WORD + 3) / 4;
    float sums[2][HELD][QUARTERS] = {};

    INLINE void add(const Tiles& tiles, const Staged& x, int strip) {
        int own = QUANTISED ? Strip(WARP).scales : Strip(WARP).words + LANE % 4 * (FORMAT == F32 ? 32 : 16);
        const char* rows[2] = {tiles.row(LANE / 4) + own, tiles.row(LANE / 4 + 8) + own};
        if constexpr (FORMAT == F32) add_floats(rows, x, strip);
        else if constexpr (FORMAT == BF16) add_halves(rows, x, strip);
        else if constexpr (ALONE) add_codes_alone(tiles, rows, x, strip);
        else add_codes(tiles, rows, x, strip);
    }

    // use(token, row, its sum) for those that this lane writes.
    template <class Use> INLINE void finish(Use use) const {
#pragma unroll
        for (int k = 0; k < HELD; k++) {
            auto whole = [&](int half) { return sum_in_pairs<QUARTERS>([&](int own) { return sums[half][k][own]; }); };
            auto write = [&](int token, int half, float sum) {
                use(token, 8 * half + LANE / 4, sum / PRODUCTS_LOWERED);
            };
            if (BY_LANE) {  // odd lanes take over the lower row
                bool odd = LANE % 2;
                float sum = (odd ? whole(1) : whole(0)) + __shfl_xor_sync(ALL_LANES, odd ? whole(0) : whole(1), 1);
                sum += __shfl_xor_sync(ALL_LANES, sum, 2);
                if (LANE % 4 < 2) write(k, odd, sum);
            } else if (int token = LANE % 4 * 2 + k; token < TOKENS) {
                write(token, 0, whole(0)), write(token, 1, whole(1));
            }
        }
    }

    INLINE static void multiply_group(float (&dots)[4], const Pairs& upper, const Pairs& lower, const Pairs& input) {
        multiply(dots, upper.of, lower.of, input.of), multiply(dots, upper.of + 2, lower.of + 2, input.of + 2);
    }

    // The products' eight columns are tokens.
    INLINE void add_codes(const Tiles& tiles, const char* const* own_scales, const Staged& x, int strip) {
        constexpr int PAIRS = (PER_WORD + 1) / 2;
        struct alignas(4 * PAIRS) Scales {
            u32 pairs[PAIRS];
        } scales[2] = {*(const Scales*)own_scales[0], *(const Scales*)own_scales[1]};
        Floats<PER_WORD> offsets[2];
#pragma unroll
        for (int k = 0; k < 2; k++)
            offsets[k] = ((const Floats<PER_WORD>*)x.offsets((LANE % 4 * 2 + k) % TOKENS))[strip];
        const Pairs* inputs = (const Pairs*)x.at(LANE / 4 % TOKENS, strip * (STRIP_COLUMNS / 8) + LANE % 4);
        each_group<false>(tiles, [&](int group, const Pairs& upper, const Pairs& lower) {
            float even = offsets[0].of[group], odd = offsets[1].of[group], dots[4] = {even, odd, even, odd};
            multiply_group(dots, upper, lower, Pairs(inputs[4 * group]));
#pragma unroll
            for (int i = 0; i < 4; i++) {
                float& sum = sums[i / 2][i % HELD][group / QUARTER_GROUPS % QUARTERS];
                sum = fmaf(dots[i], half_of(scales[i / 2].pairs[group / 2], group % 2), sum);
            }
        });
    }

    // The products' eight columns are the input's groups, so that one load gets them all. Of each product, only the
    // column of the codes' own group is of use.
    INLINE void add_codes_alone(const Tiles& tiles, const char* const* own_scales, const Staged& x, int strip) {
        int quarter = LANE % 4;
        float scales[2][2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const char* place = own_scales[half] + 2 * QUARTER_GROUPS * quarter;
            u32 pair = QUARTER_GROUPS == 2 ? *(const u32*)place : *(const bf16*)place;
            scales[half][0] = half_of(pair, 0), scales[half][1] = half_of(pair, 1);
        }
        Floats<QUARTER_GROUPS> offsets = ((const Floats<QUARTER_GROUPS>*)x.offsets(0))[4 * strip + quarter];
        Pairs input = *(const Pairs*)x.at(0, strip * (STRIP_COLUMNS / 8) + LANE / 4 * PER_WORD / 8 * 4 + quarter);
        each_group<false>(tiles, [&](int group, const Pairs& upper, const Pairs& lower) {
            float even = offsets.of[0], odd = offsets.of[QUARTER_GROUPS - 1], dots[4] = {even, odd, even, odd};
            multiply_group(dots, upper, lower, input);
#pragma unroll
            for (int half = 0, own = group % QUARTER_GROUPS; half < 2; half++)
                add_if(quarter == group / QUARTER_GROUPS, dots[2 * half + own], scales[half][own], sums[half][0][0]);
        });
    }

    INLINE void add_halves(const char* const* words, const Staged& x, int strip) {
        const Pairs* inputs = (const Pairs*)x.at(LANE / 4 % TOKENS, strip * (STRIP_COLUMNS / 8) + LANE % 4);
#pragma unroll
        for (int group = 0; group < 2; group++) {
            Pairs upper = *(const Pairs*)(words[0] + 64 * group), lower = *(const Pairs*)(words[1] + 64 * group);
            float dots[4] = {};
            multiply_group(dots, upper, lower, Pairs(inputs[4 * group]));
#pragma unroll
            for (int i = 0; i < 2 * HELD; i++) sums[i / HELD][i % HELD][0] += dots[i / HELD * 2 + i % HELD];
        }
    }

    INLINE void add_floats(const char* const* words, const Staged& x, int strip) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            float4 w = ((const float4*)words[i / 2])[i % 2];
#pragma unroll
            for (int t = 0; t < HELD; t++) {
                float4 v = ((const float4*)x.at(t, 4 * strip + LANE % 4))[i % 2];
                float& sum = sums[i / 2][t][0];
                sum = fmaf(w.w, v.w, fmaf(w.z, v.z, fmaf(w.y, v.y, fmaf(w.x, v.x, sum))));
            }
        }
    }
};

// Each column of warps' share of the products.
struct Dots {
    float* parts;  // (across, TOKENS, room)
    int room;

    INLINE Dots(float* memory, int rows) : parts(memory), room((rows + TILE_ROWS - 1) / TILE_ROWS * TILE_ROWS) {}
    INLINE float& at(int part, int token, int place) const { return parts[(part * TOKENS + token) * room + place]; }
    INLINE float total(int across, int token, int place) const {
        return sum_in_pairs<WORKING_WARPS>([&](int part) { return part < across ? at(part, token, place) : -0.0f; });
    }

    // The workers' side of `fetch_dots`. It is also a barrier.
    INLINE void compute(Ring& ring, int count, const Warps& warps, const Staged& x) const {
        int strips = x.octets / (STRIP_COLUMNS / 8), column = warps.column();
#pragma unroll 1
        for (int first = 0, start = warps.row() * TILE_ROWS; first < count; first += warps.down * TILE_ROWS) {
            TileDots tile;
            bool working = warps.down == 1 || first + start < count;
#pragma unroll 1
            for (int left = 0; left < strips; left += warps.across) {
                bool inside = (strips & (warps.across - 1)) == 0 || left + column < strips;
                ring.take(min(count - first, TILE_ROWS), working && inside,
                          [&](const Tiles& tiles) { tile.add(tiles, x, left + column); });
            }
            if (working)
                tile.finish([&](int token, int row, float sum) { at(column, token, first + start + row) = sum; });
        }
        sync_workers();
    }
};
