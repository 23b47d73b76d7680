// The tokens' inputs in shared memory as dots.cuh takes them: times their gain, filled up with zeros to whole strips,
// and except in f32 rounded to bf16. The scale of the RMSNorm is left for the results, so that the input needs one
// pass.
#pragma once
#include "batch.cuh"
#include "codes.cuh"

// Four lanes share a group, and each takes an octet of its columns: those that `each_group` gives it the codes of.
INLINE int quad_of_octet(int octet, int half) {
    return BITS == 8 ? octet / 4 * 8 + 4 * half + octet % 4 : 2 * octet + half;
}
INLINE constexpr int first_of_pair(int pair) {
    return BITS == 16 ? 2 * pair : BITS == 8 ? pair / 2 * 4 + pair % 2 : pair;
}
constexpr int PAIR_DISTANCE = 16 / WORD_BITS;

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
                if constexpr (BITS == 32) *(Floats<8>*)at(t, octet) = scaled;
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
        if (!SCALED) return;
        sum += __shfl_xor_sync(ALL_LANES, sum, 1), sum += __shfl_xor_sync(ALL_LANES, sum, 2);
        if (LANE % 4 == 0) offsets(token)[octet / 4] = sum * (-ZERO * PRODUCTS_LOWERED);
    }
};
