// Gated DeltaNet, for heads of KEY_DIM by VALUE_DIM and a convolution of TAPS. Prefill is decode's arithmetic too.
//
// A layer's state starts with each value head's matrix, in strips of columns. A block keeps one strip in its registers
// while its sequence's tokens pass through. The convolution's latest inputs follow, (TAPS, channels), in which a
// position has the row of its remainder.
#include "stage.cuh"

constexpr float DELTA_EPS = 1e-6f;  // as in castref_engine.features
// So many lanes share a column, each with every LANES-th quad of its rows. Neighbouring lanes have the same rows, which
// halves their reads of shared memory.
constexpr int LANES = 8, QUADS = (KEY_DIM + 4 * LANES - 1) / (4 * LANES);
constexpr int WARP_COLUMNS = 32 / LANES, COLUMNS = THREADS / LANES, STRIPS = (VALUE_DIM + COLUMNS - 1) / COLUMNS;
static_assert(COLUMNS <= 32 && 4 * LANES == 32, "a warp convolves a strip's values, or a quad of every lane, at once");

INLINE int own_column() { return WARP * WARP_COLUMNS + LANE % WARP_COLUMNS; }
INLINE int own_quad(int k) { return k * LANES + LANE / WARP_COLUMNS; }

struct Delta {
    const Token* asked;  // (T,)
    INT length;          // the tokens of each sequence: 1 or T
    INT tile;            // those that the shared memory holds: a multiple of RUN
    const float* qkv;    // (T, qkv_stride): queries, keys and values, and then the output's gates
    INT qkv_stride;
    const float* gates;  // (T, gates_stride): each head's writing, and then its decay
    INT gates_stride;
    float* out;  // (T, out_stride)
    INT out_stride;
    i64 layer_offset;          // floats from a state's start to this layer
    const float* convolution;  // (TAPS, channels), the oldest first
    const float* log_rate;     // (value_heads,)
    const float* time_bias;    // (value_heads,)
    const float* gain;         // (VALUE_DIM,)
    double eps;
    INT key_heads;
    INT value_heads;

    INLINE int channels() const { return 2 * key_heads * KEY_DIM + value_heads * VALUE_DIM; }
    INLINE Quad* strip(int token, int index) const {
        return (Quad*)(asked[token].state + layer_offset) + index * QUADS * THREADS;
    }
    INLINE float* latest_inputs(int token) const { return (float*)strip(token, value_heads * STRIPS); }
};

// What a token brings to a strip, padded with zeros.
struct alignas(16) Update {
    Quad query[QUADS * LANES], key[QUADS * LANES];
    float value[COLUMNS];
    float decay, writing;
};

// RUN tokens that follow each other, which a warp convolves together. The sequence's last stands in for any beyond it.
struct Run {
    static constexpr int INPUTS = RUN + TAPS - 1;
    const Delta& p;
    const float* inputs[INPUTS];  // those from before this pass are in the state
    const float* gates;           // of this lane's token
    Update* updates;

    // `first` is the sequence's first token in the pass, and `start` counts from it.
    INLINE Run(const Delta& p, int first, int start, u32 first_position, const float* latest, Update* updates)
        : p(p), gates(p.gates + (first + min(start + LANE % RUN, p.length - 1)) * p.gates_stride), updates(updates) {
#pragma unroll
        for (int i = 0; i < INPUTS; i++) {
            int own = min(start + i + 1 - TAPS, p.length - 1);
            inputs[i] = own >= 0 ? p.qkv + i64(first + own) * p.qkv_stride
                                 : latest + (first_position + TAPS + own) % TAPS * p.channels();
        }
    }

    // A lane's every 32nd of `count` channels from `start`, and zeros after them.
    template <int COUNT> INLINE void convolve(int start, int count, float (&values)[RUN][COUNT]) const {
        float weights[COUNT][TAPS], loaded[COUNT][INPUTS];
#pragma unroll
        for (int k = 0; k < COUNT; k++) {
            int channel = start + min(32 * k + LANE, count - 1);
#pragma unroll
            for (int tap = 0; tap < TAPS; tap++) weights[k][tap] = p.convolution[tap * p.channels() + channel];
#pragma unroll
            for (int i = 0; i < INPUTS; i++) loaded[k][i] = inputs[i][channel];
        }
        keep_loads_together();
#pragma unroll
        for (int i = 0; i < RUN * COUNT; i++) {
            int token = i / COUNT, k = i % COUNT;
            float sum = 0;
#pragma unroll
            for (int tap = 0; tap < TAPS; tap++) sum = fmaf(weights[k][tap], loaded[k][token + tap], sum);
            values[token][k] = 32 * k + LANE < count ? activate(SILU, sum, 0) : 0;
        }
    }

    // A key gets a length of 1, and a query of one over the root of its size.
    INLINE void put_heads(int head, bool keys) const {
        float values[RUN][QUADS];
        convolve((keys * p.key_heads + head / (p.value_heads / p.key_heads)) * KEY_DIM, KEY_DIM, values);
#pragma unroll
        for (int token = 0; token < RUN; token++) {
            float squares = 0, *out = (float*)(keys ? updates[token].key : updates[token].query);
#pragma unroll
            for (int k = 0; k < QUADS; k++) squares = fmaf(values[token][k], values[token][k], squares);
            float scale = rsqrtf((warp_reduce(squares, Sum()) + DELTA_EPS) * (keys ? 1 : KEY_DIM));
#pragma unroll
            for (int k = 0; k < QUADS; k++) out[32 * k + LANE] = values[token][k] * scale;
        }
    }

