// Products with graded matrices, whose format castref_engine/checkpoint/graded.py defines.
//
// The kernels work on jobs: a token, or in a mixture a token and an expert that it takes. An input-major product is
// `choose`, `add_rows` and `finish`. That with `up` is `activate_units`, `dot_rows` and `multiply_units`. For many
// tokens, `expand` and a GEMM take the place of the middle kernel. Operands are rounded to bf16 either way.
#include "common.cuh"

typedef unsigned char u8;

constexpr int DEPTHS = 3, BLOCK_COLUMNS = 64, BLOCK_WORDS = 4, LEVEL_COUNT = 1 + 4 + 16 + 64;
constexpr float PROBE_EPS = 1e-12f;
constexpr Count PLANES = UP_ROWS;  // the weights read, each times its depth. A graded model tallies no rows.

struct Graded {
    const u32* planes;           // (all_rows, DEPTHS, rotated / 16)
    INT all_rows;                // of all experts
    INT rows;                    // of one
    INT stride;                  // those, padded to whole groups, as in a buffer with a value for each
    INT columns;
    INT rotated;                 // the columns, padded to whole blocks
    INT part_size;               // of the Hadamard transform
    const float* hartley;        // (parts, parts)
    const float* levels;         // (LEVEL_COUNT,) those of each depth in turn, from 0
    const float* row_scales;     // (DEPTHS, all_rows) times the depth's unit, with 0 for an outlier row at full depth
    const float* column_scales;  // (experts, columns)
    const float* thresholds;     // (DEPTHS, all_rows)
    const float* probe;          // (d_model + 4,)
    INT outlier_count;
    const int* outlier_rows;     // (outlier_count,) among all rows
    const bf16* outliers;        // (outlier_count, columns)

    INLINE int words() const { return rotated / BLOCK_COLUMNS * BLOCK_WORDS; }  // of a row in one plane

    // NaN is above every threshold.
    INLINE int depth_of(float entry, int row, float scale) const {
        int depth = DEPTHS;
        for (int k = 0; k < DEPTHS; k++) depth -= fabsf(entry) <= thresholds[k * all_rows + row] * scale;
        return depth;
    }
};

struct Jobs {
    const int* chosen;     // (T, active) as `route` lists them; null if the layer is no mixture
    const float* weights;  // (T, stride) of the experts
    INT stride;
    INT active;
};

struct Job {
    i64 index;
    int token, expert;  // -1 where the token takes too few experts

    INLINE Job(const Jobs& jobs, int index)
        : index(index), token(index / jobs.active), expert(jobs.chosen ? jobs.chosen[index] : 0) {}
};

// The input of the attention block or the FFN, which the probes of its matrices read.
struct BlockInput {
    const float* residual;  // (T, stride)
    const float* normed;    // (T, stride)
    INT size;
    INT stride;
    double depth_scale;
    const Token* sink;  // see `is_sink`
};

// The factor on a token's thresholds of depth. The whole block calls this.
INLINE float threshold_scale(const BlockInput& x, const float* probe, int token) {
    if (is_sink(x.sink, token)) return 0;
    float dot = 0, squares = 0;
    FOR_THREADS(i, x.size) {
        float value = x.residual[token * x.stride + i];
        dot += x.normed[token * x.stride + i] * probe[i], squares += value * value;
    }
    dot = block_reduce(dot, Sum()), squares = block_reduce(squares, Sum());
    const float* extras = probe + x.size;
    float logarithm = dot + extras[0] * logf(squares / x.size + PROBE_EPS) + extras[1];
    return float(x.depth_scale) * expf(-fminf(fmaxf(logarithm, extras[2]), extras[3]) / 2);
}

struct Tally {
    u64* counts;       // (T, COUNTS)
    INT dense;         // 1 if `add_rows` and `dot_rows` read every plane
    INT counts_bytes;  // 0 if a GEMM reads the matrix, once for all tokens

