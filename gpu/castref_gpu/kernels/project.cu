// The dense projection of one token: an optional RMSNorm, a matrix product and an optional residual add.
#include "matvec.cuh"

struct Projection {
    Input x;
    Matrix weights;
    const float* bias;  // (rows,) or null
    float* out;         // (rows,)
    INT add;
    INT block_rows;     // see `Slice`
    INT early_rows;     // see `Slice`
};

template <bool ALONE> INLINE void add_rows(const Projection& p) {
    Slice slice(p.weights, p.block_rows, p.early_rows, shared_memory);
    Staged x(p.weights.columns, slice.end());
    if (!ALONE) release_next();
    slice.fetch_early(p.x);
    bool mine = threadIdx.x < slice.count;
    float bias = mine && p.bias ? p.bias[slice.start + threadIdx.x] : 0;
    await_previous();
    if (ALONE) release_next();
    float* out = p.out + slice.start + threadIdx.x;
    float before = mine && p.add ? *out : 0;
    x.fill(p.x, p.weights.columns);
    slice.await_early();
    float scale = x.scale(p.x), product = block_dot<2>(slice, p.weights.columns, x, (float*)x.end());
    if (mine) *out = before + bias + product * scale;
}

KERNEL(512, 2) project(Projection p) { add_rows<false>(p); }
// Holds the next launch back until its own rows are on their way. LoPA's V is faster so than beside the fetch of U.
KERNEL(512, 2) project_first(Projection p) { add_rows<true>(p); }
