// What prefill needs around cuBLAS's products. These take f32 for an f32 matrix, and bf16 for any other.
#include "formats.cuh"

#if BITS == 32
typedef float Operand;
#else
typedef bf16 Operand;
#endif

struct Widen {
    Matrix weights;
    Operand* out;  // (rows, columns)
};

KERNEL(512, 2) widen(Widen p) {
    i64 words = p.weights.columns / PER_WORD;
    FOR_GRID(i, p.weights.rows * words) {
        Packet<1> packet;
        packet.load(p.weights.row(i / words), p.weights.columns, i % words);
#pragma unroll
        for (int j = 0; j < PER_WORD; j++) store(p.out + i * PER_WORD + j, packet.level(j) * packet.scale());
    }
}

struct Prepare {
    const float* x;     // (T, stride)
    const float* gain;  // (size,) or null for no RMSNorm
    i64 size;
    double eps;
    i64 stride;
    Operand* out;       // (T, stride)
    float* exact;       // (T, stride) or null
};

KERNEL(512, 2) prepare(Prepare p) {
    i64 row = blockIdx.x * p.stride;
    float squares = 0;
    auto load = [&](int i) { return float2{p.x[row + i], p.gain ? p.gain[i] : 1}; };
    across_block<5>(p.size, load, [&](int, float2 v) { squares += v.x * v.x; });
    float scale = p.gain ? 1 / sqrtf(block_reduce(squares, Sum()) / p.size + float(p.eps)) : 1;
    across_block<5>(p.size, load, [&](int i, float2 v) {
        store(p.out + row + i, v.x * scale * v.y);
        if (p.exact) p.exact[row + i] = v.x * scale * v.y;
    });
}

struct GateProduct {
    const float* g;               // (T, stride)
    const float* u;               // (T, stride), or null in a two-matrix layer
    Operand* hidden;              // (T, stride)
    i64 d_ff;
    i64 stride;
    const float* x;               // (T, x_stride) for LoPA's G x, or null
    i64 d_model;
    i64 x_stride;
    const float* threshold;       // (d_ff,)
    u64* counts;                  // (COUNTS,)
    i64 activation;
    i64 up_activation;
    const float* expert_weights;  // (T, experts_stride) for a mixture, or null
    i64 experts_stride;
    i64 expert_units;
    const float* activation_threshold;  // (d_ff,) site G, or null for a layer that is not thinned
    const float* product_threshold;     // (d_ff,) site P, likewise; null without `u` too
    const Request* sink;                // see `passes_whole`
};

KERNEL(512, 2) gate_product(GateProduct p) {
    i64 row = blockIdx.x * p.stride;
    int dead = 0, late = 0;  // zeros of the gate, and those that only the product has
    bool thins = p.activation_threshold && !passes_whole(p.sink, blockIdx.x);
    auto load = [&](int i) { return float4{p.g[row + i], p.u ? p.u[row + i] : 1, p.threshold[i]}; };
    across_block<6>(p.d_ff, load, [&](int i, float4 v) {
        float g = v.x + (p.x ? p.x[blockIdx.x * p.x_stride + i % int(p.d_model)] : 0);
        float gated = activate(p.activation, g, v.z);
        if (thins) gated = thinned(gated, p.activation_threshold[i]);
        float weight = p.expert_weights ? p.expert_weights[blockIdx.x * p.experts_stride + i / int(p.expert_units)] : 1;
        bool live = weight != 0 && gated != 0;
        float hidden = live ? weight * gated * activate(p.up_activation, v.y, 0) : 0;
        if (thins && p.u) hidden = thinned(hidden, p.product_threshold[i]);
        store(p.hidden + row + i, hidden);
        late += live && hidden == 0;
        dead += weight != 0 && !live;
    });
    dead = block_reduce(dead, Sum());
    if (threadIdx.x == 0) atomicAdd(p.counts + DEAD, u64(dead));
    if (!thins && p.up_activation == IDENTITY) return;
    late = block_reduce(late, Sum());
    if (threadIdx.x == 0) atomicAdd(p.counts + SPARED, u64(late) * p.d_model);
}