    // The whole block calls this, with the sum of each thread's depths.
    INLINE void add_planes(const Graded& matrix, int token, int planes) const {
        planes = block_reduce(planes, Sum());
        if (threadIdx.x) return;
        atomicAdd(counts + token * COUNTS + PLANES, u64(planes) * matrix.columns);
        if (counts_bytes) atomicAdd(counts + BYTES, u64(dense ? DEPTHS * matrix.rows : planes) * 4 * matrix.words());
    }
};

// use(column, the rotated row's value there) for the first `count` columns. The row is value(column), and it passes
// through shared memory. The whole block calls this, and a column has the same thread as in FOR_THREADS.
template <class Value, class Use> INLINE void rotate(const Graded& matrix, int count, Value value, Use use) {
    float* row = (float*)shared_memory;
    FOR_THREADS(column, matrix.rotated) row[column] = value(column);
    __syncthreads();
    for (int span = 1; span < matrix.part_size; span *= 2) {
        FOR_THREADS(pair, matrix.rotated / 2) {
            int low = 2 * pair - (pair & (span - 1));
            float a = row[low], b = row[low + span];
            row[low] = a + b, row[low + span] = a - b;
        }
        __syncthreads();
    }
    int parts = matrix.rotated / matrix.part_size;
    FOR_THREADS(column, count) {
        const float *mix = matrix.hartley + column / matrix.part_size * parts, *own = row + column % matrix.part_size;
        float sum = 0;
        for (int part = 0; part < parts; part++) sum += mix[part] * own[part * matrix.part_size];
        use(column, sum);
    }
    __syncthreads();
}

// The whole block calls this.
INLINE const float* shared_levels(const Graded& matrix) {
    __shared__ float levels[LEVEL_COUNT];
    FOR_THREADS(i, LEVEL_COUNT) levels[i] = matrix.levels[i];
    __syncthreads();
    return levels;
}

// Sixteen weights of a row: the same word of each plane. Field k of its byte j is column `first_column(word, k) + j`.
struct Word {
    u32 planes[DEPTHS];

    INLINE Word(const Graded& matrix, int row, int word, int planes_read) {
#pragma unroll
        for (int k = 0; k < DEPTHS; k++)
            planes[k] = k < planes_read ? matrix.planes[(i64(row) * DEPTHS + k) * matrix.words() + word] : 0;
    }

    INLINE static int first_column(int word, int k) {
        return word / BLOCK_WORDS * BLOCK_COLUMNS + 16 * k + 4 * (word % BLOCK_WORDS);
    }

    INLINE float level(const float* levels, int depth, int k, int j) const {
        constexpr u32 FIELDS = 0x03030303;
        u32 codes = (planes[0] >> 2 * k & FIELDS) << 4 | (planes[1] >> 2 * (k ^ 1) & FIELDS) << 2;
        codes |= planes[2] >> 2 * k & FIELDS;
        int shallower = 0x15 >> 2 * (DEPTHS - depth);  // the levels before this depth's: 0, 1, 5 or 21
        return levels[shallower + ((codes >> 8 * j & 63) >> 2 * (DEPTHS - depth))];
    }
};

struct alignas(8) Four {
    bf16 of[4];
};

struct Choose {
    Graded matrix;
    Jobs jobs;
    BlockInput block;
    Tally tally;
    const float* x;                // (T, stride), or (jobs, stride) if it is of units
    INT of_units;                  // 1 for `down`, whose inputs and their site's thresholds are each expert's own
    const float* site_thresholds;  // or null
    float* entries;                // (jobs, stride): x after the site
    u8* depths;                    // (jobs, stride)
    bf16* factors;                 // (jobs, DEPTHS, stride): an entry times its row's scale at its depth, and else 0
    Trace trace;
    Trace depth_trace;
};

