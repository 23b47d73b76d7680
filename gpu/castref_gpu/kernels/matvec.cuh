// A block's dot products of listed rows with one input vector.
#pragma once
#include "formats.cuh"

constexpr int TILE_ROWS = 4;       // share each read of the input from shared memory
constexpr int SEGMENT_LOADS = 2;   // of 16 bytes, by each lane from each row: 4 KB in flight for a warp
typedef Packet<4> Vector;

struct Input {
    const float* values;  // filled up with zeros like a matrix's columns, and so is the gain
    const float* gain;    // null for no RMSNorm
    i64 size;
    double eps;
};

// This block's share of the rows.
struct Slice {
    int start, count;
    INLINE Slice(i64 rows) : start(rows * blockIdx.x / gridDim.x), count(rows * (blockIdx.x + 1) / gridDim.x - start) {}
    INLINE int operator[](int i) const { return start + i; }
};

INLINE void prefetch_slice(const Matrix& m, Slice slice, i64 bytes) {
    if (WARP == 0) prefetch(m.row(slice.start), min(bytes, slice.count * m.stride));
}

// An input in shared memory. Its quads are transposed so that lanes with neighbouring vectors use different banks.
struct Staged {
    float4* quads;
    int vectors;
    float scale;  // of the RMSNorm; it is applied to the results, so the input needs one pass

    INLINE Staged(const Input& x, int columns, float4* memory) : quads(memory), vectors(columns / Vector::VALUES) {
        float squares = 0;
        FOR_THREADS(i, columns / 4) {
            float4 v = ((const float4*)x.values)[i];
            if (x.gain) {
                float4 gain = ((const float4*)x.gain)[i];
                squares += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
                v.x *= gain.x, v.y *= gain.y, v.z *= gain.z, v.w *= gain.w;
            }
            quad(i / PER_WORD, i % PER_WORD) = v;
        }
        squares = block_reduce(squares, Sum());
        scale = x.gain ? 1 / sqrtf(squares / x.size + float(x.eps)) : 1;
    }

    INLINE float4& quad(int vector, int part) const { return quads[part * vectors + vector]; }
    INLINE float at(int column) const { return ((float*)&quad(column / Vector::VALUES, column / 4 % PER_WORD))[column % 4] * scale; }
    INLINE int segments() const { return (vectors - 1) / (32 * SEGMENT_LOADS) + 1; }
};

// Returns to thread i < count the product with row rows[i]. `partials` has room for count * segments floats.
// Warps take tiles of four rows by one segment in turn, so even a few live rows keep all of them loading.
template <class Rows> INLINE float block_dot(const Matrix& m, Rows rows, int count, const Staged& x, float* partials) {
    int segments = x.segments();
    for (int tile = WARP; tile < (count + TILE_ROWS - 1) / TILE_ROWS * segments; tile += WARPS) {
        int first = tile / segments * TILE_ROWS, segment = tile % segments;
        int vector = segment * 32 * SEGMENT_LOADS + LANE;
        Vector weights[TILE_ROWS][SEGMENT_LOADS];
#pragma unroll
        for (int r = 0; r < TILE_ROWS; r++) {
            const char* row = m.row(rows[min(first + r, count - 1)]);  // never an unlisted row
#pragma unroll
            for (int l = 0; l < SEGMENT_LOADS; l++) weights[r][l].load(row, m.columns, min(vector + 32 * l, x.vectors - 1));
        }
        float sums[TILE_ROWS] = {};
#pragma unroll
        for (int l = 0; l < SEGMENT_LOADS; l++) {
            if (vector + 32 * l >= x.vectors) break;
            float dots[TILE_ROWS] = {};
#pragma unroll
            for (int part = 0; part < PER_WORD; part++) {
                float4 v = x.quad(vector + 32 * l, part);
#pragma unroll
                for (int r = 0; r < TILE_ROWS; r++) {
                    const Vector& w = weights[r][l];
                    dots[r] += w.level(4 * part) * v.x, dots[r] += w.level(4 * part + 1) * v.y;
                    dots[r] += w.level(4 * part + 2) * v.z, dots[r] += w.level(4 * part + 3) * v.w;
                }
            }
#pragma unroll
            for (int r = 0; r < TILE_ROWS; r++) sums[r] += dots[r] * weights[r][l].scale();
        }
        // Lanes trade halves of their sums, so four reductions take six shuffles. Lane 8r ends with row r.
        bool upper = LANE & 16, odd = LANE & 8;
        float a = (upper ? sums[2] : sums[0]) + __shfl_xor_sync(ALL_LANES, upper ? sums[0] : sums[2], 16);
        float b = (upper ? sums[3] : sums[1]) + __shfl_xor_sync(ALL_LANES, upper ? sums[1] : sums[3], 16);
        float sum = (odd ? b : a) + __shfl_xor_sync(ALL_LANES, odd ? a : b, 8);
        for (int distance = 4; distance; distance >>= 1) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
        if (LANE % 8 == 0 && first + LANE / 8 < count) partials[segment * count + first + LANE / 8] = sum;
    }
    __syncthreads();
    float total = 0;
    if (threadIdx.x < count)
        for (int segment = 0; segment < segments; segment++) total += partials[segment * count + threadIdx.x];
    return total * x.scale;
}
