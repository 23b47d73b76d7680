// Rotary embeddings, the write to the KV cache, and attention. BITS is the cache's: 32 or 16.
// A block takes one query head of one token over a run of pages. For each layer and KV head, a page holds the keys
// and then the values, both (PAGE, width).
#include "formats.cuh"

constexpr int PAGE = 128;
typedef Packet<4> Vector;
#if BITS == 32
typedef float Element;
#else
typedef bf16 Element;
#endif

struct Attention {
    const Request* request;
    const float* qkv;         // (T, qkv_stride)
    i64 qkv_stride;
    const float* rotations;   // (T, head_dim): cosines, then sines
    float* out;               // (T, out_stride)
    i64 out_stride;
    float* partials;          // (heads, splits, width + 2): mixed values, their largest score, their weights' sum
    u32* arrived;             // (heads,) splits that are done
    i64 n_heads;
    i64 n_kv_heads;
    i64 head_dim;
    i64 width;                // head_dim, rounded up to 8
    i64 layer_offset;         // bytes from a page's start to this layer
    i64 window;               // the positions that a token sees, its own among them
    const float* query_gain;  // (head_dim,) of the heads' RMSNorm, or null
    const float* key_gain;    // (head_dim,) or null
    double eps;
    double query_scale;
    double cap;               // a soft cap on the scores, or 0
    i64 splits;               // more than one only for a single token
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

// The scores of a page's first `filled` keys, of which the first `unseen` are outside the window.
// Eight lanes share a key, and so read 128 bytes together.
INLINE void score_page(const char* keys, int vectors, int unseen, int filled, const float* query, float cap,
                       float* scores) {
    constexpr int IN_FLIGHT = 4;
    int groups = blockDim.x / 8;
    for (int first = 0; first < filled; first += IN_FLIGHT * groups) {
        int slot = first + threadIdx.x / 8;
        float sums[IN_FLIGHT] = {};
        for (int vector = threadIdx.x % 8; vector < vectors; vector += 8) {
            Vector key[IN_FLIGHT];
#pragma unroll
            for (int k = 0; k < IN_FLIGHT; k++)
                key[k].load(keys + min(slot + k * groups, filled - 1) * vectors * 16, 0, vector);
#pragma unroll
            for (int k = 0; k < IN_FLIGHT; k++)
#pragma unroll
                for (int j = 0; j < Vector::VALUES; j++)
                    sums[k] += key[k].level(j) * query[vector * Vector::VALUES + j];
        }
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; k++) {
            for (int distance = 4; distance; distance >>= 1) sums[k] += __shfl_xor_sync(ALL_LANES, sums[k], distance);
            int own = slot + k * groups;
            if (threadIdx.x % 8 == 0 && own < filled) scores[own] = own < unseen ? MINUS_INFINITY : capped(sums[k], cap);
        }
    }
}

// Whichever block of a head ends last joins the splits, in their own order.
INLINE void join_splits(const Attention& p, int head, int active, float* out) {
    __shared__ bool last;
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) last = atomicInc(p.arrived + head, active - 1) == active - 1;
    __syncthreads();
    if (!last) return;
    __threadfence();
    int stride = p.width + 2;
    const float* parts = p.partials + head * p.splits * stride;
    FOR_THREADS(i, p.head_dim) {
        float largest = MINUS_INFINITY, total = 0, mixed = 0;
        for (int s = 0; s < active; s++) largest = fmaxf(largest, __ldcg(parts + s * stride + p.width));
        for (int s = 0; s < active; s++) {
            float weight = expf(__ldcg(parts + s * stride + p.width) - largest);
            total += weight * __ldcg(parts + s * stride + p.width + 1);
            mixed += weight * __ldcg(parts + s * stride + i);
        }
        out[i] = mixed / total;
    }
}

