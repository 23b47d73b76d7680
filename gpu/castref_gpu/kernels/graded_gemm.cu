// Graded products for many tokens. `expand` writes a matrix's levels at every depth for a GEMM, whose other operand
// is masked by depth and rounded to bf16. An input-major product is `choose`, the GEMM and `finish`. That with `up` is
// `activate_units`, the GEMM and `multiply_units`. Those four have a block for each token, and take no mixture.
#include "depths.cuh"

// The whole block calls this, with the sum of each thread's depths.
INLINE void tally_planes(u64* counts, const Graded& matrix, int planes) {
    planes = block_reduce(planes, Sum());
    if (threadIdx.x == 0) atomicAdd(counts + blockIdx.x * COUNTS + PLANES, u64(planes) * matrix.columns);
}

struct Choose {
    Graded matrix;
    BlockInput block;
    const float* x;           // (T, stride), or null for the block's input after its norm
    INT stride;               // the matrix's rows, padded to whole groups
    const float* thresholds;  // of the site, or null
    float* entries;           // (T, stride): x after the site
    u8* depths;               // (T, stride)
    bf16* factors;            // (T, DEPTHS, stride): an entry times its row's scale at its depth, and otherwise 0
    u64* counts;              // (T, COUNTS)
    Trace trace;
    Trace depth_trace;
};

KERNEL(THREADS, 1) choose(Choose p) {
    __shared__ float4 memory[Probed::BYTES / 16];
    const Graded& matrix = p.matrix;
    int token = blockIdx.x, planes = 0, unread = 0;
    Probed probed(p.block, token, {matrix.probe, nullptr}, nullptr, p.block.size, memory, Stage{},
                  [](int, const Quad&) {});
    float norm = probed.norm(), scale = probed.scale(0);
    bool sparsifies = p.thresholds && !probed.whole;
    i64 start = i64(token) * p.stride;
    FOR_THREADS(i, matrix.rows) {
        float entry = p.x ? p.x[start + i] : p.block.values[start + i] * norm * (p.block.gain ? p.block.gain[i] : 1);
        if (sparsifies) entry = sparsified(entry, p.thresholds[i]);
        GradedRow row(matrix, i);
        int depth = row.depth(entry, scale);
        for (int k = 0; k < DEPTHS; k++)
            store(p.factors + DEPTHS * start + k * p.stride + i, k + 1 == depth ? entry * row.scale(depth) : 0);
        p.entries[start + i] = entry, p.depths[start + i] = depth;
        p.trace.record(token, i, entry), p.depth_trace.record(token, i, depth);
        planes += depth, unread += depth == 0;
    }
    unread = block_reduce(unread, Sum());
    if (threadIdx.x == 0) atomicAdd(p.counts + token * COUNTS + SPARED, u64(unread) * matrix.columns);
    tally_planes(p.counts, matrix, planes);
}

// use(column, the rotated row's value there), once a spread row at the start of shared memory has been filled.
template <class Use> INLINE void rotate(const Rotation& rotation, Use use) {
    float *row = (float*)shared_memory, *table = row + spread(rotation.size);
    fill_hartley(table, rotation.odd);
    sync_workers();
    hadamard<false>(row, rotation.size, rotation.part());
    FOR_THREADS(pair, rotation.size / 2) {
        Floats<2> values = rotation.across<2>(row, table, 2 * pair);
        for (int k = 0; k < 2; k++) use(2 * pair + k, values.of[k] * rotation.gain());
    }
}

struct Finish {
    Graded matrix;
    const float* sums;     // (T, matrix.rotation.size)
    const float* entries;  // (T, stride)
    const u8* depths;      // (T, stride)
    INT stride;
    const float* bias;      // (columns,) or null
    const float* residual;  // like `out`, or null
    float* out;             // (T, out_stride)
    i64 out_stride;
};

// Undoes the rotation and the column scales, and adds the outlier rows that are read.
KERNEL(THREADS, 1) finish(Finish p) {
    const Graded& matrix = p.matrix;
    i64 token = blockIdx.x;
    FOR_THREADS(quad, matrix.rotation.size / 4)
        put_spread((float*)shared_memory, 4 * quad, ((const Quad*)(p.sums + token * matrix.rotation.size))[quad]);
    rotate(matrix.rotation, [&](int column, float value) {
        if (column >= matrix.columns) return;
        value = value * matrix.column_scales[column] + (p.bias ? p.bias[column] : 0);
        for (int k = 0; k < matrix.outlier_count; k++)
            if (i64 place = token * p.stride + matrix.outlier_rows[k]; p.depths[place] == DEPTHS)
                value += p.entries[place] * to_float(matrix.outliers[k * matrix.columns + column]);
        p.out[token * p.out_stride + column] = value + (p.residual ? p.residual[token * p.out_stride + column] : 0);
    });
}

