// A graded matrix on the device, and how a token's entries choose their depths in it.
#pragma once
#include "levels.cuh"
#include "rotation.cuh"

typedef unsigned char u8;

constexpr int STRIP_PIECES = 8;
[[maybe_unused]] constexpr Count PLANES =
    UP_ROWS;  // the weights read, each times its depth. A graded model tallies no rows.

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
    const float* depth_scale;  // (1,), so that no setting needs kernels of its own
    const Token* sink;         // see `is_sink`
};

// One pass over a token's input, for its norm and up to two probes.
struct Probed {
    enum { SQUARES, FIRST_PROBE, SECOND_PROBE, SCALED_SQUARES, SUMS };
    static constexpr int BYTES = 4 * SUMS * WORKING_WARPS;
    const BlockInput& x;
    float* of_warp;  // (SUMS, WORKING_WARPS)
    float4 extras[2] = {};
    float depth_scale = 0;
    bool whole;  // whether the token is an attention sink

    // Calls use(column, a quad of the input times any column scales) up to `stop`, with zeros beyond the input. The
    // probes may be null too. All workers call this, and there is a barrier after the last `use`.
    template <class Use>
    INLINE Probed(const BlockInput& x, int token, const float* const (&probes)[2], const float* column_scales, int stop,
                  float4* memory, const Stage& stage, Use use)
        : x(x), of_warp((float*)memory), whole(is_sink(x.sink, token)) {
        constexpr int ROUNDS = 2;  // in flight together
        float sums[SUMS] = {};
#pragma unroll
        for (int n = 0; n < 2; n++)
            if (probes[n]) extras[n] = *(const float4*)probes[n], depth_scale = *x.depth_scale;
#pragma unroll 1
        for (int base = 0; base < stop; base += 4 * ROUNDS * THREADS) {
            auto column = [&](int k) { return base + 4 * (k * THREADS + int(threadIdx.x)); };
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
            stage.receive<true>(values, inside, [&](int k) { return x.values + token * x.stride + column(k); });
#pragma unroll
            for (int k = 0; k < ROUNDS; k++) {
                if (column(k) >= stop) break;
                Quad stream = x.gain ? values[k] : read(x.residual + token * x.stride, k);
#pragma unroll
                for (int j = 0; j < 4; j++) {
                    float& value = values[k].of[j];
                    sums[SQUARES] = fmaf(stream.of[j], stream.of[j], sums[SQUARES]);
#pragma unroll
                    for (int n = 0; n < 2; n++)
                        if (probes[n]) sums[FIRST_PROBE + n] = fmaf(value, weights[n][k].of[j], sums[FIRST_PROBE + n]);
                    if (!column_scales) continue;
                    value = __fmul_rn(value, factors[k].of[j]);
                    sums[SCALED_SQUARES] = fmaf(value, value, sums[SCALED_SQUARES]);
                }
                use(column(k), values[k]);
            }
        }
        // Each of the first two exchanges leaves a lane half of its sums.
        auto halve = [](float first, float second, int distance) {
            bool upper = LANE & distance;
            return (upper ? second : first) + __shfl_xor_sync(ALL_LANES, upper ? first : second, distance);
        };
        float sum = halve(halve(sums[0], sums[1], 1), column_scales ? halve(sums[2], sums[3], 1) : 0, 2);
#pragma unroll
        for (int distance = 4; distance < 32; distance *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
        if (LANE < SUMS) of_warp[LANE * WORKING_WARPS + WARP] = sum;
        sync_workers();
    }

    INLINE float total(int n) const {
        Floats<WORKING_WARPS> parts = ((const Floats<WORKING_WARPS>*)of_warp)[n];
        return sum_in_pairs<WORKING_WARPS>([&](int warp) { return parts.of[warp]; });
    }
    INLINE float mean_square() const { return __fmul_rn(total(SQUARES), 1.0f / x.size); }
    INLINE float norm() const { return x.gain ? rsqrtf(__fadd_rn(mean_square(), x.eps)) : 1; }  // its scale
    INLINE float length() const { return sqrtf(total(SCALED_SQUARES)); }  // of the input times the column scales

    // The factor on the thresholds of depth, by that probe. A second one needs column scales.
    INLINE float scale(int n) const {
        float log_size = __logf(__fadd_rn(mean_square(), 1e-12f));
        float logarithm = fmaf(total(FIRST_PROBE + n), norm(), fmaf(extras[n].x, log_size, extras[n].y));
        logarithm = fminf(fmaxf(logarithm, extras[n].z), extras[n].w);
        return whole ? 0 : __fmul_rn(depth_scale, __expf(-0.5f * logarithm));
    }
};

INLINE void put_spread(float* row, int column, const Quad& values) { *(Quad*)(row + spread(column)) = values; }
