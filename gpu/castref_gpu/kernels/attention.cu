// Rotary embeddings, the write to the KV cache, and attention. BITS is the cache's: 32 or 16.
// A block takes one query head of one token over a run of pages. For each layer and KV head, a page holds the keys
// and then the values, both (PAGE, WIDTH), where WIDTH is head_dim rounded up to 8.
#include "formats.cuh"

constexpr int PAGE = 128;
typedef Packet<4> Vector;
#if BITS == 32
typedef float Element;
#else
typedef bf16 Element;
#endif

struct Attention {
    const Token* tokens;      // (T,)
    const float* qkv;         // (T, qkv_stride)
    i64 qkv_stride;
    const float* rotations;   // (T, head_dim): cosines, then sines
    float* out;               // (T, out_stride)
    i64 out_stride;
    float* partials;          // (T, heads, splits, WIDTH + 2): mixed values, their largest score, their weights' sum
    u32* arrived;             // (T, heads) splits that are done
    i64 n_heads;
    i64 n_kv_heads;
    i64 head_dim;
    i64 layer_offset;         // bytes from a page's start to this layer
    i64 window;               // the positions that a token sees, its own among them
    const float* query_gain;  // (head_dim,) of the heads' RMSNorm, or null
    const float* key_gain;    // (head_dim,) or null
    double eps;
    double query_scale;
    double cap;               // a soft cap on the scores, or 0
    i64 splits;               // the most that share a head; more than one only in a step
    i64 launched_splits;      // the grid has only so many, if no token needs more
    i64 write;                // whether to store keys and values
    i64 attend;               // several tokens write and attend in separate launches, since they read each other's keys
};

// A query or key head, after its norm if it has one. Every warp finds the scale, which saves a barrier.
struct Head {
    const float *values, *gain;
    int half;
    float scale = 1;

    INLINE Head(const float* values, const float* gain, int size, float eps)
        : values(values), gain(gain), half(size / 2) {
        if (!gain) return;
        float squares = 0;
        for (int i = LANE; i < size; i += 32) squares += values[i] * values[i];
        scale = 1 / sqrtf(warp_reduce(squares, Sum()) / size + eps);
    }
    INLINE float at(int i) const { return gain ? values[i] * scale * gain[i] : values[i]; }
    INLINE float rotated(const float* rotation, int i) const {
        int pair = i < half ? i : i - half;
        return at(i) * rotation[pair] + (i < half ? -at(i + half) : at(pair)) * rotation[half + pair];
    }
};

// A group of lanes shares a position, each with OWN vectors of its key and of its value.
constexpr int VECTORS = WIDTH / Vector::VALUES, HALF_PAGE_BYTES = PAGE * VECTORS * 16;
constexpr int GROUP = VECTORS > 16 ? 32 : VECTORS > 8 ? 16 : VECTORS > 4 ? 8 : VECTORS > 2 ? 4 : VECTORS;
constexpr int OWN = (VECTORS + GROUP - 1) / GROUP, OWN_VALUES = OWN * Vector::VALUES;
constexpr int IN_FLIGHT = OWN > 2 ? 1 : 4 / OWN;  // positions for a group

INLINE int own_vector(int k) { return threadIdx.x % GROUP + k * GROUP; }

// A group's next positions, which are every `groups`-th. Keys and values are asked for together, so they wait once.
struct Round {
    Vector keys[IN_FLIGHT][OWN], values[IN_FLIGHT][OWN];

    INLINE void load(char* const* table, i64 offset, int first, int groups, int stop) {
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            u32 position = min(first + i * groups, stop - 1);
            const char* key = table[position / PAGE] + offset + position % PAGE * VECTORS * 16;
#pragma unroll
            for (int k = 0; k < OWN; k++) {
                int vector = min(own_vector(k), VECTORS - 1);
                keys[i][k].load(key, vector), values[i][k].load(key + HALF_PAGE_BYTES, vector);
            }
        }
    }

    // Takes the i-th from a key and a value that follow each other in shared memory.
    INLINE void replace(int i, const Element* both) {
#pragma unroll
        for (int j = 0; j < 4 * OWN; j++) {
            const u32* key = (const u32*)both + 4 * min(own_vector(j / 4), VECTORS - 1) + j % 4;
            keys[i][j / 4].words[j % 4] = key[0], values[i][j / 4].words[j % 4] = key[4 * VECTORS];
        }
    }
};

