// The product with a matrix whose rows are outputs: an optional RMSNorm, all rows, a bias and an optional residual add.
#include "dots.cuh"

struct Projection {
    Input x;
    Matrix weights;
    Warps warps;
    const float* bias;  // (rows,) or null
    float* out;         // (tokens, out_stride)
    INT out_stride;
    INT add;
    INT block_rows;
    INT depth;          // of the ring
};

KERNEL(BOUND, 1) project(Projection p) {
    release_next();
    Ring ring(p.depth);
    __syncthreads();
    int first = min(int(blockIdx.x) * p.block_rows, p.weights.rows), count = min(p.block_rows, p.weights.rows - first);
    if (is_fetcher()) return fetch_dots(ring, Rows{p.weights, first, nullptr}, count, p.warps), finish_copies();

    Staged x(p.weights.columns, ring.end());
    Dots dots((float*)x.end(), p.block_rows);
    if (WARP == 0 && p.x.gain && blockIdx.x == 0) prefetch((const char*)p.x.gain, 4 * p.x.stride);
    await_previous();

    int results = count * p.x.tokens;
    auto token_of = [&](int i) { return ALONE ? 0 : i / count; };
    auto load = [&](int i) {  // what is added to the product
        int token = token_of(i), row = first + i - token * count;
        return float2{p.add ? p.out[token * p.out_stride + row] : 0, p.bias ? p.bias[row] : 0};
    };
    float2 added = threadIdx.x < results ? load(threadIdx.x) : float2{};
    x.fill(p.x);
    sync_workers();
    dots.compute(ring, count, p.warps, x);
#pragma unroll 1
    FOR_THREADS(i, results) {
        if (i >= THREADS) added = load(i);
        int token = token_of(i), row = i - token * count;
        float product = dots.total(p.warps.across, token, row);
        p.out[token * p.out_stride + first + row] = fmaf(product, x.norm.scale(p.x, token), added.x + added.y);
    }
}
