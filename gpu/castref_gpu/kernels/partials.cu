// Adds up blocks' partial sums, in a fixed order.
#include "common.cuh"

struct PartialSums {
    const float* partials;       // (tokens, count, columns)
    INT tokens;
    INT count;
    INT columns;                 // a multiple of 32
    const float* column_scales;  // (columns,) or null
    const float* bias;           // (columns,) or null
    float* out;                  // (tokens, columns)
    INT size;                    // of the columns that are not padding
    INT add;
};

// A block adds up 32 columns of one token. It is small, so that the next launches can already sit beside it.
KERNEL(256, 6) add_partials(PartialSums p) {
    constexpr int IN_FLIGHT = 5;  // with eight warps, one round for the 132 blocks of an H100
    __shared__ float4 of_row[32][8];
    int token = blockIdx.x / (p.columns / 32), first = blockIdx.x % (p.columns / 32) * 32, column = first + LANE;
    bool mine = WARP == 0 && token < p.tokens && column < p.size;
    release_next();
    float scale = mine && p.column_scales ? p.column_scales[column] : 1, bias = mine && p.bias ? p.bias[column] : 0;
    await_previous();
    if (token >= p.tokens) return;
    float *out = p.out + i64(token) * p.columns + column, before = mine && p.add ? *out : 0;
    const float* partials = p.partials + i64(token) * p.count * p.columns + first + LANE % 8 * 4;
    float4 sum = {};
    auto load = [&](int i) { return *(const float4*)(partials + i * p.columns); };
    in_batches<IN_FLIGHT, int>(threadIdx.x / 8, p.count, blockDim.x / 8, load, [&](int, float4 part) {
        sum.x += part.x, sum.y += part.y, sum.z += part.z, sum.w += part.w;
    });
    of_row[threadIdx.x / 8][LANE % 8] = sum;
    __syncthreads();
    if (!mine) return;
    float total = 0;
#pragma unroll
    for (int row = 0; row < 32; row++) total += row < 4 * WARPS ? ((float*)of_row[row])[LANE] : 0;
    *out = fmaf(total, scale, before + bias);
}
