// The GEMV with a matrix that has a row for each output: an optional RMSNorm, all rows, a bias and an optional
// residual. Its results may gate other values, as in gates.cu.
#include "dots.cuh"

struct OutputMajor {
    Input x;
    Matrix weights;
    Warps warps;
    const float* bias;      // (rows,) or null
    const float* residual;  // (tokens, out_stride) or null
    float* out;             // (tokens, out_stride)
    INT out_stride;
    const float* gated;  // (tokens, gated_stride) or null. Their launch must have ended before this one starts.
    INT gated_stride;
    INT block_rows;
    INT ring_rows;

    INLINE int first_row(const Stage& stage) const { return min(stage.block * block_rows, weights.rows); }
    INLINE int rows(const Stage& stage) const { return min(block_rows, weights.rows - first_row(stage)); }
};

INLINE void prefetch_vectors(const OutputMajor& p, const Stage& stage) {
    if (stage.block == 0) prefetch_floats(p.x.gain, 0, p.x.size);
    prefetch_floats(p.bias, p.first_row(stage), p.rows(stage));
}

INLINE void fetch(const OutputMajor& p, const Stage& stage, Ring& ring) {
    fetch_dots(ring, Rows{p.weights, p.first_row(stage), nullptr}, p.rows(stage), p.warps);
}

INLINE void work(const OutputMajor& p, const Stage& stage, Ring& ring) {
    Staged x(p.weights.columns, stage.memory);
    Dots dots((float*)x.end(), p.block_rows);
    int first = p.first_row(stage), count = p.rows(stage), results = (ALONE ? 1 : p.x.tokens) * p.block_rows;
    auto token_of = [&](int i) { return ALONE ? 0 : i / p.block_rows; };
    auto row_of = [&](int i) { return i - token_of(i) * p.block_rows; };
    auto inside = [&](int i) { return i < results && row_of(i) < count; };
    auto place_of = [&](int i) { return token_of(i) * p.out_stride + first + row_of(i); };
    auto bias_of = [&](int i) { return inside(i) && p.bias ? p.bias[first + row_of(i)] : 0; };
    auto gated_of = [&](int i) {
        return inside(i) && p.gated ? p.gated[token_of(i) * p.gated_stride + first + row_of(i)] : 0;
    };
    int i = threadIdx.x;
    auto has_residual = [&](int) { return inside(i) && p.residual; };
    auto residual_at = [&](int) { return p.residual + place_of(i); };
    float bias = bias_of(i), gated = gated_of(i);
    Floats<1> residual[1];
    stage.await_launch();
    stage.ask(residual, has_residual, residual_at);
    x.fill(p.x, stage);
    stage.settle(residual, has_residual, residual_at);
    sync_workers();
    dots.compute(ring, count, p.warps, x);
#pragma unroll 1
    for (; i < results; i += THREADS) {
        if (i >= THREADS) bias = bias_of(i), gated = gated_of(i), stage.receive(residual, has_residual, residual_at);
        if (!inside(i)) continue;
        float product = dots.total(p.warps.across, token_of(i), row_of(i));
        float result = fmaf(product, x.norm.scale(p.x, token_of(i)), residual[0].of[0] + bias);
        stage.send(p.out + place_of(i), p.gated ? activate(GELU_TANH, result, 0) * gated : result);
    }
}

#if !PERSISTENT
KERNEL(BOUND, 1) gemv(OutputMajor p) {
    KNOWN_FIELDS
    run_alone(p);
}
#endif