// One job a block.
KERNEL(1024, 1) choose(Choose p) {
    release_next();
    await_previous();
    const Graded& matrix = p.matrix;
    Job job(p.jobs, blockIdx.x);
    if (job.expert < 0) return;
    float scale = threshold_scale(p.block, matrix.probe, job.token);
    bool sparsifies = p.site_thresholds && !is_sink(p.block.sink, job.token);
    const float* x = p.x + (p.of_units ? job.index : i64(job.token)) * matrix.stride;
    int first = job.expert * matrix.rows, first_input = p.of_units ? first : 0, planes = 0, unread = 0;
    FOR_THREADS(i, matrix.rows) {
        float entry = sparsifies ? sparsified(x[i], p.site_thresholds[first_input + i]) : x[i];
        int depth = matrix.depth_of(entry, first + i, scale);
        for (int k = 0; k < DEPTHS; k++) {
            float factor = k + 1 == depth ? entry * matrix.row_scales[k * matrix.all_rows + first + i] : 0;
            store(p.factors + (job.index * DEPTHS + k) * matrix.stride + i, factor);
        }
        p.entries[job.index * matrix.stride + i] = entry, p.depths[job.index * matrix.stride + i] = depth;
        p.trace.record(job.token, first_input + i, entry), p.depth_trace.record(job.token, first + i, depth);
        planes += depth, unread += depth == 0;
    }
    unread = block_reduce(unread, Sum());
    if (threadIdx.x == 0) atomicAdd(p.tally.counts + job.token * COUNTS + SPARED, u64(unread) * matrix.columns);
    p.tally.add_planes(matrix, job.token, planes);
}

struct AddRows {
    Graded matrix;
    Jobs jobs;
    const u8* depths;     // (jobs, stride)
    const bf16* factors;  // (jobs, DEPTHS, stride)
    INT dense;
    INT splits;
    INT split_rows;
    float* sums;  // (jobs, splits, rotated)
};

// A block has one job, one split of the rows and one block of columns. Each row goes to four of its threads.
KERNEL(256, 4) add_rows(AddRows p) {
    release_next();
    await_previous();
    const Graded& matrix = p.matrix;
    int across = matrix.rotated / BLOCK_COLUMNS, split = blockIdx.x / across % p.splits, block = blockIdx.x % across;
    Job job(p.jobs, blockIdx.x / across / p.splits);
    if (job.expert < 0) return;
    const float* levels = shared_levels(matrix);
    int group = threadIdx.x / BLOCK_WORDS, groups = THREADS / BLOCK_WORDS, word = threadIdx.x % BLOCK_WORDS;
    int stop = min((split + 1) * p.split_rows, matrix.rows);
    float sums[16] = {};
    for (int i = split * p.split_rows + group; i < stop; i += groups) {
        int depth = p.depths[job.index * matrix.stride + i], read = p.dense ? DEPTHS : depth;
        if (!read) continue;
        float factor = to_float(p.factors[(job.index * DEPTHS + max(depth - 1, 0)) * matrix.stride + i]);
        Word weights(matrix, job.expert * matrix.rows + i, block * BLOCK_WORDS + word, read);
#pragma unroll
        for (int c = 0; c < 16; c++) sums[c] += factor * weights.level(levels, depth, c / 4, c % 4);
    }
    float* by_group = (float*)shared_memory;  // (groups, BLOCK_COLUMNS)
#pragma unroll
    for (int c = 0; c < 16; c++) by_group[group * BLOCK_COLUMNS + Word::first_column(word, c / 4) + c % 4] = sums[c];
    __syncthreads();
    FOR_THREADS(column, BLOCK_COLUMNS) {
        float sum = 0;
        for (int other = 0; other < groups; other++) sum += by_group[other * BLOCK_COLUMNS + column];
        p.sums[(job.index * p.splits + split) * matrix.rotated + block * BLOCK_COLUMNS + column] = sum;
    }
}

struct Finish {
    Graded matrix;
    Jobs jobs;
    const float* sums;  // (jobs, splits, rotated)
    INT splits;
    const float* entries;   // (jobs, stride)
    const u8* depths;       // (jobs, stride)
    INT block_jobs;         // that add up to a row of the output
    const float* bias;      // (columns,) or null
    const float* residual;  // like `out`, or null
    float* out;             // (blocks, out_stride)
    i64 out_stride;
};

