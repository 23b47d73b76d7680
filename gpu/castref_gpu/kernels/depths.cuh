// A graded matrix on the device, and how a token's entries choose their depths in it.
#pragma once
#include "levels.cuh"
#include "rotation.cuh"

typedef unsigned char u8;

constexpr int STRIP_PIECES = 8, PLANE_STRIP_COLUMNS = STRIP_PIECES * PIECE_COLUMNS, MOST_OUTLIERS = 8;
constexpr Count PLANES = UP_ROWS;  // the weights read, each times its depth. A graded model tallies no rows.

// A strip is 8 pieces of one plane of a row. The strides, in pieces, put together what one block reads.
struct Planes {
    const uint4* data;
    INT plane_stride;
    INT strip_stride;
    INT row_stride;

    INLINE const uint4* at(u32 row, u32 plane, u32 piece) const {
        return data +
               (row * row_stride + plane * plane_stride + piece / STRIP_PIECES * strip_stride + piece % STRIP_PIECES);
    }
};

// The probe, and the column scales of a matrix that multiplies the normed input, include the gain of an RMSNorm.
struct Graded {
    Planes planes;
    Rotation rotation;
    INT rows;  // of one expert
    INT columns;
    const float4* by_row;        // (all rows,) the three thresholds and the row's scale
    const float* column_scales;  // (experts, rotation.size)
    const float* probe;          // its four extras, and then its weights, padded like the input
    INT outlier_count;
    const u8* outlier_of_row;  // (all rows,) counted from 1, with 0 for none; or null
    const int* outlier_rows;   // (outlier_count,)
    const bf16* outliers;      // (outlier_count, columns)

    INLINE int pieces() const { return rotation.size / PIECE_COLUMNS; }
    INLINE int strips() const { return (pieces() + STRIP_PIECES - 1) / STRIP_PIECES; }
};

// What a thread knows of its row.
struct GradedRow {
    float4 own = {};
    int outlier = 0;

    INLINE GradedRow() {}
    INLINE GradedRow(const Graded& matrix, int row)
        : own(matrix.by_row[row]), outlier(matrix.outlier_of_row ? matrix.outlier_of_row[row] : 0) {}

    // `scale` is the token's factor on the thresholds. NaN is above them all.
    INLINE int depth(float entry, float scale) const {
        float size = fabsf(entry);
        return DEPTHS - (size <= own.x * scale) - (size <= own.y * scale) - (size <= own.z * scale);
    }
    INLINE bool is_exact(int depth) const { return outlier && depth == DEPTHS; }
    // What the levels are multiplied by, for an entry of 1.
    INLINE float scale(int depth) const { return depth && !is_exact(depth) ? __fmul_rn(own.w, level_unit(depth)) : 0; }
};

// The input of the attention block or the FFN, which the probes of its matrices read.
struct BlockInput {
    const float* values;    // (T, stride)
    const float* gain;      // (stride,) of the RMSNorm that they have yet to pass; or null...
    const float* residual;  // ...and then (T, stride) as they were before their norm
    INT size;
    INT stride;
    double eps;
    double depth_scale;
    const Token* sink;  // see `is_sink`
};

// What one pass over a token's input finds.
struct Probed {
    static constexpr int SUMS = 4, BYTES = 4 * SUMS * WORKING_WARPS;
    float norm;       // the scale of the RMSNorm
    float length;     // of the input times the column scales
    float scales[2];  // on the thresholds of depth, by each probe

    // Calls use(column, a quad of the input times any column scales) up to `stop`, with zeros beyond the input. The
    // probes may be null too. All workers call this, and there is a barrier after the last `use`.
    template <class Use>
    INLINE Probed(const BlockInput& x, int token, const float* const (&probes)[2], const float* column_scales, int stop,
                  float4* memory, const Stage& stage, Use use) {
        constexpr int ROUNDS = 2;  // in flight together
        constexpr float EPS = 1e-12f;
        float sums[SUMS] = {};  // each probe's product, and the squares of the stream and of the scaled input
        float4 extras[2] = {};
#pragma unroll
        for (int k = 0; k < 2; k++)
            if (probes[k]) extras[k] = *(const float4*)probes[k];
        bool whole = is_sink(x.sink, token);
#pragma unroll 1
        for (int first = 4 * threadIdx.x; first < stop; first += 4 * ROUNDS * THREADS) {
            auto column = [&](int k) { return first + 4 * k * THREADS; };
            auto inside = [&](int k) { return column(k) < x.size; };
            auto read = [&](const float* vector, int k) {
                return inside(k) ? *(const Quad*)(vector + column(k)) : Quad{};
            };
            Quad values[ROUNDS], weights[2][ROUNDS], factors[ROUNDS];
#pragma unroll
            for (int k = 0; k < ROUNDS; k++) {
#pragma unroll
                for (int n = 0; n < 2; n++) weights[n][k] = probes[n] ? read(probes[n] + 4, k) : Quad{};
                factors[k] = column_scales ? read(column_scales, k) : Quad{1, 1, 1, 1};
            }
            stage.receive(values, inside, [&](int k) { return x.values + token * x.stride + column(k); });
#pragma unroll
            for (int k = 0; k < ROUNDS; k++) {
                Quad stream = x.gain ? values[k] : read(x.residual + token * x.stride, k);
#pragma unroll
                for (int j = 0; j < 4; j++) {
                    float& value = values[k].of[j];
#pragma unroll
                    for (int n = 0; n < 2; n++) sums[n] = fmaf(value, weights[n][k].of[j], sums[n]);
                    sums[2] = fmaf(stream.of[j], stream.of[j], sums[2]);
                    value = __fmul_rn(value, factors[k].of[j]), sums[3] = fmaf(value, value, sums[3]);
                }
                if (column(k) < stop) use(column(k), values[k]);
            }
        }
        bool wanted[SUMS] = {probes[0] != nullptr, probes[1] != nullptr, true, column_scales != nullptr};
        float* of_warp = (float*)memory;
#pragma unroll
        for (int n = 0; n < SUMS; n++) {
            if (wanted[n]) sums[n] = warp_reduce(sums[n], Sum());
            if (wanted[n] && LANE == 0) of_warp[n * WORKING_WARPS + WARP] = sums[n];
        }
        sync_workers();
#pragma unroll
        for (int n = 0; n < SUMS; n++)
            if (wanted[n])
                sums[n] = sum_in_pairs<WORKING_WARPS>([&](int warp) { return of_warp[n * WORKING_WARPS + warp]; });
        float mean_square = __fmul_rn(sums[2], 1.0f / x.size), log_size = logf(__fadd_rn(mean_square, EPS));
        norm = x.gain ? rsqrtf(__fadd_rn(mean_square, x.eps)) : 1, length = sqrtf(sums[3]);
#pragma unroll
        for (int n = 0; n < 2; n++) {
            float logarithm = fmaf(sums[n], norm, fmaf(extras[n].x, log_size, extras[n].y));
            logarithm = fminf(fmaxf(logarithm, extras[n].z), extras[n].w);
            scales[n] = whole ? 0 : __fmul_rn(x.depth_scale, __expf(-0.5f * logarithm));
        }
    }
};

INLINE void put_spread(float* row, int column, const Quad& values) {
    Floats<2>* pairs = (Floats<2>*)(row + spread(column));
    pairs[0] = {values.of[0], values.of[1]}, pairs[1] = {values.of[2], values.of[3]};
}
