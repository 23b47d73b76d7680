// What prefill needs around cuBLAS's GEMMs. These take f32 for an f32 matrix, and bf16 for any other.
#include "formats.cuh"

template <int> struct OperandOf {
    typedef bf16 Type;
};
template <> struct OperandOf<F32> {
    typedef float Type;
};
typedef OperandOf<FORMAT>::Type Operand;

struct Dequantise {
    Matrix weights;
    const float* column_scales;  // (columns,) or null
    Operand* out;                // (rows, columns)
};

KERNEL(512, 2) dequantise(Dequantise p) {
    i64 words = p.weights.columns / PER_WORD;
    FOR_GRID(i, p.weights.rows * words) {
        Packet<1> packet;
        packet.load(p.weights.row(i / words), i % words);
#pragma unroll
        for (int j = 0; j < PER_WORD; j++) {
            float scale = p.column_scales ? p.column_scales[i % words * PER_WORD + j] : 1;
            store(p.out + i * PER_WORD + j, packet.level(j) * packet.scale() * scale);
        }
    }
}

struct Prepare {
    const float* x;     // (T, stride)
    const float* gain;  // (size,) or null for no RMSNorm
    i64 size;
    double eps;
    i64 stride;
    Operand* out;  // (T, stride)
    float* exact;  // (T, stride) or null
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

// In a mixture, the tokens that take an expert are gathered into a run of rows, and all runs are equally long.
struct Runs {
    const int* tokens;     // (rows,) each row's token, or -1 for none. Null if the layer is no mixture.
    const float* weights;  // (T, stride) of the experts
    INT stride;
    INT first_expert;
    INT length;
};

struct GateProduct {
    const float* g;   // (rows, stride)
    const float* u;   // (rows, stride), or null in a two-matrix layer
    Operand* hidden;  // (rows, stride)
    i64 units;        // of the layer, or of one expert
    i64 stride;
    const float* x;  // (T, x_stride) for LoPA's G x, or null
    i64 d_model;
    i64 x_stride;
    Runs runs;
    const float* threshold;  // (d_ff,)
    const float* gate_bias;  // (d_ff,) or null
    const float* up_bias;    // (d_ff,) or null
    u64* counts;             // (T, COUNTS)
    i64 activation;
    i64 up_activation;
    const float* activation_threshold;  // (d_ff,) site G, or null in a layer without sites
    const float* product_threshold;     // (d_ff,) site P, likewise; null without `u` too
    const Token* sink;                  // see `is_sink`
    Trace activation_trace;
    Trace product_trace;
};

KERNEL(512, 2) gate_product(GateProduct p) {
    int token = blockIdx.x, first = 0;
    float weight = 1;
    if (p.runs.tokens) {
        int expert = p.runs.first_expert + blockIdx.x / p.runs.length;
        if ((token = p.runs.tokens[blockIdx.x]) < 0) return;  // nothing reads that row's result
        first = expert * p.units, weight = p.runs.weights[token * p.runs.stride + expert];
    }
    i64 row = blockIdx.x * p.stride;
    int dead = 0, late = 0;  // zeros of the gate, and those that only the product has
    bool sparsifies = p.activation_threshold && !is_sink(p.sink, token);
    auto load = [&](int i) {
        float g = p.g[row + i] + (p.gate_bias ? p.gate_bias[first + i] : 0);
        return float4{g, p.u ? p.u[row + i] + (p.up_bias ? p.up_bias[first + i] : 0) : 1, p.threshold[first + i]};
    };
    across_block<6>(p.units, load, [&](int i, float4 v) {
        float gated = activate(p.activation, v.x + (p.x ? p.x[token * p.x_stride + i % int(p.d_model)] : 0), v.z);
        if (sparsifies) gated = sparsified(gated, p.activation_threshold[first + i]);
        float hidden = gated != 0 ? weight * gated * activate(p.up_activation, v.y, 0) : 0;
        if (sparsifies && p.u) hidden = sparsified(hidden, p.product_threshold[first + i]);
        store(p.hidden + row + i, hidden);
        p.activation_trace.record(token, first + i, gated), p.product_trace.record(token, first + i, hidden);
        late += gated != 0 && hidden == 0;
        dead += gated == 0;
    });
    dead = block_reduce(dead, Sum());
    if (threadIdx.x == 0) atomicAdd(p.counts + token * COUNTS + DEAD, u64(dead));
    if (!sparsifies && p.up_activation == IDENTITY) return;
    late = block_reduce(late, Sum());
    if (threadIdx.x == 0) atomicAdd(p.counts + token * COUNTS + SPARED, u64(late) * p.d_model);
}

struct Scatter {
    const float* y;   // (rows, stride) the experts' outputs
    const int* rows;  // (T, active) each token's among them, or -1
    INT active;
    INT size;
    i64 stride;
    float* out;  // (T, stride) to be added to
};

// One token a block.
KERNEL(512, 2) add_experts(Scatter p) {
    FOR_THREADS(i, p.size) {
        float sum = 0;
        for (int k = 0; k < p.active; k++)
            if (int row = p.rows[blockIdx.x * p.active + k]; row >= 0) sum += p.y[row * p.stride + i];
        p.out[blockIdx.x * p.stride + i] += sum;
    }
}
