// Fused kernels for a layer, as castref.train.ops defines it. Inputs of matrix products are written as bf16.
#include "quads.cuh"

template <class From, class To> struct Convert {
    const From* x;  // (count,)
    To* out;        // (count,)
    i64 count;

    INLINE void run() const {
        auto body = [&](auto w) {
            auto use = [&](i64 i, auto v) { w.put(out, i, [&](int k) { return v.of[k]; }); };
            across_grid<4>(count / w.SIZE, [&](i64 i) { return w.get(x, i); }, use);
        };
        in_fours(count, body, x, out);
    }
};

KERNEL(256, 4) narrow(Convert<float, bf16> p) { p.run(); }
KERNEL(256, 4) copy(Convert<float, float> p) { p.run(); }
KERNEL(256, 4) widen(Convert<bf16, float> p) { p.run(); }

struct Addition {
    const float* a;  // (count,)
    const float* b;  // (count,)
    double sign;     // of b
    float* out;      // (count,)
    i64 count;
};

KERNEL(256, 4) add(Addition p) {
    auto body = [&](auto w) {
        FOR_GRID(i, p.count / w.SIZE) {
            auto a = w.get(p.a, i), b = w.get(p.b, i);
            w.put(p.out, i, [&](int k) { return a.of[k] + float(p.sign) * b.of[k]; });
        }
    };
    in_fours(p.count, body, p.a, p.b, p.out);
}

struct NormForward {
    const float* x;     // (rows, size)
    const float* gain;  // (size,)
    INT rows;
    INT size;
    double eps;
    bf16* out;          // (rows, size)
};