// Undoes the rotation and the column scales, and adds the outlier rows that are read. One row of the output a block.
KERNEL(1024, 1) finish(Finish p) {
    release_next();
    await_previous();
    const Graded& matrix = p.matrix;
    i64 start = blockIdx.x * p.out_stride;
    FOR_THREADS(column, matrix.columns)
        p.out[start + column] = (p.residual ? p.residual[start + column] : 0) + (p.bias ? p.bias[column] : 0);
    for (int own = 0; own < p.block_jobs; own++) {
        Job job(p.jobs, blockIdx.x * p.block_jobs + own);
        if (job.expert < 0) continue;
        const float* sums = p.sums + job.index * p.splits * matrix.rotated;
        auto total = [&](int column) {
            float sum = 0;
            for (int split = 0; split < p.splits; split++) sum += sums[split * matrix.rotated + column];
            return sum;
        };
        rotate(matrix, matrix.columns, total, [&](int column, float value) {
            value *= matrix.column_scales[job.expert * matrix.columns + column];
            for (int k = 0; k < matrix.outlier_count; k++) {
                int i = matrix.outlier_rows[k] - job.expert * matrix.rows;
                if (i < 0 || i >= matrix.rows || p.depths[job.index * matrix.stride + i] != DEPTHS) continue;
                value += p.entries[job.index * matrix.stride + i] * to_float(matrix.outliers[k * matrix.columns + column]);
            }
            p.out[start + column] += value;
        });
    }
}

struct ActivateUnits {
    Graded matrix;  // `up`. A two-matrix layer gives `down`, for its sizes.
    INT gated;
    Jobs jobs;
    BlockInput block;
    Tally tally;
    float* gates;             // (jobs, stride); they become the activations
    const float* gate_input;  // (T, block.stride) for LoPA's G x, or null
    const float* gate_bias;   // (d_ff,) or null
    INT activation;
    const float* threshold;             // (d_ff,)
    const float* activation_threshold;  // (d_ff,) site G
    u8* depths;                         // (jobs, stride) in `up`
    bf16* rotated;                      // (jobs, rotated) its input
    Trace trace;
    Trace depth_trace;
    Trace rotated_trace;
};

// One job a block.
KERNEL(1024, 1) activate_units(ActivateUnits p) {
    release_next();
    await_previous();
    const Graded& matrix = p.matrix;
    Job job(p.jobs, blockIdx.x);
    if (job.expert < 0) return;
    float scale = threshold_scale(p.block, matrix.probe, job.token);
    bool sparsifies = !is_sink(p.block.sink, job.token);
    int first = job.expert * matrix.rows, planes = 0, dead = 0;
    FOR_THREADS(i, matrix.rows) {
        float value = p.gates[job.index * matrix.stride + i];
        if (p.gate_input) value += p.gate_input[job.token * p.block.stride + i % p.block.size];
        value = activate(p.activation, value + (p.gate_bias ? p.gate_bias[first + i] : 0), p.threshold[first + i]);
        if (sparsifies) value = sparsified(value, p.activation_threshold[first + i]);
        int depth = p.gated ? matrix.depth_of(value, first + i, scale) : int(value != 0);
        p.gates[job.index * matrix.stride + i] = value, p.depths[job.index * matrix.stride + i] = depth;
        p.trace.record(job.token, first + i, value), p.depth_trace.record(job.token, first + i, depth);
        planes += depth, dead += depth == 0;
    }
    dead = block_reduce(dead, Sum());
    if (threadIdx.x == 0) {
        u64* counts = p.tally.counts + job.token * COUNTS;
        atomicAdd(counts + DEAD, u64(dead));
        atomicAdd(counts + SPARED, u64(-i64(dead) * matrix.columns));  // `down` counts these rows among its own zeros
    }
    if (!p.gated) return;
    p.tally.add_planes(matrix, job.token, planes);
    const float *x = p.block.normed + job.token * p.block.stride;
    const float* scales = matrix.column_scales + job.expert * matrix.columns;
    auto scaled = [&](int column) { return column < matrix.columns ? x[column] * scales[column] : 0.0f; };
    rotate(matrix, matrix.rotated, scaled, [&](int column, float value) {
        store(p.rotated + job.index * matrix.rotated + column, value);
        p.rotated_trace.record(job.token, job.expert * matrix.rotated + column, value);
    });
}