KERNEL(256, 4) attention(Attention p) {
    __shared__ float scores[PAGE];
    int size = p.head_dim, width = p.width, vectors = width / Vector::VALUES, half_bytes = PAGE * vectors * 16;
    float *query = (float*)shared_memory, *mixed_by_group = query + width;
    int heads = p.n_heads, head = blockIdx.x % heads, kv_head = head / (heads / int(p.n_kv_heads));
    int split = blockIdx.x / heads % int(p.splits), token = blockIdx.x / heads / int(p.splits);
    i64 offset = p.layer_offset + i64(kv_head) * 2 * half_bytes;
    release_next();

    // `begin` has ended, so the request and the page table can be read while the projection before this still runs.
    int spread = p.request->spread, position = p.request->position + (spread ? 0 : token), pages = position / PAGE + 1;
    int oldest = max(position + 1 - int(p.window), 0), later_pages = pages - 1 - oldest / PAGE;
    int run = later_pages / int(p.splits) + 1, active = later_pages / run + 1, first = oldest / PAGE + split * run;
    if (split >= active) return;
    char* const* table = p.request->pages + token * spread;
    char *keys = table[first] + offset, *newest = table[pages - 1] + offset;
    const float *qkv = p.qkv + token * p.qkv_stride, *rotation = p.rotations + token * size;
    await_previous();

    if (p.attend && WARP < 2) prefetch(keys + WARP * half_bytes, min(PAGE, position + 1 - first * PAGE) * vectors * 16);
    Head asking(qkv + head * size, p.query_gain, size, p.eps);
    FOR_THREADS(i, width) query[i] = i < size ? asking.rotated(rotation, i) * float(p.query_scale) : 0;
    if (p.write && split == active - 1) {
        // The heads of a group all write the same bits, so that none has to wait for another.
        Element* key = (Element*)newest + position % PAGE * width;
        Head offered(qkv + (heads + kv_head) * size, p.key_gain, size, p.eps);
        FOR_THREADS(i, size) {
            store(key + i, offered.rotated(rotation, i));
            store(key + PAGE * width + i, qkv[(heads + p.n_kv_heads + kv_head) * size + i]);
        }
    }
    if (!p.attend) return;

    int groups = blockDim.x / vectors, group = threadIdx.x / vectors, vector = threadIdx.x % vectors;
    float largest = MINUS_INFINITY, total = 0, mixed[Vector::VALUES] = {};
    for (int page = first, stop = min(pages, page + run); page < stop; page++) {
        char* next = table[min(page + 1, stop - 1)] + offset;
        int filled = min(PAGE, position + 1 - page * PAGE);
        if (WARP == 0 && page + 1 < stop) prefetch(next, 2 * half_bytes);
        __syncthreads();
        score_page(keys, vectors, oldest - page * PAGE, filled, query, p.cap, scores);
        __syncthreads();
        float before = largest, sum = 0;  // every warp does the softmax's sums, which saves barriers
        for (int slot = LANE; slot < filled; slot += 32) largest = fmaxf(largest, scores[slot]);
        largest = warp_reduce(largest, Max());
        for (int slot = LANE; slot < filled; slot += 32) sum += expf(scores[slot] - largest);
        float shrink = expf(before - largest);
        total = total * shrink + warp_reduce(sum, Sum());
#pragma unroll
        for (int j = 0; j < Vector::VALUES; j++) mixed[j] *= shrink;
        auto load = [&](int slot) {
            Vector value;
            value.load(keys + half_bytes + slot * vectors * 16, 0, vector);
            return value;
        };
        in_batches<4, int>(group < groups ? group : PAGE, filled, groups, load, [&](int slot, const Vector& value) {
            float weight = expf(scores[slot] - largest);
#pragma unroll
            for (int j = 0; j < Vector::VALUES; j++) mixed[j] += weight * value.level(j);
        });
        keys = next;
    }
#pragma unroll
    for (int j = 0; j < Vector::VALUES; j++) mixed_by_group[threadIdx.x * Vector::VALUES + j] = mixed[j];
    __syncthreads();

    float *out = p.out + token * p.out_stride + head * size,
          *part = p.partials + (head * p.splits + split) * (width + 2);
    FOR_THREADS(i, size) {
        float sum = 0;
        for (int g = 0; g < groups; g++) sum += mixed_by_group[g * width + i];
        if (active == 1) out[i] = sum / total;
        else part[i] = sum;
    }
    if (active == 1) return;
    if (threadIdx.x == 0) part[width] = largest, part[width + 1] = total;
    join_splits(p, head, active, out);
}
