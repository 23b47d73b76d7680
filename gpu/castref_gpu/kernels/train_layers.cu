// Fused twins of the layer operations in castref.train.ops. Inputs of matrix products are written as bf16.
#include "common.cuh"

template <class T> struct Convert {
    const float* x;  // (count,)
    T* out;          // (count,)
    i64 count;

    INLINE void run() const {
        across_grid<8>(count, [&](i64 i) { return x[i]; }, [&](i64 i, float value) { store(out + i, value); });
    }
};

KERNEL(256, 4) narrow(Convert<bf16> p) { p.run(); }
KERNEL(256, 4) copy(Convert<float> p) { p.run(); }

struct Widen {
    const bf16* x;  // (count,)
    float* out;     // (count,)
    i64 count;
};

KERNEL(256, 4) widen(Widen p) {
    across_grid<8>(p.count, [&](i64 i) { return p.x[i]; }, [&](i64 i, bf16 value) { p.out[i] = to_float(value); });
}

struct NormBackward {
    const float* d_y;     // (rows, size)
    const float* x;       // (rows, size)
    const float* gain;    // (size,)
    i64 rows;
    i64 size;
    double eps;
    float* d_x;           // (rows, size)
    float* d_gain_parts;  // (blocks, stride)
    i64 stride;
};

// A warp takes a row, and keeps its own sum for the gain.
KERNEL(256, 4) rms_norm_backward(NormBackward p) {
    int size = p.size;
    float *by_warp = (float*)shared_memory, *d_gain = by_warp + WARP * size;
    for (int i = LANE; i < size; i += 32) d_gain[i] = 0;
    FOR_WARPS(row, p.rows) {
        const float *x = p.x + row * p.size, *d_y = p.d_y + row * p.size;
        float *d_x = p.d_x + row * p.size, squares = 0, along = 0;
        auto load = [&](int i) { return float4{x[i], d_y[i], p.gain[i], d_x[i]}; };
        across_warp<9>(size, load, [&](int, float4 v) { squares += v.x * v.x, along += v.x * v.y * v.z; });
        float scale = 1 / sqrtf(warp_reduce(squares, Sum()) / size + float(p.eps));
        along = warp_reduce(along, Sum()) * scale * scale / size;
        across_warp<6>(size, load, [&](int i, float4 v) {
            d_gain[i] += v.x * v.y * scale;
            d_x[i] = v.w + scale * (v.y * v.z - v.x * along);
        });
    }
    __syncthreads();
    FOR_THREADS(i, size) {
        float sum = 0;
        for (int warp = 0; warp < WARPS; warp++) sum += by_warp[warp * size + i];
        p.d_gain_parts[blockIdx.x * p.stride + i] = sum;
    }
}

// Moves heads between (B * T, stride) and (B, heads, T, head_dim), with the rotary embedding or its inverse.
struct MoveHeads {
    const float* source;     // (tokens, stride) if split, else (B, heads, length, head_dim)
    bf16* target;            // the other of those shapes
    i64 stride;
    i64 tokens;
    i64 length;
    i64 heads;
    i64 head_dim;
    const float* rotations;  // (length, head_dim) or null
    double scale;
    i64 split;               // from tokens to heads, rotating forwards; or back
};

KERNEL(256, 4) move_heads(MoveHeads p) {
    u32 size = p.head_dim, half = size / 2, length = p.length;
    u32 source_step = p.split ? size : length * size, target_step = p.split ? length * size : size;  // between heads
    FOR_WARPS(token, p.tokens) {
        u32 position = token % length;
        i64 by_token = token * p.stride, by_head = ((token - position) * p.heads + position) * size;
        const float* source = p.source + (p.split ? by_token : by_head);
        bf16* target = p.target + (p.split ? by_head : by_token);
        for (u32 pair = LANE; pair < half; pair += 32) {
            float cosine = p.scale, sine = 0;
            if (p.rotations) {
                const float* rotation = p.rotations + position * size + pair;
                sine = cosine * (p.split ? rotation[half] : -rotation[half]), cosine *= rotation[0];
            }
            auto load = [&](u32 h) {
                return float2{source[h * source_step + pair], source[h * source_step + pair + half]};
            };
            in_batches<5, u32>(0, p.heads, 1, load, [&](u32 h, float2 v) {
                store(target + h * target_step + pair, v.x * cosine - v.y * sine);
                store(target + h * target_step + pair + half, v.y * cosine + v.x * sine);
            });
        }
    }
}

// A warp takes a row. Row r is the query at position r % length, and sees `window` keys up to its own.
struct Softmax {
    const float* scores;  // (rows, length); backwards, the gradient for the weights
    bf16* weights;        // (rows, length)
    bf16* d_scores;       // (rows, length); null forwards
    i64 rows;
    i64 length;
    i64 window;
};

