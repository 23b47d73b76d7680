// The product with a matrix whose rows are outputs: a block's dot products of its rows with each token's input.
// Except in f32, tensor cores take 16 rows and 8 tokens at once, with the input rounded to bf16. A code that is only
// masked out of its word is a subnormal bf16, 2^-133 times its value, and needs no conversion. The zero's code and the
// group's scale are applied to the group's sums.
#pragma once
#include "batch.cuh"
#include "ring.cuh"
#include "tensor_cores.cuh"

// Four lanes share a group of a row, and each takes eight neighbouring columns as four pairs. These are the columns
// whose codes lie 16 bits apart, so that one mask finds both.
INLINE constexpr int first_of_pair(int pair) {
    return BITS == 16 ? 2 * pair : BITS == 8 ? pair / 2 * 4 + pair % 2 : pair;
}
constexpr int PAIR_DISTANCE = 16 / WORD_BITS;

struct alignas(16) Pairs {
    u32 of[4];
};

// The input is raised to bring the products back into range. They are then so much smaller than they should be.
constexpr float INPUT_RAISE = SCALED ? 0x1p96f : 1, DOTS_LOWERED = SCALED ? 0x1p-37f : 1;
// int4's odd pairs are left four bits up in their halves, which spares a shift.
INLINE constexpr float pair_raise(int pair) { return BITS == 4 && pair % 2 ? INPUT_RAISE / 16 : INPUT_RAISE; }

// This lane's codes of one group of a row. `words` and `fifths` point at its own of the first group.
INLINE Pairs codes(const char* words, const char* fifths, int group) {
    if constexpr (BITS == 8) {
        uint2 two = *(const uint2*)(words + 32 * group);
        return Pairs{two.x & 0x00FF00FF, __byte_perm(two.x, 0, 0x4341), two.y & 0x00FF00FF,
                     __byte_perm(two.y, 0, 0x4341)};
    } else if constexpr (SCALED) {
        u32 word = *(const u32*)(words + 16 * group);
        if (BITS == 4)
            return Pairs{word & 0x000F000F, word & 0x00F000F0, word >> 8 & 0x000F000F, word >> 8 & 0x00F000F0};
        u32 bits = ((const u32*)fifths)[group] >> LANE % 4 * 2;
        Pairs pairs;
#pragma unroll
        for (int i = 0; i < 4; i++)
            pairs.of[i] = mask_and_flip(word >> 4 * i, 0x000F000F, bits >> (i / 2 * 8 + i % 2) << 4 & 0x00100010);
        return pairs;
    } else {
        return *(const Pairs*)(words + 64 * group);
    }
}

// The tokens' inputs in shared memory, times their gain, and filled up with zeros to whole strips. The scale of the
// RMSNorm is left for the results, so that the input needs one pass.
struct Staged {
    static constexpr int OCTET_BYTES = BITS == 32 ? 32 : 16;
    Norm norm;
    int octets;

    INLINE Staged(int columns, float4* memory) : norm(memory), octets(strips_of(columns) * (STRIP_COLUMNS / 8)) {}
    // Each token's start is moved by 64 bytes, so that two tokens' groups lie in different banks.
    INLINE char* at(int token, int octet) const {
        return (char*)norm.end() + token * (octets * OCTET_BYTES + 64) + octet * OCTET_BYTES;
    }
    // What the zero's code adds to each group's sum, negated.
    INLINE float* offsets(int token) const { return (float*)at(TOKENS, 0) + token * (octets / 4); }
    INLINE float4* end() const { return (float4*)offsets(SCALED ? TOKENS : 0); }

    // A barrier must follow.
    INLINE void fill(const Input& x) const {
        ByToken squares = {};
#pragma unroll 1
        FOR_THREADS(octet, octets) {
            bool inside = 8 * octet < x.stride;
            float4 gains[2], values[TOKENS][2];
#pragma unroll
            for (int k = 0; k < 2; k++) {
                gains[k] = inside && x.gain ? ((const float4*)x.gain)[2 * octet + k] : float4{1, 1, 1, 1};
                FOR_TOKENS(t) values[t][k] = inside ? ((const float4*)x.of(t))[2 * octet + k] : float4{};
            }
            FOR_TOKENS(t) {
                squares.of[t] = add_squares(add_squares(squares.of[t], values[t][0]), values[t][1]);
                float* v = (float*)values[t];
#pragma unroll
                for (int j = 0; j < 8; j++) v[j] *= ((float*)gains)[j];
                if constexpr (BITS == 32) {
                    ((float4*)at(t, octet))[0] = values[t][0], ((float4*)at(t, octet))[1] = values[t][1];
                } else {
                    Pairs pairs;
                    float sum = 0;
#pragma unroll
                    for (int i = 0; i < 4; i++) {
                        float low = v[first_of_pair(i)], high = v[first_of_pair(i) + PAIR_DISTANCE];
                        u32 pair = pairs.of[i] = round_pair(low * pair_raise(i), high * pair_raise(i));
                        float both = to_float(bf16(pair)) + __uint_as_float(pair & 0xFFFF0000u);
                        sum = fmaf(both, 1 / pair_raise(i), sum);
                    }
                    *(Pairs*)at(t, octet) = pairs;
                    if (SCALED) {
                        sum += __shfl_xor_sync(ALL_LANES, sum, 1), sum += __shfl_xor_sync(ALL_LANES, sum, 2);
                        if (LANE % 4 == 0) offsets(t)[octet / 4] = sum * (-ZERO * DOTS_LOWERED);
                    }
                }
            }
        }
        if (x.gain) norm.give(squares);
    }
};

