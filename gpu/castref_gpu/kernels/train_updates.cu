// Fused kernels for losses and the optimisers, as castref.train.ops defines them.
#include "quads.cuh"

// A block takes a token. With a teacher this is the KL divergence from it, and otherwise the cross-entropy.
struct LogitLoss {
    const float* logits;   // (N, size)
    const float* teacher;  // (N, size) or null
    const i64* targets;    // (N,) or null with a teacher
    i64 size;
    float* values;         // (N,)
    float* gradient;       // (N, size)
};

// The log of the sum of exponentials, in one pass over memory.
template <class W> INLINE float log_total(W w, const float* logits, int size) {
    float largest = -3e38f, total = 0;
    auto use = [&](int, auto values) { add_exponentials(w, values, largest, total); };
    across_block<6>(size / w.SIZE, [&](int i) { return w.get(logits, i); }, use);
    float overall = block_reduce(largest, Max());
    return overall + logf(block_reduce(total * expf(largest - overall), Sum()));
}

KERNEL(1024, 1) logit_loss(LogitLoss p) {
    const float *logits = p.logits + blockIdx.x * p.size,
                *teacher = p.teacher ? p.teacher + blockIdx.x * p.size : logits;
    int target = p.teacher ? -1 : p.targets[blockIdx.x];
    float value = 0;
    auto body = [&](auto w) {
        float ours = log_total(w, logits, p.size), theirs = p.teacher ? log_total(w, teacher, p.size) : 0;
        auto load = [&](int i) { return Values<decltype(w.get(logits, i)), 2>{w.get(logits, i), w.get(teacher, i)}; };
        across_block<3>(p.size / w.SIZE, load, [&](int i, auto v) {
            w.put(p.gradient + blockIdx.x * p.size, i, [&](int k) {
                float log_ours = v.of[0].of[k] - ours, log_theirs = p.teacher ? v.of[1].of[k] - theirs : 0;
                float wanted = p.teacher ? __expf(log_theirs) : i * w.SIZE + k == target;
                value += wanted * (log_theirs - log_ours);
                return __expf(log_ours) - wanted;
            });
        });
    };
    in_fours(p.size, body, logits, teacher, p.gradient);
    value = block_reduce(value, Sum());
    if (threadIdx.x == 0) p.values[blockIdx.x] = value;
}

struct RelativeError {
    const float* error;     // (N, size)
    const float* weighted;  // (N, size)
    const float* target;    // (N, size)
    i64 size;
    double weight;
    float* values;          // (N,)
    float* gradient;        // (N, size)
};

KERNEL(256, 4) relative_error(RelativeError p) {
    i64 row = blockIdx.x * p.size;
    float square = 0, product = 0, twice = 2 * p.weight;
    auto load = [&](int i) { return float4{p.error[row + i], p.weighted[row + i], p.target[row + i]}; };
    across_block<5>(p.size, load, [&](int, float4 v) { product += v.x * v.y, square += v.z * v.z; });
    square = block_reduce(square, Sum()) + 1e-12f;
    float relative = block_reduce(product, Sum()) / square, root = sqrtf(1 + relative), scale = twice / (square * root);
    across_block<5>(p.size, load, [&](int i, float4 v) { p.gradient[row + i] = v.y * scale; });
    if (threadIdx.x == 0) p.values[blockIdx.x] = twice * relative / (root + 1);
}

// Row by row, so that a stack of matrices gets a sum for each. `out` is (rows, blocks to a row).
struct SquareSums {
    const float* values;  // (rows, stride)
    i64 stride;
    i64 size;
    i64 blocks;
    double* out;          // (rows, blocks)
};

KERNEL(256, 4) square_sums(SquareSums p) {
    const float* row = p.values + blockIdx.x / p.blocks * p.stride;
    float sum = 0;
#pragma unroll 4
    for (i64 i = blockIdx.x % p.blocks * blockDim.x + threadIdx.x; i < p.size; i += p.blocks * blockDim.x)
        sum += row[i] * row[i];
    double total = block_reduce(double(sum), Sum());
    if (threadIdx.x == 0) p.out[blockIdx.x] = total;
}