KERNEL(256, 6) causal_softmax(Softmax p) {
    FOR_WARPS(row, p.rows) {
        int seen = row % u32(p.length) + 1, start = max(seen - int(p.window), 0);
        const float* scores = p.scores + row * p.length;
        bf16* weights = p.weights + row * p.length;
        float largest = MINUS_INFINITY, total = 0;
        auto load = [&](int i) { return i >= start && i < seen ? scores[i] : MINUS_INFINITY; };
        across_warp<8>(seen, load, [&](int, float score) { largest = fmaxf(largest, score); });
        largest = warp_reduce(largest, Max());
        across_warp<4>(seen, load, [&](int, float score) { total += __expf(score - largest); });
        float scale = 1 / warp_reduce(total, Sum());
        across_warp<8>(p.length, load,
                       [&](int i, float score) { store(weights + i, __expf(score - largest) * scale); });
    }
}

KERNEL(256, 6) causal_softmax_backward(Softmax p) {
    FOR_WARPS(row, p.rows) {
        int seen = row % u32(p.length) + 1;
        const float* d_weights = p.scores + row * p.length;
        const bf16* weights = p.weights + row * p.length;
        bf16* d_scores = p.d_scores + row * p.length;
        float mean = 0, total = 0;  // rounded weights do not quite add up to one
        auto load = [&](int i) { return i < seen ? float2{d_weights[i], to_float(weights[i])} : float2{}; };
        across_warp<8>(seen, load, [&](int, float2 v) { mean += v.x * v.y, total += v.y; });
        mean = warp_reduce(mean, Sum()) / warp_reduce(total, Sum());
        across_warp<8>(p.length, load, [&](int i, float2 v) { store(d_scores + i, (v.x - mean) * v.y); });
    }
}

INLINE float slope(int kind, float g, float threshold) {
    if (has_threshold(kind) && g <= threshold) return 0;
    if (kind == IDENTITY || kind == RELU) return 1;
    if (kind == GELU) return 0.5f * erfcf(g * -0.70710678f) + 0.39894228f * g * expf(-0.5f * g * g);
    bool cubic = is_tanh_gelu(kind);
    float factor = __fdividef(1, 1 + __expf(cubic ? -1.59576912f * g * (1 + 0.044715f * g * g) : -g));
    return factor * (1 + (cubic ? 1.59576912f * g * (1 + 0.134145f * g * g) : g) * (1 - factor));
}

struct GateBackward {
    const float* d_hidden;   // (N, d_ff)
    const float* g;          // (N, d_ff)
    const float* u;          // (N, d_ff)
    const float* d_gated;    // (N, d_ff) or null
    const float* threshold;  // (d_ff,)
    i64 d_ff;
    i64 activation;
    i64 up_activation;
    bf16* d_g;               // (N, d_ff)
    bf16* d_u;               // (N, d_ff)
};

KERNEL(256, 4) gate_backward(GateBackward p) {
    i64 row = blockIdx.x * p.d_ff;
    auto load = [&](int i) { return float4{p.g[row + i], p.u[row + i], p.d_hidden[row + i], p.threshold[i]}; };
    across_block<3>(p.d_ff, load, [&](int i, float4 v) {
        float g = v.x, u = v.y, d_hidden = v.z, threshold = v.w;
        float d_gated = d_hidden * activate(p.up_activation, u, 0) + (p.d_gated ? p.d_gated[row + i] : 0);
        store(p.d_g + row + i, d_gated * slope(p.activation, g, threshold));
        store(p.d_u + row + i, d_hidden * activate(p.activation, g, threshold) * slope(p.up_activation, u, 0));
    });
}

struct UnitCosts {
    const float* d_hidden;  // (rows, d_ff)
    const float* u;         // (rows, d_ff)
    INT rows;
    INT d_ff;
    INT up_activation;
    float* parts;           // (blocks, stride)
    INT stride;
};

KERNEL(256, 4) unit_costs(UnitCosts p) {
    FOR_THREADS(unit, p.d_ff) {
        float sum = 0;
        auto load = [&](int row) {
            return float2{p.d_hidden[i64(row) * p.d_ff + unit], p.u[i64(row) * p.d_ff + unit]};
        };
        in_batches<8, int>(blockIdx.x, p.rows, gridDim.x, load, [&](int, float2 v) {
            float d_gated = v.x * activate(p.up_activation, v.y, 0);
            sum += d_gated * d_gated;
        });
        p.parts[blockIdx.x * p.stride + unit] = sum;
    }
}

struct CountScores {
    const float* g;        // (rows, d_ff)
    const float* weights;  // (d_ff,)
    INT rows;
    INT d_ff;
    INT activation;
    INT first_bin;
    INT bins;
    u64* histogram;        // (bins,)
};

KERNEL(1024, 1) count_scores(CountScores p) {
    u32* own = (u32*)shared_memory;
    FOR_THREADS(bin, p.bins) own[bin] = 0;
    __syncthreads();
    FOR_WARPS(row, p.rows) {
        auto load = [&](int unit) { return float2{p.g[i64(row) * p.d_ff + unit], p.weights[unit]}; };
        across_warp<12>(p.d_ff, load, [&](int, float2 v) {
            float score = activate(p.activation, v.x, 0) * v.y;
            if (score > 0)
                atomicAdd(own + max(0, min(int(__float_as_uint(score) >> 16) - p.first_bin, p.bins - 1)), 1u);
        });
    }
    __syncthreads();
    FOR_THREADS(bin, p.bins)
        if (own[bin]) atomicAdd(p.histogram + bin, u64(own[bin]));
}