    INLINE void put_values_and_gates(int head, int column) const {
        float writing = gates[head], time = gates[p.value_heads + head], time_bias = p.time_bias[head];
        float log_rate = p.log_rate[head], values[RUN][1];
        convolve(2 * p.key_heads * KEY_DIM + head * VALUE_DIM + column, min(COLUMNS, VALUE_DIM - column), values);
#pragma unroll
        for (int token = 0; token < RUN; token++)
            if (LANE < COLUMNS) updates[token].value[LANE] = values[token][0];
        if (LANE >= RUN) return;
        time += time_bias;
        updates[LANE].decay = expf(-expf(log_rate) * (fmaxf(time, 0) + log1pf(expf(-fabsf(time)))));
        updates[LANE].writing = logistic(writing);
    }
};

// A column of the state times a query or a key. All the column's lanes get it.
INLINE float recall(const Quad (&state)[QUADS], const Quad (&head)[QUADS]) {
    Quad sums = {};
#pragma unroll
    for (int i = 0; i < 4 * QUADS; i++)
        sums.of[i % 4] = fmaf(head[i / 4].of[i % 4], state[i / 4].of[i % 4], sums.of[i % 4]);
    float sum = sum_in_pairs<4>([&](int j) { return sums.of[j]; });
#pragma unroll
    for (int distance = WARP_COLUMNS; distance < 32; distance *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    return sum;
}

// The state decays, and moves towards the token's value at its key. Returns this column's output.
INLINE float advance(Quad (&state)[QUADS], const Update& update) {
    Quad key[QUADS], query[QUADS];
#pragma unroll
    for (int k = 0; k < QUADS; k++) key[k] = update.key[own_quad(k)], query[k] = update.query[own_quad(k)];
    float decay = update.decay;
    float change = __fmul_rn(fmaf(-decay, recall(state, key), update.value[own_column()]), update.writing);
#pragma unroll
    for (int i = 0; i < 4 * QUADS; i++) {
        float& entry = state[i / 4].of[i % 4];
        entry = fmaf(key[i / 4].of[i % 4], change, __fmul_rn(entry, decay));
    }
    return recall(state, query);
}

// The convolution and the recurrence. A block takes one strip of one sequence.
KERNEL(THREADS, 2) recur(Delta p) {
    release_next();
    int index = blockIdx.x % (p.value_heads * STRIPS), first = blockIdx.x / (p.value_heads * STRIPS) * p.length;
    int head = index / STRIPS, first_column = index % STRIPS * COLUMNS, column = first_column + own_column();
    // `begin` has ended, so the tokens and their states can be read while the launches before this still run.
    Quad *stored = p.strip(first, index) + threadIdx.x, state[QUADS];
    const float* latest = p.latest_inputs(first);
    u32 position = p.asked[first].position;
#pragma unroll
    for (int k = 0; k < QUADS; k++) state[k] = stored[k * THREADS];
    await_previous();

    Update* updates = (Update*)shared_memory;
#pragma unroll 1
    for (int start = 0; start < p.length; start += p.tile) {
        int count = min(p.tile, p.length - start);
#pragma unroll 1
        for (int i = WARP; i / 3 * RUN < count; i += WORKING_WARPS) {
            Run run(p, first, start + i / 3 * RUN, position, latest, updates + i / 3 * RUN);
            if (i % 3 < 2) run.put_heads(head, i % 3);
            else run.put_values_and_gates(head, first_column);
        }
        __syncthreads();
        float* out = p.out + i64(first + start) * p.out_stride + head * VALUE_DIM + column;
#pragma unroll 4
        for (int token = 0; token < count; token++) {
            float mixed = advance(state, updates[token]);
            if (LANE < WARP_COLUMNS && column < VALUE_DIM) out[token * p.out_stride] = mixed;
        }
        __syncthreads();
    }
#pragma unroll
    for (int k = 0; k < QUADS; k++) stored[k * THREADS] = state[k];
}

// A block gives one head of one token its norm and its gates. The blocks of a sequence's last tokens also keep their
// inputs, which several blocks of `recur` were reading.
KERNEL(THREADS, 4) finish(Delta p) {
    constexpr int OWN = (VALUE_DIM + THREADS - 1) / THREADS;
    release_next();
    int token = blockIdx.x / p.value_heads, head = blockIdx.x % p.value_heads, channels = p.channels();
    float* kept = p.latest_inputs(token) + u32(p.asked[token].position) % TAPS * channels;
    float* out = p.out + i64(token) * p.out_stride + head * VALUE_DIM;
    const float* qkv = p.qkv + i64(token) * p.qkv_stride;
    await_previous();

    float mixed[OWN] = {}, gates[OWN] = {}, gains[OWN] = {}, squares = 0;
#pragma unroll
    for (int k = 0, i = threadIdx.x; k < OWN; k++, i += THREADS)
        if (i < VALUE_DIM) mixed[k] = out[i], gates[k] = qkv[channels + head * VALUE_DIM + i], gains[k] = p.gain[i];
    if (token % p.length + TAPS >= p.length)
        for (int i = head * THREADS + threadIdx.x; i < channels; i += p.value_heads * THREADS) kept[i] = qkv[i];
#pragma unroll
    for (int k = 0; k < OWN; k++) squares = fmaf(mixed[k], mixed[k], squares);
    float scale = 1 / sqrtf(block_reduce(squares, Sum()) / VALUE_DIM + float(p.eps));
#pragma unroll
    for (int k = 0, i = threadIdx.x; k < OWN; k++, i += THREADS)
        if (i < VALUE_DIM) out[i] = mixed[k] * scale * gains[k] * activate(SILU, gates[k], 0);
}