struct Adam {
    float* values;          // (count,)
    const float* gradient;  // (count,)
    float* mean;            // (count,)
    float* square;          // (count,)
    i64 count;
    double gradient_scale;
    double beta1;
    double beta2;
    double eps;
    double kept;
    double step_size;
    double square_scale;
};

KERNEL(256, 4) adamw(Adam p) {
#pragma unroll 2
    FOR_GRID(i, p.count) {
        float g = p.gradient[i] * float(p.gradient_scale);
        float mean = p.mean[i] += float(1 - p.beta1) * (g - p.mean[i]);
        float square = p.square[i] += float(1 - p.beta2) * (g * g - p.square[i]);
        float spread = sqrtf(square * float(p.square_scale)) + float(p.eps);
        p.values[i] = p.values[i] * float(p.kept) - float(p.step_size) * mean / spread;
    }
}

struct Nesterov {
    float* gradient;  // (count,)
    float* momentum;  // (count,)
    i64 count;
    double gradient_scale;
    double beta;
};

KERNEL(256, 4) nesterov(Nesterov p) {
#pragma unroll 2
    FOR_GRID(i, p.count) {
        float g = p.gradient[i] * float(p.gradient_scale);
        float momentum = p.momentum[i] = p.momentum[i] * float(p.beta) + g;
        p.gradient[i] = g + float(p.beta) * momentum;
    }
}

// A warp takes a row of a stack of matrices.
struct Blend {
    const float* stack;   // (count, rows, columns)
    i64 stride;           // between matrices
    INT count;
    INT rows;
    INT columns;
    const float* scales;  // (count,) or null to use `scale`
    double scale;
    double diagonal;
    bf16* out;            // (count, rows, columns)
};

KERNEL(256, 4) blend(Blend p) {
    FOR_WARPS(index, p.count * p.rows) {
        u32 matrix = index / p.rows, row = index % p.rows;
        const float* values = p.stack + matrix * p.stride + i64(row) * p.columns;
        float scale = p.scales ? p.scales[matrix] : p.scale, diagonal = p.diagonal;
        bf16* out = p.out + i64(index) * p.columns;
        auto load = [&](int i) { return values[i]; };
        across_warp<9>(p.columns, load, [&](int i, float v) { store(out + i, v * scale + (i == row ? diagonal : 0)); });
    }
}

// Fake quantisation: each weight after GroupedFormat's `encode` and `decode`. A warp takes a group of 32.
struct Quantise {
    const float* values;    // (rows, columns)
    bf16* out;              // (rows, columns)
    i64 rows;
    i64 columns;
    i64 zero;
    const float* extremes;  // (tries,) the levels to try for a group's largest weight
    i64 tries;
    double floor;           // of a group's mean square: how much the error of even a zero weight counts
};

KERNEL(256, 4) quantise(Quantise p) {
    u32 groups = (p.columns + 31) / 32;
    FOR_WARPS(group, p.rows * groups) {
        int column = group % groups * 32 + LANE;
        i64 place = group / groups * p.columns + column;
        float value = column < p.columns ? p.values[place] : 0, best = 0, least = -MINUS_INFINITY;
        float high = warp_reduce(value, Max()), low = -warp_reduce(-value, Max());
        float importance = value * value + float(p.floor) / 32 * warp_reduce(value * value, Sum());
        for (int i = 0; i < p.tries; i++) {
            bf16 stored;
            store(&stored, (high > -low ? high : low) / -p.extremes[i]);
            float scale = to_float(stored);
            float rounded = fminf(fmaxf(rintf(value / (scale == 0 ? 1 : scale)), -p.zero), p.zero - 1) * scale;
            float error = warp_reduce((rounded - value) * (rounded - value) * importance, Sum());
            if (error < least) least = error, best = rounded;
        }
        if (column < p.columns) store(p.out + place, best);
    }
}
