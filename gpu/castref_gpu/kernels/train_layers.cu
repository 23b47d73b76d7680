// Fused twins of the layer operations in castref.train.ops. Inputs of matrix products are written as bf16.
#include "common.cuh"

struct Narrow {
    const float* x;
    bf16* out;
    i64 count;
};

KERNEL(256, 4) narrow(Narrow p) {
#pragma unroll 4
    FOR_GRID(i, p.count) store(p.out + i, p.x[i]);
}

struct NormBackward {
    const float *d_y, *x, *gain;
    i64 rows, size;
    double eps;
    float* d_x;
    float* d_gain_parts;  // (blocks, stride)
    i64 stride;
};

KERNEL(256, 4) rms_norm_backward(NormBackward p) {
    float* d_gain = (float*)shared_memory;
    FOR_THREADS(i, p.size) d_gain[i] = 0;
    for (i64 row = blockIdx.x; row < p.rows; row += gridDim.x) {
        const float *x = p.x + row * p.size, *d_y = p.d_y + row * p.size;
        float squares = 0, along = 0;
        FOR_THREADS(i, p.size) squares += x[i] * x[i], along += d_y[i] * p.gain[i] * x[i];
        float scale = 1 / sqrtf(block_reduce(squares, Sum()) / p.size + float(p.eps));
        along = block_reduce(along, Sum()) * scale * scale / p.size;
        FOR_THREADS(i, p.size) {
            d_gain[i] += d_y[i] * x[i] * scale;
            p.d_x[row * p.size + i] += scale * (d_y[i] * p.gain[i] - x[i] * along);
        }
    }
    FOR_THREADS(i, p.size) p.d_gain_parts[blockIdx.x * p.stride + i] = d_gain[i];
}

// Moves heads between (B * T, stride) and (B, heads, T, head_dim), with the rotary embedding or its inverse.
struct MoveHeads {
    const float* source;
    bf16* target;
    i64 stride, tokens, length, heads, head_dim;
    const float* rotations;  // or null
    double scale;
    i64 split;  // from tokens to heads, rotating forwards; or back
};

KERNEL(256, 4) move_heads(MoveHeads p) {
    u32 half = p.head_dim / 2, heads = p.heads, length = p.length;
    FOR_GRID(index, p.tokens * heads * half) {
        u32 pair = u32(index) % half, head = u32(index) / half % heads, token = u32(index) / half / heads;
        i64 by_token = token * p.stride + head * p.head_dim + pair;
        i64 by_head = ((i64(token / length) * heads + head) * length + token % length) * p.head_dim + pair;
        const float* source = p.source + (p.split ? by_token : by_head);
        bf16* target = p.target + (p.split ? by_head : by_token);
        float a = source[0] * float(p.scale), b = source[half] * float(p.scale), cosine = 1, sine = 0;
        if (p.rotations) {
            const float* rotation = p.rotations + token % length * p.head_dim + pair;
            cosine = rotation[0], sine = p.split ? rotation[half] : -rotation[half];
        }
        store(target, a * cosine - b * sine), store(target + half, b * cosine + a * sine);
    }
}

// A warp takes a row. Row r is the query at position r % length, and sees `window` keys up to its own.
struct Softmax {
    const float* scores;  // or, backwards, the gradient for the weights
    bf16* weights;
    bf16* d_scores;
    i64 rows, length, window;
};

KERNEL(256, 4) causal_softmax(Softmax p) {
    for (i64 row = blockIdx.x * WARPS + WARP; row < p.rows; row += gridDim.x * WARPS) {
        const float* scores = p.scores + row * p.length;
        int seen = u32(row) % u32(p.length) + 1, start = max(seen - int(p.window), 0);
        float largest = MINUS_INFINITY, total = 0;
        for (int i = start + LANE; i < seen; i += 32) largest = fmaxf(largest, scores[i]);
        largest = warp_reduce(largest, Max());
        for (int i = start + LANE; i < seen; i += 32) total += expf(scores[i] - largest);
        float scale = 1 / warp_reduce(total, Sum());
        for (int i = LANE; i < p.length; i += 32)
            store(p.weights + row * p.length + i, i >= start && i < seen ? expf(scores[i] - largest) * scale : 0);
    }
}