// A row of warps takes every `down`-th run of 16 rows, and each of its warps every `across`-th strip.
INLINE void fetch_dots(Ring& ring, const Rows& rows, int count, const Warps& warps) {
    int strips = strips_of(rows.matrix.columns);
#pragma unroll 1
    for (int first = 0; first < count; first += warps.down * TILE_ROWS) {
        auto place = [&](int part, int i) { return (i += first + part * TILE_ROWS) < count ? i : -1; };
#pragma unroll 1
        for (int strip = 0; strip < strips; strip += warps.across)
            ring.fetch(rows, warps, strip, min(warps.across, strips - strip), place);
    }
}

// Each column of warps' share of the products.
struct Dots {
    static constexpr int HELD = BITS == 32 || ALONE ? TOKENS : 2;  // the tokens that a lane has sums of
    typedef float Sums[2][HELD];                                   // of its upper row and its lower
    float* parts;                                                  // (across, TOKENS, room)
    int room;

    INLINE Dots(float* memory, int rows) : parts(memory), room((rows + TILE_ROWS - 1) / TILE_ROWS * TILE_ROWS) {}
    INLINE float& at(int part, int token, int place) const { return parts[(part * TOKENS + token) * room + place]; }
    INLINE float total(int across, int token, int place) const {
        float sum = 0;
#pragma unroll 4
        for (int part = 0; part < across; part++) sum += at(part, token, place);
        return sum;
    }

    // The twin of `fetch_dots`. It is also a barrier.
    INLINE void compute(Ring& ring, int count, const Warps& warps, const Staged& x) const {
        int strips = x.octets / (STRIP_COLUMNS / 8), column = warps.column(), row = LANE / 4 * PITCH;
        Strip own(WARP);
        own.words += row + LANE % 4 * WORD_BITS, own.scales += row, own.fifths += row;
#pragma unroll 1
        for (int first = 0, start = warps.row() * TILE_ROWS; first < count; first += warps.down * TILE_ROWS) {
            Sums sums = {};
            bool working = first + start < count;
#pragma unroll 1
            for (int strip = column; strip - column < strips; strip += warps.across)
                ring.take(working && strip < strips, [&](const char* slot) {
                    if constexpr (BITS == 32) add_floats(sums, slot + own.words, x, strip);
                    else add_groups(sums, slot, own, x, strip);
                });
            if (working) write(sums, column, first + start);
        }
        sync_workers();
    }

    INLINE void write(const Sums& sums, int part, int start) const {
#pragma unroll
        for (int i = 0; i < 2 * HELD; i++) {
            float sum = sums[i / HELD][i % HELD] * (1 / DOTS_LOWERED);
            int token = BITS == 32 ? i % HELD : LANE % 4 * 2 + i % HELD;
            if (BITS == 32) sum += __shfl_xor_sync(ALL_LANES, sum, 1), sum += __shfl_xor_sync(ALL_LANES, sum, 2);
            if (BITS == 32 ? LANE % 4 == 0 : token < TOKENS) at(part, token, start + i / HELD * 8 + LANE / 4) = sum;
        }
    }

    INLINE static void add_groups(Sums& sums, const char* slot, const Strip& own, const Staged& x, int strip) {
        struct alignas(SCALED ? 2 * PER_WORD : 4) Scales {
            u32 pairs[(PER_WORD + 1) / 2];
        } scales[2] = {};
        struct alignas(16) Offsets {
            float of[PER_WORD];
        } offsets[HELD] = {};
        if constexpr (SCALED) {
            for (int half = 0; half < 2; half++) scales[half] = *(Scales*)(slot + own.scales + half * 8 * PITCH);
            for (int k = 0; k < HELD; k++)
                offsets[k] = *(Offsets*)(x.offsets((LANE % 4 * 2 + k) % TOKENS) + strip * PER_WORD);
        }
        const Pairs* inputs = (const Pairs*)x.at(LANE / 4 % TOKENS, strip * (STRIP_COLUMNS / 8) + LANE % 4);
#pragma unroll
        for (int group = 0; group < PER_WORD; group++) {
            Pairs upper = codes(slot + own.words, slot + own.fifths, group), input = inputs[4 * group];
            Pairs lower = codes(slot + own.words + 8 * PITCH, slot + own.fifths + 8 * PITCH, group);
            float dots[4] = {};
            multiply(dots, upper.of, lower.of, input.of), multiply(dots, upper.of + 2, lower.of + 2, input.of + 2);
#pragma unroll
            for (int i = 0; i < 2 * HELD; i++) {
                float &sum = sums[i / HELD][i % HELD], dot = dots[i / HELD * 2 + i % HELD];
                u32 two = scales[i / HELD].pairs[group / 2];
                float scale = __uint_as_float(group % 2 ? two & 0xFFFF0000u : two << 16);
                sum = SCALED ? fmaf(dot + offsets[i % HELD].of[group], scale, sum) : sum + dot;
            }
        }
    }

    INLINE static void add_floats(Sums& sums, const char* words, const Staged& x, int strip) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            float4 w = ((const float4*)(words + i / 2 * 8 * PITCH))[i % 2];
#pragma unroll
            for (int t = 0; t < HELD; t++) {
                float4 v = ((const float4*)x.at(t, 4 * strip + LANE % 4))[i % 2];
                sums[i / 2][t] = fmaf(w.w, v.w, fmaf(w.z, v.z, fmaf(w.y, v.y, fmaf(w.x, v.x, sums[i / 2][t]))));
            }
        }
    }
};