// A warp takes a row, here and in the kernels below.
KERNEL(256, 4) rms_norm(NormForward p) {
    auto body = [&](auto w) {
        FOR_WARPS(row, p.rows) {
            const float* x = p.x + i64(row) * p.size;
            float squares = 0;
            w.template along<5>(
                p.size, x)([&](int, auto v) { w.each([&](int k) { return squares += v[0].of[k] * v[0].of[k]; }); });
            float scale = 1 / sqrtf(warp_reduce(squares, Sum()) / p.size + float(p.eps));
            w.template along<3>(p.size, x, p.gain)([&](int i, auto v) {
                w.put(p.out + i64(row) * p.size, i, [&](int k) { return v[0].of[k] * scale * v[1].of[k]; });
            });
        }
    };
    in_fours(p.size, body, p.x, p.gain, p.out);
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
    auto body = [&](auto w) {
        for (int i = LANE; i < size / w.SIZE; i += 32) w.put(d_gain, i, [](int) { return 0.0f; });
        FOR_WARPS(row, p.rows) {
            const float *x = p.x + row * p.size, *d_y = p.d_y + row * p.size;
            float *d_x = p.d_x + row * p.size, squares = 0, along = 0;
            w.template along<3>(size, x, d_y, p.gain)([&](int, auto v) {
                w.each([&](int k) { return squares += v[0].of[k] * v[0].of[k]; });
                w.each([&](int k) { return along += v[0].of[k] * v[1].of[k] * v[2].of[k]; });
            });
            float scale = 1 / sqrtf(warp_reduce(squares, Sum()) / size + float(p.eps));
            along = warp_reduce(along, Sum()) * scale * scale / size;
            w.template along<2>(size, x, d_y, p.gain, d_x)([&](int i, auto v) {
                auto sums = w.get(d_gain, i);
                w.put(d_gain, i, [&](int k) { return sums.of[k] + v[0].of[k] * v[1].of[k] * scale; });
                w.put(d_x, i,
                      [&](int k) { return v[3].of[k] + scale * (v[1].of[k] * v[2].of[k] - v[0].of[k] * along); });
            });
        }
    };
    in_fours(size, body, p.x, p.d_y, p.gain, p.d_x);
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

// Writes value(j, loaded) for the first `seen` of a row, and zeros after them.
template <class W, class Value, class... T>
INLINE void write_seen(W w, bf16* out, int seen, int length, Value value, const T*... rows) {
    w.template along<2>(seen, rows...)([&](int i, auto v) {
        w.put(out, i, [&](int k) { return i * w.SIZE + k < seen ? value(i * w.SIZE + k, v, k) : 0.0f; });
    });
    for (int i = (seen + w.SIZE - 1) / w.SIZE + LANE; i < length / w.SIZE; i += 32)
        w.put(out, i, [](int) { return 0.0f; });
}

KERNEL(256, 6) causal_softmax(Softmax p) {
    auto body = [&](auto w) {
        FOR_WARPS(row, p.rows) {
            int seen = row % u32(p.length) + 1, start = max(seen - int(p.window), 0);
            const float* scores = p.scores + row * p.length;
            float largest = -3e38f, total = 0;  // of this lane's, at first
            w.template along<2>(seen, scores)([&](int i, auto v) {
                auto own = w.each([&](int k) {
                    return u32(i * w.SIZE + k - start) < u32(seen - start) ? v[0].of[k] : MINUS_INFINITY;
                });
                add_exponentials(w, own, largest, total);
            });
            float overall = warp_reduce(largest, Max());
            float scale = __fdividef(1, warp_reduce(total * __expf(largest - overall), Sum()));
            auto weight = [&](int j, auto v, int k) { return j < start ? 0 : __expf(v[0].of[k] - overall) * scale; };
            write_seen(w, p.weights + row * p.length, seen, p.length, weight, scores);
        }
    };
    in_fours(p.length, body, p.scores, p.weights);
}

KERNEL(256, 6) causal_softmax_backward(Softmax p) {
    auto body = [&](auto w) {
        FOR_WARPS(row, p.rows) {
            int seen = row % u32(p.length) + 1;
            const float* d_weights = p.scores + row * p.length;
            const bf16* weights = p.weights + row * p.length;
            float mean = 0, total = 0;  // rounded weights do not quite add up to one
            w.template along<2>(seen, d_weights, weights)([&](int, auto v) {
                w.each([&](int k) { return mean += v[0].of[k] * v[1].of[k], total += v[1].of[k]; });
            });
            mean = warp_reduce(mean, Sum()) / warp_reduce(total, Sum());
            auto d_score = [&](int, auto v, int k) { return (v[0].of[k] - mean) * v[1].of[k]; };
            write_seen(w, p.d_scores + row * p.length, seen, p.length, d_score, d_weights, weights);
        }
    };
    in_fours(p.length, body, p.scores, p.weights, p.d_scores);
}

struct Gate {
    const float* g;          // (rows, size)
    const float* u;          // (rows, size)
    const float* threshold;  // (size,)
    INT rows;
    INT size;
    INT activation;
    INT up_activation;
    bf16* hidden;            // (rows, size)
    u64* dead;               // (1,)
};

KERNEL(256, 4) gate(Gate p) {
    int dead = 0;
    auto body = [&](auto w) {
        with_activations(p.activation, p.up_activation, [&](auto activation, auto up_activation) {
            FOR_WARPS(row, p.rows) {
                i64 at = i64(row) * p.size;
                w.template along<3>(p.size, p.g + at, p.u + at, p.threshold)([&](int i, auto v) {
                    w.put(p.hidden + at, i, [&](int k) {
                        float gated = activation.value(v[0].of[k], v[2].of[k]);
                        dead += gated == 0;
                        return gated != 0 ? gated * up_activation.value(v[1].of[k], 0) : 0;
                    });
                });
            }
        });
    };
    in_fours(p.size, body, p.g, p.u, p.threshold, p.hidden);
    add_count(p.dead, dead);
}

struct GateBackward {
    const float* d_hidden;   // (rows, size)
    const float* g;          // (rows, size)
    const float* u;          // (rows, size)
    const float* d_gated;    // (rows, size) or null
    const float* threshold;  // (size,)
    i64 rows;
    i64 size;
    i64 activation;
    i64 up_activation;
    bf16* d_g;               // (rows, size)
    bf16* d_u;               // (rows, size)
};

KERNEL(256, 4) gate_backward(GateBackward p) {
    auto body = [&](auto w) {
        with_activations(p.activation, p.up_activation, [&](auto activation, auto up_activation) {
            FOR_WARPS(row, p.rows) {
                i64 at = row * p.size;
                w.template along<2>(p.size, p.g + at, p.u + at, p.d_hidden + at, p.threshold)([&](int i, auto v) {
                    const float *g = v[0].of, *u = v[1].of, *d_hidden = v[2].of, *threshold = v[3].of;
                    auto further = p.d_gated ? w.get(p.d_gated + at, i) : w.each([](int) { return 0.0f; });
                    w.put(p.d_g + at, i, [&](int k) {
                        float d_gated = d_hidden[k] * up_activation.value(u[k], 0) + further.of[k];
                        return d_gated * activation.slope_at(g[k], threshold[k]);
                    });
                    w.put(p.d_u + at, i, [&](int k) {
                        return d_hidden[k] * activation.value(g[k], threshold[k]) * up_activation.slope_at(u[k], 0);
                    });
                });
            }
        });
    };
    in_fours(p.size, body, p.g, p.u, p.d_hidden, p.threshold, p.d_gated, p.d_g, p.d_u);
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
