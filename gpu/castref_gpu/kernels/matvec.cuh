// A block's dot products of listed rows with one input vector. A launch lasts only some microseconds and starts
// with a cold instruction cache, so small loops are kept rolled.
#pragma once
#include "formats.cuh"

constexpr int TILE_ROWS = 4;      // share each read of the input from shared memory
constexpr int SEGMENT_LOADS = 2;  // of 16 bytes, by each lane from each row: 4 KB in flight for a warp
constexpr int SEGMENT_VECTORS = 32 * SEGMENT_LOADS;
typedef Packet<4> Vector;

struct Input {
    const float* values;  // filled up with zeros like a matrix's columns, and so is the gain
    const float* gain;    // null for no RMSNorm
    INT size;
    double eps;
};

// This block's share of the rows.
struct Slice {
    int start, count;
    INLINE Slice(int rows, int most) : start(min(int(blockIdx.x) * most, rows)), count(min(most, rows - start)) {}
    INLINE int operator[](int i) const { return start + i; }
};

// What a block can fetch before its input exists: the gain, and the start of its slice.
INLINE void prefetch_slice(const Matrix& m, Slice slice, const Input& x, int bytes) {
    if (WARP == 0 && x.gain && blockIdx.x == 0) prefetch((const char*)x.gain, 4 * m.columns);
    if (WARP == 1) prefetch(m.row(slice.start), min(bytes, slice.count * m.stride));
}

// An input in shared memory, filled up with zeros to whole segments and followed by each warp's sum of squares.
// Its quads are transposed, so that lanes with neighbouring vectors use different banks.
struct Staged {
    float4* quads;
    int segments;

    INLINE Staged(int columns, float4* memory) : quads(memory), segments((columns - 1) / (SEGMENT_VECTORS * Vector::VALUES) + 1) {}
    INLINE int size() const { return segments * SEGMENT_VECTORS * PER_WORD; }
    INLINE float4* end() const { return quads + size() + 8; }
    INLINE float4& quad(int vector, int part) const { return quads[(vector / 32 * PER_WORD + part) * 32 + vector % 32]; }
    INLINE float at(int column) const { return ((float*)&quad(column / Vector::VALUES, column / 4 % PER_WORD))[column % 4]; }

    // A barrier must follow.
    INLINE void fill(const Input& x, int columns) const {
        constexpr int IN_FLIGHT = 2;
        float squares = 0;
#pragma unroll 1
        for (int first = threadIdx.x; first < size(); first += IN_FLIGHT * blockDim.x) {
            float4 values[IN_FLIGHT], gains[IN_FLIGHT];
#pragma unroll
            for (int k = 0, i = first; k < IN_FLIGHT; k++, i += blockDim.x) {
                values[k] = i < columns / 4 ? ((const float4*)x.values)[i] : float4{};
                gains[k] = i < columns / 4 && x.gain ? ((const float4*)x.gain)[i] : float4{1, 1, 1, 1};
            }
#pragma unroll
            for (u32 k = 0, i = first; k < IN_FLIGHT; k++, i += blockDim.x) {
                float4 v = values[k], g = gains[k];
                squares += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
                if (i < size()) quad(i / PER_WORD, i % PER_WORD) = float4{v.x * g.x, v.y * g.y, v.z * g.z, v.w * g.w};
            }
        }
        squares = warp_reduce(squares, Sum());
        if (LANE == 0) ((float*)(quads + size()))[WARP] = squares;
    }

    // Of the RMSNorm. It is applied to the results, so that the input needs one pass.
    INLINE float scale(const Input& x) const {
        float squares = warp_reduce(LANE < WARPS ? ((float*)(quads + size()))[LANE] : 0, Sum());
        return x.gain ? rsqrtf(__fdividef(squares, x.size) + float(x.eps)) : 1;
    }
};

// Returns to thread i < count the product with row rows[i]. `partials` has room for count * segments floats.
// Warps take tiles of four rows by one segment in turn, so even a few live rows keep all of them loading.
template <class Rows>
INLINE float block_dot(const Matrix& m, Rows rows, int count, const Staged& x, float* partials, int rolling) {
    u32 segments = x.segments, tiles = (count + TILE_ROWS - 1) / TILE_ROWS * segments;
    int last_vector = m.columns / Vector::VALUES - 1;
#pragma unroll 1
    for (u32 tile = WARP; tile < tiles; tile += WARPS) {
        int first = tile / segments * TILE_ROWS, segment = tile % segments, vector = segment * SEGMENT_VECTORS + LANE;
        // Past an end the last row or vector stands in, never an unlisted row. A branch would split the loads.
        Vector weights[TILE_ROWS][SEGMENT_LOADS];
#pragma unroll
        for (int r = 0; r < TILE_ROWS; r++) {
            const char* row = m.row(rows[min(first + r, count - 1)]);
#pragma unroll
            for (int l = 0; l < SEGMENT_LOADS; l++) weights[r][l].load(row, m.columns, min(vector + 32 * l, last_vector));
        }
#ifdef __CUDA_ARCH__
        if (rolling && tile + WARPS < tiles) {
            u32 next = tile + WARPS;
            const char* row = m.row(rows[min(int(next / segments) * TILE_ROWS + LANE / 8, count - 1)]);
            asm volatile("prefetch.global.L2 [%0];" ::"l"(row + 16 * min(int(next % segments) * SEGMENT_VECTORS + LANE % 8 * 8, last_vector)));
        }
#endif
        __syncwarp();
        float sums[TILE_ROWS] = {};
#pragma unroll
        for (int l = 0; l < SEGMENT_LOADS; l++) {
            float dots[TILE_ROWS] = {};
#pragma unroll
            for (int part = 0; part < PER_WORD; part++) {
                float4 v = x.quads[((segment * SEGMENT_LOADS + l) * PER_WORD + part) * 32 + LANE];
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
#pragma unroll 2
    for (int i = threadIdx.x < count ? threadIdx.x : segments * count; i < segments * count; i += count) total += partials[i];
    return total;
}