// A softmax's sums so far, relative to its largest score.
struct Mix {
    float largest = -3e38f, total = 0, values[OWN_VALUES] = {};

    INLINE void raise(float score) {
        float shrink = __expf(largest - score);
        largest = score, total *= shrink;
#pragma unroll
        for (int j = 0; j < OWN_VALUES; j++) values[j] *= shrink;
    }

    // Only the round's first `count` positions exist.
    INLINE void add(const Round& round, int count, const float* query, float cap) {
        float scores[IN_FLIGHT] = {}, best = largest;
#pragma unroll
        for (int j = 0; j < OWN_VALUES; j++) {
            int k = j / Vector::VALUES, vector = own_vector(k);
            float asked = vector < VECTORS ? query[vector * Vector::VALUES + j % Vector::VALUES] : 0;
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++) scores[i] += asked * round.keys[i][k].level(j % Vector::VALUES);
        }
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            for (int distance = GROUP / 2; distance; distance >>= 1)
                scores[i] += __shfl_xor_sync(ALL_LANES, scores[i], distance);
            scores[i] = capped(scores[i], cap);
            if (i < count) best = fmaxf(best, scores[i]);
        }
        raise(best);
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            if (i >= count) break;
            float weight = __expf(scores[i] - largest);
            total += weight;
#pragma unroll
            for (int j = 0; j < OWN_VALUES; j++)
                values[j] += weight * round.values[i][j / Vector::VALUES].level(j % Vector::VALUES);
        }
    }

    // Joins the warp's groups, and writes their values, their largest score and their weights' sum.
    INLINE void write(float* out) {
        raise(warp_reduce(largest, Max()));
        for (int distance = GROUP; distance < 32; distance *= 2) {
            total += __shfl_xor_sync(ALL_LANES, total, distance);
#pragma unroll
            for (int j = 0; j < OWN_VALUES; j++) values[j] += __shfl_xor_sync(ALL_LANES, values[j], distance);
        }
        if (LANE == 0) out[WIDTH] = largest, out[WIDTH + 1] = total;
#pragma unroll
        for (int j = 0; j < OWN_VALUES; j++)
            if (int vector = own_vector(j / Vector::VALUES); LANE < GROUP && vector < VECTORS)
                out[vector * Vector::VALUES + j % Vector::VALUES] = values[j];
    }
};

// Entry i of `count` such sums, joined in their order: its value, the largest score and the weights' sum.
template <class Read> INLINE float4 joined(int count, int i, Read read) {
    float largest = -3e38f, total = 0, mixed = 0;
#pragma unroll 8
    for (int part = 0; part < count; part++) largest = fmaxf(largest, read(part * (WIDTH + 2) + WIDTH));
#pragma unroll 8
    for (int part = 0; part < count; part++) {
        float weight = __expf(read(part * (WIDTH + 2) + WIDTH) - largest);
        total += weight * read(part * (WIDTH + 2) + WIDTH + 1), mixed += weight * read(part * (WIDTH + 2) + i);
    }
    return float4{mixed, largest, total};
}

// Whichever block of a head ends last joins the splits, in their own order. Heads are counted over all tokens.
INLINE void join_splits(const Attention& p, int head, int active, float* out) {
    __shared__ bool last;
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) last = atomicInc(p.arrived + head, active - 1) == active - 1;
    __syncthreads();
    if (!last) return;
    __threadfence();
    const float* parts = p.partials + head * p.splits * (WIDTH + 2);
    FOR_THREADS(i, p.head_dim) {
        float4 sums = joined(active, i, [&](int at) { return __ldcg(parts + at); });
        out[i] = sums.x / sums.z;
    }
}