struct DotRows {
    Graded matrix;
    Jobs jobs;
    const u8* depths;  // (jobs, stride)
    const bf16* x;     // (jobs, rotated)
    INT dense;
    INT job_blocks;
    float* dots;  // (jobs, stride)
};

// The warps of a job's blocks take its rows in turn.
KERNEL(256, 4) dot_rows(DotRows p) {
    release_next();
    await_previous();
    const Graded& matrix = p.matrix;
    Job job(p.jobs, blockIdx.x / p.job_blocks);
    if (job.expert < 0) return;
    const float* levels = shared_levels(matrix);
    for (int i = blockIdx.x % p.job_blocks * WARPS + WARP; i < matrix.rows; i += p.job_blocks * WARPS) {
        int depth = p.depths[job.index * matrix.stride + i], read = p.dense ? DEPTHS : depth;
        if (!read) continue;
        float sum = 0;
        for (int word = LANE; word < matrix.words(); word += 32) {
            Word weights(matrix, job.expert * matrix.rows + i, word, read);
#pragma unroll
            for (int k = 0; k < 4; k++) {
                Four x = *(const Four*)(p.x + job.index * matrix.rotated + Word::first_column(word, k));
#pragma unroll
                for (int j = 0; j < 4; j++) sum += to_float(x.of[j]) * weights.level(levels, depth, k, j);
            }
        }
        sum = warp_reduce(sum, Sum());
        if (LANE == 0) p.dots[job.index * matrix.stride + i] = sum;
    }
}

struct MultiplyUnits {
    Graded matrix;  // `up`
    Jobs jobs;
    const u8* depths;   // (jobs, stride)
    const float* dots;  // (jobs, DEPTHS, stride) from a GEMM, or (jobs, stride)
    INT by_depth;       // 1 for the former
    const float* bias;  // (d_ff,) or null
    INT up_activation;
    float* activations;  // (jobs, stride); they become the inputs of `down`
};

// One job a block.
KERNEL(1024, 1) multiply_units(MultiplyUnits p) {
    release_next();
    await_previous();
    const Graded& matrix = p.matrix;
    Job job(p.jobs, blockIdx.x);
    if (job.expert < 0) return;
    float weight = p.jobs.chosen ? p.jobs.weights[job.token * p.jobs.stride + job.expert] : 1;
    FOR_THREADS(i, matrix.rows) {
        float product = 0, *place = p.activations + job.index * matrix.stride + i;
        if (int depth = p.depths[job.index * matrix.stride + i]) {
            int row = job.expert * matrix.rows + i;
            float dot = p.dots[(p.by_depth ? job.index * DEPTHS + depth - 1 : job.index) * matrix.stride + i];
            float up = dot * matrix.row_scales[(depth - 1) * matrix.all_rows + row] + (p.bias ? p.bias[row] : 0);
            product = *place * weight * activate(p.up_activation, up, 0);
        }
        *place = product;
    }
}

struct Expand {
    Graded matrix;  // of no mixture
    bf16* out;      // (DEPTHS, stride, rotated) its levels, which bf16 holds exactly; zeros in the rows of padding
};

KERNEL(512, 2) expand(Expand p) {
    const Graded& matrix = p.matrix;
    const float* levels = shared_levels(matrix);
    FOR_WARPS(row, matrix.stride) {
        bool inside = row < matrix.rows;
        for (int word = LANE; word < matrix.words(); word += 32) {
            Word weights(matrix, row, word, inside ? DEPTHS : 0);
#pragma unroll
            for (int depth = 1; depth <= DEPTHS; depth++) {
                bf16* out = p.out + (i64(depth - 1) * matrix.stride + row) * matrix.rotated;
#pragma unroll
                for (int k = 0; k < 4; k++) {
                    Four four;
#pragma unroll
                    for (int j = 0; j < 4; j++)
                        four.of[j] = inside ? __float_as_uint(weights.level(levels, depth, k, j)) >> 16 : 0;
                    *(Four*)(out + Word::first_column(word, k)) = four;
                }
            }
        }
    }
}
