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
    const float* gain;  // (stride,) or null for no RMSNorm
    INT size;
    double eps;
    double scale;
    i64 stride;
    float* total;         // (T, stride)
    INT adds;             // or replaces the total
    const float* factor;  // (1,) on the new total, or null
};

// One token a block. A thread's first quads are loaded together, so that most models wait for memory once.
KERNEL(1024, 1) add_output(Output p) {
    struct Quads {
        float4 y, gain, total;
    };
    release_next();
    float4 *y = (float4*)(p.y + blockIdx.x * p.stride), *total = (float4*)(p.total + blockIdx.x * p.stride);
    auto gain_of = [&](int i) { return p.gain ? ((const float4*)p.gain)[i] : float4{1, 1, 1, 1}; };
    auto load = [&](int i, float4 gain) { return Quads{y[i], gain, p.adds ? total[i] : float4{}}; };
    float factor = p.factor ? *p.factor : 1, scale = p.scale, eps = p.eps, share = 1.0f / p.size, squares = 0;
    int quads = (p.size + 3) / 4;
    Quads first = {};
    if (threadIdx.x < quads) first.gain = gain_of(threadIdx.x);
    await_previous();
    if (threadIdx.x < quads) first = load(threadIdx.x, first.gain);
    if (p.gain) {
        FOR_THREADS(i, quads) {
            float4 v = i == threadIdx.x ? first.y : y[i];
            squares += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
        }
        scale *= rsqrtf(fmaf(block_reduce(squares, Sum()), share, eps));
    }
    auto joined = [&](float added, float gain, float before) { return fmaf(added * scale, gain, before) * factor; };
    FOR_THREADS(i, quads) {
        Quads v = i == threadIdx.x ? first : load(i, gain_of(i));
        total[i] = float4{joined(v.y.x, v.gain.x, v.total.x), joined(v.y.y, v.gain.y, v.total.y),
                          joined(v.y.z, v.gain.z, v.total.z), joined(v.y.w, v.gain.w, v.total.w)};
        y[i] = float4{};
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
