// The product with a matrix whose rows are outputs: an optional RMSNorm, all rows, a bias and an optional residual add.
#pragma once
#include "dots.cuh"

struct Projection {
    Input x;
    Matrix weights;
    Warps warps;
    const float* bias;      // (rows,) or null
    const float* residual;  // (tokens, out_stride) or null
    float* out;             // (tokens, out_stride)
    INT out_stride;
    INT block_rows;
    INT depth;              // of the ring

    INLINE int first_row(const Stage& stage) const { return min(stage.block * block_rows, weights.rows); }
    INLINE int rows(const Stage& stage) const { return min(block_rows, weights.rows - first_row(stage)); }
};

INLINE void fetch(const Projection& p, const Stage& stage, Ring& ring) {
    if (p.x.gain && stage.block == 0) prefetch((const char*)p.x.gain, 4 * p.x.stride);
    fetch_dots(ring, Rows{p.weights, p.first_row(stage), nullptr}, 0, p.rows(stage), p.warps);
}

INLINE void work(const Projection& p, const Stage& stage, Ring& ring) {
    Staged x(p.weights.columns, stage.memory);
    Dots dots((float*)x.end(), p.block_rows);
    int first = p.first_row(stage), count = p.rows(stage), results = (ALONE ? 1 : p.x.tokens) * p.block_rows;
    auto token_of = [&](int i) { return ALONE ? 0 : i / p.block_rows; };
    auto row_of = [&](int i) { return i - token_of(i) * p.block_rows; };
    auto load = [&](int i) {  // what is added to the product
        bool inside = i < results && row_of(i) < count;
        int row = first + row_of(i);
        float bias = inside && p.bias ? p.bias[row] : 0;
        return float2{stage.receive(inside && p.residual, p.residual + token_of(i) * p.out_stride + row), bias};
    };
    stage.await_launch();
    float2 added = load(threadIdx.x);
    x.fill(p.x, stage);
    sync_workers();
    dots.compute(ring, count, p.warps, x);
#pragma unroll 1
    FOR_THREADS(i, results) {
        if (i >= THREADS) added = load(i);
        int token = token_of(i), row = row_of(i);
        if (row >= count) continue;
        float sum = fmaf(dots.total(p.warps.across, token, row), x.norm.scale(p.x, token), added.x + added.y);
        stage.send(p.out + token * p.out_stride + first + row, sum);
    }
}
