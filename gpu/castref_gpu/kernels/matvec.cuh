// A block's dot products of listed rows with one input vector. A launch lasts only some microseconds and starts
// with a cold instruction cache, so small loops are kept rolled.
#pragma once
#include "formats.cuh"

constexpr int TILE_ROWS = 4;      // share each read of the input from shared memory
constexpr int SEGMENT_LOADS = 2;  // of 16 bytes, by each lane from each row: 4 KB in flight for a warp
constexpr int SEGMENT_VECTORS = 32 * SEGMENT_LOADS;
typedef Packet<4> Vector;

struct Input {
    const float* values;  // (size,) filled up with zeros like a matrix's columns
    const float* gain;    // (size,) filled up likewise, or null for no RMSNorm
    INT size;
    double eps;
};

// This block's share of a matrix's rows. The first few are copied to shared memory while the launch before this
// one ends. A prefetch into L2 gains little, because L2 is hardly faster than memory.
struct Slice {
    const Matrix& m;
    int start, count, early;
    char* copy;

    INLINE Slice(const Matrix& m, int most, int early, float4* memory)
        : m(m),
          start(min(int(blockIdx.x) * most, m.rows)),
          count(min(most, m.rows - start)),
          early(early),
          copy((char*)memory) {}
    INLINE float4* end() const { return (float4*)(copy + early * m.stride); }
    INLINE const char* row(int i) const { return i < early ? copy + i * m.stride : m.row(start + i); }

    INLINE void fetch_early(const Input& x) const {
        if (WARP == 0 && x.gain && blockIdx.x == 0) prefetch((const char*)x.gain, 4 * m.columns);
#pragma unroll 1
        FOR_THREADS(i, min(early, count) * m.stride / 16) copy_async(copy + 16 * i, m.row(start) + 16 * i);
    }

    INLINE void await_early() const { await_copies(), __syncthreads(); }
};

struct Listed {
    const Matrix& m;
    const int* rows;
    int count;

    INLINE const char* row(int i) const { return m.row(rows[i]); }
};

// An input in shared memory, filled up with zeros to whole segments and followed by each warp's sum of squares.
// Its quads are transposed, so that lanes with neighbouring vectors use different banks.
struct Staged {
    float4* quads;
    int segments;

    INLINE Staged(int columns, float4* memory)
        : quads(memory), segments((columns - 1) / (SEGMENT_VECTORS * Vector::VALUES) + 1) {}
    INLINE int size() const { return segments * SEGMENT_VECTORS * PER_WORD; }
    INLINE float4* end() const { return quads + size() + 8; }
    INLINE float4& quad(int vector, int part) const {
        return quads[(vector / 32 * PER_WORD + part) * 32 + vector % 32];
    }
    INLINE float at(int column) const {
        return ((float*)&quad(column / Vector::VALUES, column / 4 % PER_WORD))[column % 4];
    }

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

// Returns to thread i < count the product with row i. `partials` has room for count * segments floats.
// Warps take tiles of four rows by one segment in turn, so even a few live rows keep all of them loading.
template <int LOADS, class Rows>
INLINE float block_dot(const Rows& rows, int columns, const Staged& x, float* partials) {
    int count = rows.count;
    u32 segments = x.segments, tiles = (count + TILE_ROWS - 1) / TILE_ROWS * segments;
    int last_vector = columns / Vector::VALUES - 1;
#pragma unroll 1
    for (u32 tile = WARP; tile < tiles; tile += WARPS) {
        int first = tile / segments * TILE_ROWS, segment = tile % segments, vector = segment * SEGMENT_VECTORS + LANE;
        // Past an end the last row or vector stands in, never an unlisted row. A branch would split the loads.
        Vector weights[TILE_ROWS][LOADS];
#pragma unroll
        for (int r = 0; r < TILE_ROWS; r++) {
            const char* row = rows.row(min(first + r, count - 1));
#pragma unroll
            for (int l = 0; l < LOADS; l++) weights[r][l].load(row, columns, min(vector + 32 * l, last_vector));
        }
        keep_loads_together();
        float sums[TILE_ROWS] = {};
#pragma unroll
        for (int l = 0; l < LOADS; l++) {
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
#pragma unroll 4
    for (int i = threadIdx.x < count ? threadIdx.x : segments * count; i < segments * count; i += count)
        total += partials[i];
    return total;
}