struct ActivateUnits {
    Graded matrix;  // `up`. A two-matrix layer gives `down`, for its sizes.
    INT gated;
    BlockInput block;
    float* gates;  // (T, stride); they become the activations
    INT stride;
    const float* gate_input;  // (T, block.stride) for LoPA's G x, or null
    const float* gate_bias;   // (d_ff,) or null
    INT activation;
    const float* threshold;             // (d_ff,)
    const float* activation_threshold;  // (d_ff,) site G
    u8* depths;                         // (T, stride) in `up`
    bf16* rotated;                      // (T, matrix.rotation.size) its input
    u64* counts;                        // (T, COUNTS)
    Trace trace;
    Trace depth_trace;
    Trace rotated_trace;
};

KERNEL(THREADS, 1) activate_units(ActivateUnits p) {
    __shared__ float4 memory[Probed::BYTES / 16];
    const Graded& matrix = p.matrix;
    int token = blockIdx.x, planes = 0, dead = 0;
    Probed probed(p.block, token, {matrix.probe, nullptr}, matrix.column_scales, matrix.rotation.size, memory, Stage{},
                  [&](int column, const Quad& values) { put_spread((float*)shared_memory, column, values); });
    float norm = probed.norm(), scale = probed.scale(0);
    bool sparsifies = !probed.whole;
    i64 start = i64(token) * p.stride;
    FOR_THREADS(i, matrix.rows) {
        float value = p.gates[start + i];
        if (p.gate_input) value += p.gate_input[token * p.block.stride + i % p.block.size];
        value = activate(p.activation, value + (p.gate_bias ? p.gate_bias[i] : 0), p.threshold[i]);
        if (sparsifies) value = sparsified(value, p.activation_threshold[i]);
        int depth = p.gated ? GradedRow(matrix, i).depth(value, scale) : int(value != 0);
        p.gates[start + i] = value, p.depths[start + i] = depth;
        p.trace.record(token, i, value), p.depth_trace.record(token, i, depth);
        planes += depth, dead += depth == 0;
    }
    dead = block_reduce(dead, Sum());
    if (threadIdx.x == 0) {
        u64* counts = p.counts + token * COUNTS;
        atomicAdd(counts + DEAD, u64(dead));
        atomicAdd(counts + SPARED, u64(-i64(dead) * matrix.columns));  // `down` counts these rows among its own zeros
    }
    if (!p.gated) return;
    tally_planes(p.counts, matrix, planes);
    rotate(matrix.rotation, [&](int column, float value) {
        store(p.rotated + i64(token) * matrix.rotation.size + column, value * norm);
        p.rotated_trace.record(token, column, value * norm);
    });
}

struct MultiplyUnits {
    Graded matrix;      // `up`
    const u8* depths;   // (T, stride)
    const float* dots;  // (T, DEPTHS, stride)
    INT stride;
    const float* bias;  // (d_ff,) or null
    INT up_activation;
    float* activations;  // (T, stride); they become the inputs of `down`
};

KERNEL(THREADS, 1) multiply_units(MultiplyUnits p) {
    i64 start = i64(blockIdx.x) * p.stride;
    FOR_THREADS(i, p.matrix.rows) {
        float product = 0;
        if (int depth = p.depths[start + i]) {
            float up = p.dots[DEPTHS * start + (depth - 1) * p.stride + i] * GradedRow(p.matrix, i).scale(depth);
            product = p.activations[start + i] * activate(p.up_activation, up + (p.bias ? p.bias[i] : 0), 0);
        }
        p.activations[start + i] = product;
    }
}

struct Expand {
    Graded matrix;
    INT stride;
    bf16* out;  // (DEPTHS, stride, matrix.rotation.size) its levels, which bf16 holds exactly; zeros in further rows
};

// A word has four runs of four columns, which lie 16 apart.
template <int DEPTH> INLINE void write_levels(const u32* words, bool inside, bf16* out) {
    struct alignas(8) Run {
        bf16 of[4];
    } runs[4];
    u32 sets[2][4];
    decode_levels<DEPTH>(words, sets);
#pragma unroll
    for (int i = 0; i < 16; i++) {
        auto byte = [&](int set) { return int((signed char)(sets[set][i / 4] >> i % 4 * 8)); };
        int column = column_in_piece(i / 4, i % 4), level = byte(0) + (DEPTH == 2 ? byte(1) : 0);
        runs[column / 16].of[column % 16] = inside ? __float_as_uint(float(level)) >> 16 : 0;
    }
#pragma unroll
    for (int k = 0; k < 4; k++) *(Run*)(out + 16 * k) = runs[k];
}

KERNEL(THREADS, 1) expand(Expand p) {
    const Graded& matrix = p.matrix;
    i64 apart = i64(p.stride) * matrix.rotation.size;
    FOR_WARPS(row, p.stride) {
        bool inside = row < matrix.rows;
        for (int word = LANE; word < 4 * matrix.pieces(); word += 32) {
            u32 words[DEPTHS];
#pragma unroll
            for (int k = 0; k < DEPTHS; k++)
                words[k] = inside ? ((const u32*)matrix.planes.at(row, k, word / 4))[word % 4] : 0;
            bf16* out = p.out + i64(row) * matrix.rotation.size + word / 4 * PIECE_COLUMNS + word % 4 * 4;
            write_levels<1>(words, inside, out), write_levels<2>(words, inside, out + apart);
            write_levels<3>(words, inside, out + 2 * apart);
        }
    }
}
