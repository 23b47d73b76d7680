// Writes out a GEMM's input at site A, O or X, one token a block: an optional RMSNorm, and then the site's thresholds.
#include "common.cuh"

struct Sparsify {
    const float* x;     // (T, stride)
    const float* gain;  // (size,) or null for no RMSNorm
    INT size;
    double eps;
    i64 stride;
    const float* thresholds;      // (size,) or null for the RMSNorm alone
    const Token* sink;            // see `is_sink`
    float* out;                   // (T, stride)
    u64* counts;                  // (T, COUNTS)
    i64 outputs;                  // the weights that a zero spares; in a mixture, of each expert taken
    const float* expert_weights;  // (T, experts_stride) for a mixture, or null
    i64 experts_stride;
    INT experts;
};

KERNEL(512, 2) sparsify(Sparsify p) {
    release_next();
    await_previous();
    const float* x = p.x + blockIdx.x * p.stride;
    float squares = 0, scale = 1;
    if (p.gain) {
        FOR_THREADS(i, p.size) squares += x[i] * x[i];
        scale = 1 / sqrtf(block_reduce(squares, Sum()) / p.size + float(p.eps));
    }
    bool sparsifies = p.thresholds && !is_sink(p.sink, blockIdx.x);
    int zeros = 0, taken = 1;
    FOR_THREADS(i, p.size) {
        float value = p.gain ? x[i] * scale * p.gain[i] : x[i];
        if (sparsifies) value = sparsified(value, p.thresholds[i]);
        p.out[blockIdx.x * p.stride + i] = value;
        zeros += value == 0;
    }
    zeros = block_reduce(zeros, Sum());
    if (p.expert_weights) {
        taken = 0;
        FOR_THREADS(i, p.experts) taken += p.expert_weights[blockIdx.x * p.experts_stride + i] != 0;
        taken = block_reduce(taken, Sum());
    }
    if (threadIdx.x == 0) atomicAdd(p.counts + blockIdx.x * COUNTS + SPARED, u64(zeros) * taken * p.outputs);
}
