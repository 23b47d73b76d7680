// Rotary embeddings, the write to the KV cache, and attention with an online softmax. A block takes one query head of
// one token over a run of pages. For each layer and KV head, a page holds the keys and then the values, both
// (PAGE, WIDTH), where WIDTH is head_dim rounded up to 8. CACHE_BITS is 32 or 16.
#include "stage.cuh"

constexpr int PAGE = 128;
#if CACHE_BITS == 32
typedef float Element;
#else
typedef bf16 Element;
#endif

// Sixteen bytes of a key or of a value.
struct Vector {
    static constexpr int VALUES = 16 / sizeof(Element);
    u32 words[4];

    // It passes the L1 cache, which then keeps the tokens and their page tables.
    INLINE void load(const char* start, int index) {
#ifdef __CUDA_ARCH__
        asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                     : "l"(start + 16 * index));
#else
        load_aligned(words, start + 16 * index, 16);
#endif
    }

    INLINE float level(int i) const {
        u32 word = words[i * 4 / VALUES];
        return CACHE_BITS == 32 ? __uint_as_float(word) : half_of(word, i % 2);
    }
};

// A group of lanes shares a position, each with OWN vectors of its key and of its value.
constexpr int VECTORS = WIDTH / Vector::VALUES, HALF_PAGE_BYTES = PAGE * VECTORS * 16;
constexpr int GROUP = VECTORS > 16 ? 32 : VECTORS > 8 ? 16 : VECTORS > 4 ? 8 : VECTORS > 2 ? 4 : VECTORS;
constexpr int OWN = (VECTORS + GROUP - 1) / GROUP, OWN_VALUES = OWN * Vector::VALUES;
constexpr int GROUPS = THREADS / GROUP, MOST_IN_FLIGHT = OWN > 2 || GROUPS >= PAGE ? 1 : 4 / OWN;
constexpr int IN_FLIGHT =
    GROUPS * MOST_IN_FLIGHT > PAGE ? (PAGE + GROUPS - 1) / GROUPS : MOST_IN_FLIGHT;  // for a group

INLINE int own_vector(int k) { return threadIdx.x % GROUP + k * GROUP; }

// A group's next positions, which are every GROUPS-th. Keys and values are asked for together, so they wait once.
struct Round {
    Vector keys[IN_FLIGHT][OWN], values[IN_FLIGHT][OWN];

