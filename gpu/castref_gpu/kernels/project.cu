// The dense projection of one token: an optional RMSNorm, a matrix product and an optional residual add.
#include "matvec.cuh"

struct Projection {
    Input x;
    Matrix weights;
    float* out;
    i64 add;
    i64 ahead;  // bytes that a block prefetches
};

KERNEL(512, 2) project(Projection p) {
    Slice slice(p.weights.rows);
    prefetch_slice(p.weights, slice, p.ahead);
    release_next();
    await_previous();
    bool mine = threadIdx.x < slice.count;
    float before = mine && p.add ? p.out[slice[threadIdx.x]] : 0;
    Staged x(p.x, p.weights.columns, shared_memory);
    float product = block_dot(p.weights, slice, slice.count, x, (float*)shared_memory + p.weights.columns);
    if (mine) p.out[slice[threadIdx.x]] = before + product;
}