KERNEL(256, 4) causal_softmax_backward(Softmax p) {
    for (i64 row = blockIdx.x * WARPS + WARP; row < p.rows; row += gridDim.x * WARPS) {
        const float* d_weights = p.scores + row * p.length;
        const bf16* weights = p.weights + row * p.length;
        int seen = u32(row) % u32(p.length) + 1;
        float mean = 0, total = 0;  // rounded weights do not quite add up to one
        for (int i = LANE; i < seen; i += 32)
            mean += d_weights[i] * to_float(weights[i]), total += to_float(weights[i]);
        mean = warp_reduce(mean, Sum()) / warp_reduce(total, Sum());
        for (int i = LANE; i < p.length; i += 32)
            store(p.d_scores + row * p.length + i, i < seen ? (d_weights[i] - mean) * to_float(weights[i]) : 0);
    }
}

INLINE float slope(int kind, float g, float threshold) {
    if (kind >= RELU && g <= threshold) return 0;
    if (kind == IDENTITY || kind == RELU) return 1;
    if (kind == GELU) return 0.5f * erfcf(g * -0.70710678f) + 0.39894228f * g * expf(-0.5f * g * g);
    bool cubic = kind == GELU_TANH;
    float factor = 1 / (1 + expf(cubic ? -1.59576912f * g * (1 + 0.044715f * g * g) : -g));
    return factor * (1 + (cubic ? 1.59576912f * g * (1 + 0.134145f * g * g) : g) * (1 - factor));
}

struct GateBackward {
    const float *d_hidden, *g, *u, *d_gated;  // (N, d_ff); d_gated may be null
    const float* threshold;
    i64 d_ff, activation, up_activation;
    bf16 *d_g, *d_u;
};

KERNEL(256, 4) gate_backward(GateBackward p) {
    FOR_THREADS(unit, p.d_ff) {
        i64 i = blockIdx.x * p.d_ff + unit;
        float g = p.g[i], u = p.u[i], d_hidden = p.d_hidden[i], threshold = p.threshold[unit];
        float d_gated = d_hidden * activate(p.up_activation, u, 0) + (p.d_gated ? p.d_gated[i] : 0);
        store(p.d_g + i, d_gated * slope(p.activation, g, threshold));
        store(p.d_u + i, d_hidden * activate(p.activation, g, threshold) * slope(p.up_activation, u, 0));
    }
}

struct UnitCosts {
    const float *d_hidden, *u;
    INT rows, d_ff, up_activation;
    float* parts;  // (blocks, stride)
    INT stride;
};

KERNEL(256, 4) unit_costs(UnitCosts p) {
    FOR_THREADS(unit, p.d_ff) {
        float sum = 0;
#pragma unroll 4
        for (i64 i = i64(blockIdx.x) * p.d_ff + unit; i < i64(p.rows) * p.d_ff; i += gridDim.x * p.d_ff) {
            float d_gated = p.d_hidden[i] * activate(p.up_activation, p.u[i], 0);
            sum += d_gated * d_gated;
        }
        p.parts[blockIdx.x * p.stride + unit] = sum;
    }
}

struct CountScores {
    const float *g, *weights;
    INT rows, d_ff, activation, first_bin, bins;
    u64* histogram;
};

KERNEL(256, 4) count_scores(CountScores p) {
    u32* own = (u32*)shared_memory;
    FOR_THREADS(bin, p.bins) own[bin] = 0;
    __syncthreads();
    for (i64 row = blockIdx.x; row < p.rows; row += gridDim.x) {
#pragma unroll 2
        FOR_THREADS(unit, p.d_ff) {
            float score = activate(p.activation, p.g[row * p.d_ff + unit], 0) * p.weights[unit];
            if (score > 0)
                atomicAdd(own + max(0, min(int(__float_as_uint(score) >> 16) - p.first_bin, p.bins - 1)), 1u);
        }
    }
    __syncthreads();
    FOR_THREADS(bin, p.bins)
        if (own[bin]) atomicAdd(p.histogram + bin, u64(own[bin]));
}