KERNEL(256, 4) attention(Attention p) {
    __shared__ float query[WIDTH];
    alignas(16) __shared__ Element fresh[2 * WIDTH];  // the token's own key and value
    int size = p.head_dim, heads = p.n_heads, head = blockIdx.x % heads, kv_head = head / (heads / int(p.n_kv_heads));
    int tokens = gridDim.x / heads / int(p.launched_splits);  // the splits that have work come first in the grid
    int token = blockIdx.x / heads % tokens, split = blockIdx.x / heads / tokens;
    i64 offset = p.layer_offset + i64(kv_head) * 2 * HALF_PAGE_BYTES;
    release_next();

    // `begin` has ended, so the tokens and their earlier keys can be read while the launch before this still runs.
    int position = p.tokens[token].position, oldest = max(position + 1 - int(p.window), 0);
    int later_pages = position / PAGE - oldest / PAGE, run = later_pages / int(p.splits) + 1;
    int active = later_pages / run + 1, first_page = oldest / PAGE + split * run;
    if (split >= active) return;
    int start = max(oldest, first_page * PAGE), stop = min(position + 1, (first_page + run) * PAGE);
    int groups = blockDim.x / GROUP, group = threadIdx.x / GROUP;
    char* const* table = p.tokens[token].pages;
    auto prefetch_page = [&](int page) {
        if (WARP < 2 && page * PAGE < stop)
            prefetch(table[page] + offset + WARP * HALF_PAGE_BYTES, min(PAGE, stop - page * PAGE) * VECTORS * 16);
    };
    Element* own_key = (Element*)(table[position / PAGE] + offset) + position % PAGE * WIDTH;
    Round round;
    if (!p.write) await_previous();
    if (p.attend) prefetch_page(first_page), round.load(table, offset, start + group, groups, stop);
    await_previous();

    const float *qkv = p.qkv + token * p.qkv_stride, *rotation = p.rotations + token * size;
    bool writes = p.write && split == active - 1;
    Head asking(qkv + head * size, p.query_gain, size, p.eps);
    Head offered(qkv + (heads + kv_head) * size, writes ? p.key_gain : nullptr, size, p.eps);
#pragma unroll 1
    FOR_THREADS(i, WIDTH) {
        bool inside = i < size;
        float asked = inside ? asking.rotated(rotation, i) : 0,
              key = inside && writes ? offered.rotated(rotation, i) : 0;
        float value = inside && writes ? qkv[(heads + p.n_kv_heads + kv_head) * size + i] : 0;
        query[i] = asked * float(p.query_scale), store(fresh + i, key), store(fresh + WIDTH + i, value);
        // The heads of a group all write the same bits, so that none has to wait for another.
        if (writes) store(own_key + i, key), store(own_key + PAGE * WIDTH + i, value);
    }
    if (!p.attend) return;
    __syncthreads();

    Mix mix;
#pragma unroll 1
    for (int first = start, fetched = first_page;;) {
        if (first / PAGE >= fetched) prefetch_page(fetched = first / PAGE + 1);
        int count = 0;
#pragma unroll
        for (int i = 0, own = first + group; i < IN_FLIGHT; i++, own += groups) {
            if (writes && own == position) round.replace(i, fresh);
            count += own < stop;
        }
        mix.add(round, count, query, p.cap);
        if ((first += IN_FLIGHT * groups) >= stop) break;
        round.load(table, offset, first + group, groups, stop);
    }
    float* by_warp = (float*)shared_memory;  // (WARPS, WIDTH + 2)
    mix.write(by_warp + WARP * (WIDTH + 2));
    __syncthreads();

    float* out = p.out + token * p.out_stride + head * size;
    float* part = p.partials + ((token * heads + head) * p.splits + split) * (WIDTH + 2);
#pragma unroll 1
    FOR_THREADS(i, size) {
        float4 sums = joined(WARPS, i, [&](int at) { return by_warp[at]; });
        if (active == 1) out[i] = sums.x / sums.z;
        else part[i] = sums.x;
        if (active > 1 && i == 0) part[WIDTH] = sums.y, part[WIDTH + 1] = sums.z;
    }
    if (active > 1) join_splits(p, token * heads + head, active, out);
}
