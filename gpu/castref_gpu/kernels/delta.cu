// Gated DeltaNet, for heads of KEY_DIM by VALUE_DIM and a convolution of TAPS. Prefill is decode's arithmetic too.
//
// A layer's state starts with each value head's matrix, in strips of columns. A block keeps one strip in its registers
// while its sequence's tokens pass through. The convolution's latest inputs follow, (TAPS, channels), in which a
// position has the row of its remainder.
#include "stage.cuh"

constexpr float DELTA_EPS = 1e-6f;  // as in castref_engine.features
// So many lanes share a column, each with every LANES-th quad of its rows.
constexpr int LANES = 8, QUADS = (KEY_DIM + 4 * LANES - 1) / (4 * LANES);
constexpr int COLUMNS = THREADS / LANES, STRIPS = (VALUE_DIM + COLUMNS - 1) / COLUMNS;
static_assert(COLUMNS <= 32 && 4 * LANES == 32, "a warp convolves a strip's values, or a quad of every lane, at once");

struct Delta {
    const Token* asked;  // (T,)
    INT length;          // the tokens of each sequence: 1 or T
    INT tile;            // those that the shared memory holds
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

// Where a token's inputs to the convolution lie. Those from before this pass are in the state.
struct Taps {
    const float* inputs[TAPS];

    INLINE Taps(const Delta& p, int first, int token, u32 first_position, const float* latest) {
#pragma unroll
        for (int tap = 0; tap < TAPS; tap++) {
            int own = token + tap + 1 - TAPS;
            inputs[tap] = own >= 0 ? p.qkv + i64(first + own) * p.qkv_stride
                                   : latest + (first_position + TAPS + own) % TAPS * p.channels();
        }
    }

    // A lane's every 32nd of `count` channels from `start`, and zeros after them.
    template <int COUNT> INLINE void convolve(const Delta& p, int start, int count, float (&values)[COUNT]) const {
#pragma unroll
        for (int k = 0; k < COUNT; k++) {
            int channel = start + min(32 * k + LANE, count - 1);
            values[k] = 0;
#pragma unroll
            for (int tap = 0; tap < TAPS; tap++)
                values[k] = fmaf(p.convolution[tap * p.channels() + channel], inputs[tap][channel], values[k]);
        }
#pragma unroll
        for (int k = 0; k < COUNT; k++) values[k] = 32 * k + LANE < count ? activate(SILU, values[k], 0) : 0;
    }

    // A warp gives a query or a key that length.
    INLINE void put_head(const Delta& p, int start, float length, Quad* out) const {
        float values[QUADS], squares = 0;
        convolve(p, start, KEY_DIM, values);
#pragma unroll
        for (int k = 0; k < QUADS; k++) squares = fmaf(values[k], values[k], squares);
        float scale = length / sqrtf(warp_reduce(squares, Sum()) + DELTA_EPS);
#pragma unroll
        for (int k = 0; k < QUADS; k++) ((float*)out)[32 * k + LANE] = values[k] * scale;
    }
};

// A warp fills in one of a token's three parts: its query, its key, or its values and gates.
INLINE void prepare(const Delta& p, const Taps& taps, int token, int head, int column, int part, Update& update) {
    int key_size = p.key_heads * KEY_DIM, start = part * key_size + head / (p.value_heads / p.key_heads) * KEY_DIM;
    if (part < 2) return taps.put_head(p, start, part ? 1 : 1 / sqrtf(KEY_DIM), part ? update.key : update.query);
    const float* gates = p.gates + token * p.gates_stride + head;
    float writing = gates[0], time = gates[p.value_heads] + p.time_bias[head], log_rate = p.log_rate[head], value[1];
    taps.convolve(p, 2 * key_size + head * VALUE_DIM + column, min(COLUMNS, VALUE_DIM - column), value);
    if (LANE < COLUMNS) update.value[LANE] = value[0];
    if (LANE) return;
    update.decay = expf(-expf(log_rate) * (fmaxf(time, 0) + log1pf(expf(-fabsf(time)))));
    update.writing = logistic(writing);
}

// A column of the state times a query or a key. All the column's lanes get it.
INLINE float recall(const Quad (&state)[QUADS], const Quad (&head)[QUADS]) {
    Quad sums = {};
#pragma unroll
    for (int i = 0; i < 4 * QUADS; i++)
        sums.of[i % 4] = fmaf(head[i / 4].of[i % 4], state[i / 4].of[i % 4], sums.of[i % 4]);
    float sum = sum_in_pairs<4>([&](int j) { return sums.of[j]; });
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    return sum;
}

// The state decays, and moves towards the token's value at its key. Returns this column's output.
INLINE float advance(Quad (&state)[QUADS], const Update& update) {
    Quad key[QUADS], query[QUADS];
#pragma unroll
    for (int k = 0; k < QUADS; k++)
        key[k] = update.key[k * LANES + LANE % LANES], query[k] = update.query[k * LANES + LANE % LANES];
    float decay = update.decay;
    float change = __fmul_rn(fmaf(-decay, recall(state, key), update.value[threadIdx.x / LANES]), update.writing);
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
    int head = index / STRIPS, first_column = index % STRIPS * COLUMNS, column = first_column + threadIdx.x / LANES;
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
        for (int i = WARP; i < 3 * count; i += WORKING_WARPS) {
            int token = start + i / 3;
            prepare(p, Taps(p, first, token, position, latest), first + token, head, first_column, i % 3,
                    updates[i / 3]);
        }
        __syncthreads();
        float* out = p.out + i64(first + start) * p.out_stride + head * VALUE_DIM + column;
#pragma unroll 2
        for (int token = 0; token < count; token++) {
            float mixed = advance(state, updates[token]);
            if (LANE % LANES == 0 && column < VALUE_DIM) out[token * p.out_stride] = mixed;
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