    INLINE void load(char* const* table, i64 offset, int first, int stop) {
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            u32 position = min(first + i * GROUPS, stop - 1);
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

// None of them may be NaN.
INLINE float warp_largest(float score) {
    auto flipped = [](int bits) { return bits < 0 ? bits ^ 0x7FFFFFFF : bits; };  // integers in the floats' order
    return __uint_as_float(flipped(__reduce_max_sync(ALL_LANES, flipped(__float_as_uint(score)))));
}

// A softmax's sums over some positions: the weighted values, and then the largest score and the weights' sum.
constexpr int PART = WIDTH + 4;

// A softmax's sums so far, relative to its largest score.
struct Softmax {
    float largest = -3e38f, total = 0, values[OWN_VALUES] = {};

    INLINE void raise(float score) {
        float shrink = __expf(largest - score);
        largest = score, total = __fmul_rn(total, shrink);
#pragma unroll
        for (int j = 0; j < OWN_VALUES; j++) values[j] = __fmul_rn(values[j], shrink);
    }

    // Only the round's first `count` positions exist.
    INLINE void add(const Round& round, int count, const float* query, float cap) {
        float scores[IN_FLIGHT] = {}, best = largest;
#pragma unroll
        for (int j = 0; j < OWN_VALUES; j++) {
            int k = j / Vector::VALUES, vector = own_vector(k);
            float asked = vector < VECTORS ? query[vector * Vector::VALUES + j % Vector::VALUES] : 0;
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++)
                scores[i] = fmaf(asked, round.keys[i][k].level(j % Vector::VALUES), scores[i]);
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
                values[j] = fmaf(weight, round.values[i][j / Vector::VALUES].level(j % Vector::VALUES), values[j]);
        }
    }

    // Joins the warp's groups, and writes their values, their largest score and their weights' sum.
    INLINE void write(float* out) {
        raise(warp_largest(largest));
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

// Joins the first `count` parts in their order, and calls use(i, weighted value i, the largest score, the weights'
// sum).
template <class Use> INLINE void join(const float (&parts)[WORKING_WARPS][PART], int count, Use use) {
#pragma unroll 1
    for (int first = 32 * WARP; first < WIDTH; first += THREADS) {
        int i = min(first + LANE, WIDTH - 1), own = min(LANE, count - 1);
        float largest = warp_largest(parts[own][WIDTH]), weight = __expf(parts[own][WIDTH] - largest);
        float total = warp_reduce(LANE < count ? __fmul_rn(weight, parts[own][WIDTH + 1]) : 0, Sum());
        float weighted = sum_in_pairs<WORKING_WARPS>([&](int part) {
            return __fmul_rn(__shfl_sync(ALL_LANES, weight, part), part < count ? parts[part][i] : 0);
        });
        if (first + LANE < WIDTH) use(i, weighted, largest, total);
    }
}

struct Attention {
    const Token* asked;  // (T,)
    INT tokens;          // T
    const float* qkv;    // (T, qkv_stride)
    INT qkv_stride;
    INT value_start;         // the column of the first value head
    const float* rotations;  // (T, rotations_stride): cosines, then sines
    INT rotations_stride;
    float* out;  // (T, out_stride)
    INT out_stride;
    float* partials;  // (T, heads, splits, PART)
    u32* arrived;     // (T, heads) splits that are done
    INT n_heads;
    INT n_kv_heads;
    INT head_dim;
    i64 layer_offset;         // bytes from a page's start to the layer whose keys and values these are
    i64 window;               // the positions that a token sees, its own among them
    const float* query_gain;  // (head_dim,) of the heads' RMSNorm, or null
    const float* key_gain;    // (head_dim,) or null
    INT normalise_values;     // whether they have an RMSNorm, with no gain
    double eps;
    double query_scale;
    double growth_rate;  // these two as in `QueryGrowth`
    INT growth_span;
    double cap;    // a soft cap on the scores, or 0
    INT splits;    // the most that share a head, up to WORKING_WARPS; more than one only in a decode step
    i64 launched;  // of those
    INT write;     // whether to store keys and values
    INT attend;    // several tokens write and attend in separate launches, since they read each other's keys
};

// A block's head, token and positions. The splits that have work come first in the grid.
struct Span {
    int head, kv_head, token, split;
    int position, start, stop;
    int active;          // the token's splits that have work
    char* const* pages;  // its page table
    i64 offset;          // from a page's start to the KV head's keys

    INLINE Span(const Attention& p, int block)
        : head(block % p.n_heads),
          kv_head(head / (p.n_heads / p.n_kv_heads)),
          token(block / p.n_heads % p.tokens),
          split(block / p.n_heads / p.tokens),
          position(p.asked[token].position),
          pages(p.asked[token].pages),
          offset(p.layer_offset + i64(kv_head) * 2 * HALF_PAGE_BYTES) {
        int oldest = max(position + 1 - int(p.window), 0), later_pages = position / PAGE - oldest / PAGE;
        int run = later_pages / p.splits + 1, first_page = oldest / PAGE + split * run;
        active = later_pages < p.splits ? later_pages + 1 : later_pages / run + 1;
        start = max(oldest, first_page * PAGE), stop = min(position + 1, (first_page + run) * PAGE);
    }

    // Two warps, for the keys and for the values, have a page fetched into L2.
    INLINE void prefetch_page(int page, int warp) const {
        if (warp < 2 && page * PAGE < stop)
            prefetch(pages[page] + offset + warp * HALF_PAGE_BYTES, min(PAGE, stop - page * PAGE) * VECTORS * 16);
    }
};

// A block's shared memory.
struct Heads {
    Element fresh[2 * WIDTH];  // the token's own key and value, as the cache has them
    float query[WIDTH];
    float received[3][WIDTH];  // the query, key and value before their norms and rotations
    float rotation[WIDTH];
    float gains[2][WIDTH];             // of the query and of the key
    float parts[WORKING_WARPS][PART];  // of the warps, and then of the splits
    bool last;                         // whether this block joins the splits
};

// The scale of a head's RMSNorm. Every warp finds it, which saves a barrier.
INLINE float norm_scale(const float* values, int size, float eps) {
    float squares = 0;
    for (int i = LANE; i < size; i += 32) squares = fmaf(values[i], values[i], squares);
    return 1 / sqrtf(warp_reduce(squares, Sum()) / size + eps);
}

// A query or key head, after its norm if it has one.
struct Head {
    const float *values, *gain;
    int half;
    float scale;

    INLINE Head(const float* values, const float* gain, int size, float eps)
        : values(values), gain(gain), half(size / 2), scale(gain ? norm_scale(values, size, eps) : 1) {}
    INLINE float at(int i) const { return gain ? values[i] * scale * gain[i] : values[i]; }
    INLINE float rotated(const float* rotation, int i) const {
        int pair = i < half ? i : i - half;
        return fmaf(at(i), rotation[pair], __fmul_rn(i < half ? -at(i + half) : at(pair), rotation[half + pair]));
    }
};

// Gets the query, and if the block `writes`, also the key and the value, which go to the cache. A barrier must follow.
INLINE void receive_heads(const Attention& p, const Span& span, bool writes, Heads& heads, const Stage& stage) {
    int size = p.head_dim, parts = writes ? 3 : 1;
    Element* cached = (Element*)(span.pages[span.position / PAGE] + span.offset) + span.position % PAGE * WIDTH;
#pragma unroll 1
    FOR_THREADS(i, WIDTH) {
        auto read = [&](const float* vector) { return i < size ? vector[i] : 0; };
        float rotation = read(p.rotations + span.token * p.rotations_stride);
        float query_gain = p.query_gain ? read(p.query_gain) : 0, key_gain = p.key_gain ? read(p.key_gain) : 0;
        const float* qkv = p.qkv + span.token * p.qkv_stride + i;
        int starts[3] = {span.head * size, (p.n_heads + span.kv_head) * size, p.value_start + span.kv_head * size};
        Floats<1> values[3];
        stage.receive(
            values, [&](int part) { return part < parts && i < size; }, [&](int part) { return qkv + starts[part]; });
#pragma unroll
        for (int part = 0; part < 3; part++) heads.received[part][i] = values[part].of[0];
        heads.rotation[i] = rotation;
        if (p.query_gain) heads.gains[0][i] = query_gain, heads.gains[1][i] = key_gain;
    }
    sync_workers();
    float query_scale = p.query_scale;
    if (p.growth_rate != 0) query_scale *= fmaf(p.growth_rate, logf(1 + span.position / p.growth_span), 1);
    Head query(heads.received[0], p.query_gain ? heads.gains[0] : nullptr, size, p.eps);
    Head key(heads.received[1], writes && p.key_gain ? heads.gains[1] : nullptr, size, p.eps);
    float value_scale = writes && p.normalise_values ? norm_scale(heads.received[2], size, p.eps) : 1;
#pragma unroll 1
    FOR_THREADS(each, parts * WIDTH) {
        int part = each / WIDTH, i = each % WIDTH;
        float value = heads.received[part][i];
        if (part < 2 && i < size) value = (part ? Head(key) : Head(query)).rotated(heads.rotation, i);
        else value *= value_scale;
        // The heads of a group all write the same bits, so that none has to wait for another.
        if (part == 0) heads.query[i] = value * query_scale;
        else store(heads.fresh + each - WIDTH, value), store(cached + (part - 1) * PAGE * WIDTH + i, value);
    }
}

// Leaves the warps' parts in `heads`, if the block is to attend.
INLINE void attend(const Attention& p, const Span& span, Heads& heads, const Stage& stage) {
    // `begin` has ended, so the tokens and their earlier keys can be read while the stage before this still runs.
    int group = threadIdx.x / GROUP;
    bool writes = p.write && span.split == span.active - 1;
    Round round;
    // An earlier launch of this pass has written the latest keys, unless this one does.
    if (!p.write && span.start + IN_FLIGHT * GROUPS + p.tokens > span.position + 1) stage.await_launch();
    if (p.attend) round.load(span.pages, span.offset, span.start + group, span.stop);
    if (p.attend && GROUPS * IN_FLIGHT < PAGE) span.prefetch_page(span.start / PAGE, WARP);
    if (p.attend) span.prefetch_page(span.start / PAGE + 1, WARP);
    if (int i = 32 * threadIdx.x; p.query_gain && i < p.head_dim) {
        prefetch_line(p.query_gain + i);
        if (writes) prefetch_line(p.key_gain + i);
    }
    stage.await_launch();
    receive_heads(p, span, writes, heads, stage);
    if (!p.attend) return;
    sync_workers();

    Softmax softmax;
#pragma unroll 1
    for (int first = span.start, fetched = first / PAGE + 1;;) {
        int count = 0;
#pragma unroll
        for (int i = 0, own = first + group; i < IN_FLIGHT; i++, own += GROUPS) {
            if (writes && own == span.position) round.replace(i, heads.fresh);
            count += own < span.stop;
        }
        softmax.add(round, count, heads.query, p.cap);
        if ((first += IN_FLIGHT * GROUPS) >= span.stop) break;
        round.load(span.pages, span.offset, first + group, span.stop);
        if (first / PAGE >= fetched) span.prefetch_page(fetched = first / PAGE + 1, WARP);
    }
    softmax.write(heads.parts[WARP]);
    sync_workers();
}

// Whether this block joins its head's splits. In a launch of its own no block may wait, so it is the last to end.
INLINE bool joins_splits(const Attention& p, const Span& span, Heads& heads) {
    if (PERSISTENT) return sync_workers(), span.split == 0;
    __threadfence();
    sync_workers();
    u32* arrived = p.arrived + span.token * p.n_heads + span.head;
    if (threadIdx.x == 0) heads.last = atomicInc(arrived, span.active - 1) == span.active - 1;
    sync_workers();
    if (heads.last) __threadfence();
    return heads.last;
}

INLINE void work(const Attention& p, const Stage& stage) {
    Span span(p, stage.block);
    Heads& heads = *(Heads*)stage.memory;
    float* parts = p.partials + (span.token * p.n_heads + span.head) * p.splits * PART;
    float* own = parts + span.split * PART;
    int senders = PERSISTENT ? p.launched : span.active;  // a tag must change in every layer, whatever its window
    if (span.split >= span.active) {
        if (PERSISTENT)
            FOR_THREADS(i, WIDTH + 2) stage.send(own + i, 0.0f);
        return;
    }
    attend(p, span, heads, stage);
    if (!p.attend) return;

    float* out = p.out + span.token * p.out_stride + span.head * p.head_dim;
    auto send_result = [&](int i, float weighted, float, float total) {  // the same bits, whether or not they were sent
        if (i < p.head_dim) stage.send(out + i, __fdividef(with_tag(weighted, 0), with_tag(total, 0)));
    };
    if (senders == 1) return join(heads.parts, WORKING_WARPS, send_result);
    join(heads.parts, WORKING_WARPS, [&](int i, float weighted, float largest, float total) {
        stage.send(own + i, weighted);
        if (i == 0) stage.send(own + WIDTH, Floats<2>{largest, total});
    });
    if (!joins_splits(p, span, heads)) return;

    Floats<1> values[(WIDTH + 2 + 31) / 32];
    auto wanted = [&](int k) { return WARP < senders && LANE + 32 * k < WIDTH + 2; };
    stage.receive(values, wanted, [&](int k) { return parts + WARP * PART + LANE + 32 * k; });
#pragma unroll
    for (int k = 0; 32 * k < WIDTH + 2; k++)
        if (wanted(k)) heads.parts[WARP][LANE + 32 * k] = values[k].of[0];
    sync_workers();
    join(heads.parts, span.active, send_result);
}

#if !PERSISTENT
KERNEL(THREADS, (WIDTH > 256 ? 512 : 1024) / THREADS) attention(Attention p) {
    KNOWN_FIELDS
    release_next();
    work(p, Stage{int(blockIdx.x), shared_memory});
}
#endif
