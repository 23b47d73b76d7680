// The dense projection of one token: an optional RMSNorm, a matrix product and an optional residual add.
#include "matvec.cuh"

struct Projection {
    Input x;
    Matrix weights;
    float* out;
    INT add, block_rows;
    INT ahead;  // bytes that a block prefetches
    INT rolling;
};

KERNEL(1024, 1) project(Projection p) {
    Slice slice(p.weights.rows, p.block_rows);
    Staged x(p.weights.columns, shared_memory);
    prefetch_slice(p.weights, slice, p.x, p.ahead);
    release_next();
    await_previous();
    bool mine = threadIdx.x < slice.count;
    float before = mine && p.add ? p.out[slice[threadIdx.x]] : 0;
    x.fill(p.x, p.weights.columns);
    __syncthreads();
    float product = block_dot(p.weights, slice, slice.count, x, (float*)x.end(), p.rolling) * x.scale(p.x);
    if (mine) p.out[slice[threadIdx.x]] = before + product;
}
