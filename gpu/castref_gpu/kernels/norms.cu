// What only some families have: LayerNorm, a norm or a scale on a block's output, and a scale or a cap on the logits.
// Each is a launch of its own, so that other models' kernels spend nothing on them.
#include "common.cuh"

struct LayerNorm {
    const float* x;     // (T, stride)
    const float* gain;  // (size,)
    const float* bias;  // (size,)
    INT size;
    double eps;
    i64 stride;
    float* out;  // (T, stride)
};

// One token a block.
KERNEL(512, 2) layer_norm(LayerNorm p) {
    release_next();
    await_previous();
    const float* x = p.x + blockIdx.x * p.stride;
    float sum = 0, squares = 0;
    FOR_THREADS(i, p.size) sum += x[i];
    float mean = block_reduce(sum, Sum()) / p.size;
    FOR_THREADS(i, p.size) squares += (x[i] - mean) * (x[i] - mean);
    float scale = 1 / sqrtf(block_reduce(squares, Sum()) / p.size + float(p.eps));
    FOR_THREADS(i, p.size) p.out[blockIdx.x * p.stride + i] = (x[i] - mean) * scale * p.gain[i] + p.bias[i];
}

struct Output {
    float* y;           // (T, stride); left as zeros, for the next block to add to
    const float* gain;  // (size,) or null for no RMSNorm
    INT size;
    double eps;
    double scale;
    i64 stride;
    float* residual;  // (T, stride)
};

// One token a block.
KERNEL(512, 2) add_output(Output p) {
    release_next();
    await_previous();
    float *y = p.y + blockIdx.x * p.stride, scale = p.scale, squares = 0;
    if (p.gain) {
        FOR_THREADS(i, p.size) squares += y[i] * y[i];
        scale /= sqrtf(block_reduce(squares, Sum()) / p.size + float(p.eps));
    }
    FOR_THREADS(i, p.size) {
        p.residual[blockIdx.x * p.stride + i] += y[i] * scale * (p.gain ? p.gain[i] : 1);
        y[i] = 0;
    }
}

struct Logits {
    float* scores;  // (count,)
    i64 count;
    double scale;
    double cap;  // or 0
};

KERNEL(512, 2) finish_logits(Logits p) {
    release_next();
    await_previous();
    FOR_GRID(i, p.count) p.scores[i] = capped(p.scores[i] * float(p.scale), p.cap);
}
