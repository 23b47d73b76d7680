// What every kernel uses. Each takes one struct of 8-byte fields. records.py reads these structs from the source
// and fills them by name, so they declare one field a line (a pointer, i64, INT, double or struct) before any method.
// Grids and blocks have one dimension, and blocks are whole warps. No float is ever added atomically.
#pragma once

typedef long long i64;
typedef unsigned long long u64;
typedef unsigned int u32;
typedef unsigned short bf16;

#define INT alignas(8) int  // a field that fits 32 bits, whose arithmetic is much cheaper
#define INLINE __device__ __forceinline__
#define NOT_INLINE __device__ __noinline__
#define KERNEL(threads, blocks) extern "C" __global__ void __launch_bounds__(threads, blocks)
#define LANE (int(threadIdx.x) & 31)
#define WARP (int(threadIdx.x) >> 5)
#define WARPS (int(blockDim.x) >> 5)
#ifndef THREADS
#define THREADS int(blockDim.x)  // those that share a block's work. A launch that has further ones says how many do.
#endif
#define FOR_THREADS(i, count) for (int i = threadIdx.x; i < (count); i += THREADS)
#define FOR_GRID(i, count) \
    for (i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x; i < (count); i += i64(gridDim.x) * blockDim.x)
#define FOR_WARPS(i, count) for (int i = blockIdx.x * WARPS + WARP; i < (count); i += gridDim.x * WARPS)
#ifndef KNOWN_FIELDS
#define KNOWN_FIELDS  // what `Launch.specialised` lets the compiler assume of the kernel's struct
#endif
#define MINUS_INFINITY __uint_as_float(0xFF800000u)
#define ALL_LANES 0xFFFFFFFFu

// As much as the launch asks for. The copy engine is a tenth slower if a ring starts inside a line.
extern __shared__ __align__(128) float4 shared_memory[];

// On Hopper a kernel may start while the one before it still runs, which hides the launch and lets it prefetch.
// It must then call `await_previous` before it touches what such a kernel may write or read.
INLINE void release_next() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE void await_previous() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#elif !defined(__CUDA_ARCH__)
    shim::await_previous();
#endif
}

INLINE void prefetch_line(const void* place) {
#ifdef __CUDA_ARCH__
    asm volatile("prefetch.global.L2 [%0];" ::"l"(place));
#endif
}

// A whole warp calls this to have a range fetched into L2. Both ends are multiples of 16 bytes.
INLINE void prefetch(const char* start, int bytes) {
#if __CUDA_ARCH__ >= 900
#pragma unroll 1
    for (int at = LANE * 4096; at < bytes; at += 32 * 4096)
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start + at), "r"(min(bytes - at, 4096)));
#elif defined(__CUDA_ARCH__)
#pragma unroll 1
    for (int at = LANE * 128; at < bytes; at += 32 * 128) prefetch_line(start + at);
#endif
}

INLINE u64 clock_now() {
    u64 nanoseconds = 0;
#ifdef __CUDA_ARCH__
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
#endif
    return nanoseconds;
}

// Stops the compiler from moving each load down to its first use, where they would wait one after another.
INLINE void keep_loads_together() {
#ifdef __CUDA_ARCH__
    __syncwarp(__activemask());
#endif
}

// use(i, load(i)) for i = first, first + stride and so on. A store could change what a later load reads, so the
// compiler would let each load wait alone; here COUNT are in flight together.
template <int COUNT, class Index, class Load, class Use>
INLINE void in_batches(Index first, Index stop, Index stride, Load load, Use use) {
#pragma unroll 1
    for (; first < stop; first += COUNT * stride) {
        decltype(load(first)) loaded[COUNT];
#pragma unroll
        for (int k = 0; k < COUNT; k++) loaded[k] = load(first + k * stride < stop ? first + k * stride : first);
        keep_loads_together();
#pragma unroll
        for (int k = 0; k < COUNT; k++)
            if (first + k * stride < stop) use(first + k * stride, loaded[k]);
    }
}

template <int COUNT, class Load, class Use> INLINE void across_warp(int count, Load load, Use use) {
    in_batches<COUNT, int>(LANE, count, 32, load, use);
}
template <int COUNT, class Load, class Use> INLINE void across_block(int count, Load load, Use use) {
    in_batches<COUNT, int>(threadIdx.x, count, THREADS, load, use);
}
template <int COUNT, class Load, class Use> INLINE void across_grid(i64 count, Load load, Use use) {
    in_batches<COUNT, i64>(i64(blockIdx.x) * blockDim.x + threadIdx.x, count, i64(gridDim.x) * blockDim.x, load, use);
}

INLINE float to_float(float value) { return value; }
INLINE float to_float(bf16 value) { return __uint_as_float(u32(value) << 16); }
INLINE float half_of(u32 pair, int half) { return __uint_as_float(half ? pair & 0xFFFF0000u : pair << 16); }
INLINE void store(float* place, float value) { *place = value; }
INLINE void store(bf16* place, float value) {  // to nearest, ties to even
#ifdef __CUDA_ARCH__
    bf16 rounded;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded) : "f"(value));
    *place = rounded;
#else
    u32 bits = __float_as_uint(value);
    *place = value == value ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : 0x7FC0;
#endif
}

struct Sum {
    template <class T> INLINE T operator()(T a, T b) const { return a + b; }
    template <class T> INLINE T neutral(T) const { return 0; }
};
struct Max {
    template <class T> INLINE T operator()(T a, T b) const { return a < b ? b : a; }
    template <class T> INLINE T neutral(T member) const { return member; }
};

template <class T, class Op> INLINE T warp_reduce(T value, Op op) {
    for (int distance = 16; distance; distance >>= 1) value = op(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

// term(0) + ... + term(COUNT - 1) as a tree, which waits for fewer additions than a chain.
template <int COUNT, int FIRST = 0, class Term> INLINE float sum_in_pairs(Term term) {
    if constexpr (COUNT == 1) return term(FIRST);
    else return sum_in_pairs<COUNT / 2, FIRST>(term) + sum_in_pairs<COUNT - COUNT / 2, FIRST + COUNT / 2>(term);
}

// Every thread gets the result. It is also a barrier, and may be called again at once.
template <class T, class Op> INLINE T block_reduce(T value, Op op) {
    __shared__ T of_warp[32];
    value = warp_reduce(value, op);
    if (LANE == 0) of_warp[WARP] = value;
    __syncthreads();
    value = warp_reduce(LANE < WARPS ? of_warp[LANE] : op.neutral(value), op);
    __syncthreads();
    return value;
}

// These are as in castref_engine.config.
enum Activation { IDENTITY = -1, SILU, GELU, GELU_TANH, RELU, RS_PLUS, RG_PLUS, RAISED_GELU };
constexpr float GELU_RISE = 0.125f, DEAD_GATE = -1e4f;

INLINE bool has_threshold(int kind) { return kind >= RELU && kind <= RG_PLUS; }
INLINE bool is_tanh_gelu(int kind) { return kind == GELU_TANH || kind >= RG_PLUS; }

// A comparison with NaN is false, so NaN is never made zero.
INLINE float activate(int kind, float g, float threshold) {
    if (has_threshold(kind) && g <= threshold) return 0;
    if (kind == IDENTITY || kind == RELU) return g;
    if (kind == GELU) return 0.5f * g * erfcf(g * -0.70710678f);
    float value = __fdividef(g, 1 + __expf(is_tanh_gelu(kind) ? -1.59576912f * g * (1 + 0.044715f * g * g) : -g));
    if (kind == RAISED_GELU) return g <= DEAD_GATE ? 0 : value + GELU_RISE;
    return value;
}

INLINE float logistic(float x) { return 1 / (1 + expf(-x)); }

// A soft cap. A cap of 0 is none.
INLINE float capped(float score, float cap) { return cap != 0 ? cap * tanhf(score / cap) : score; }

// Activation sparsity: zero if the magnitude is at most the threshold. NaN stays NaN here too.
INLINE float sparsified(float value, float threshold) { return fabsf(value) <= threshold ? 0 : value; }

// What each token tallies: zeros of the gates, units of the experts taken, and weights that other zeros spare. Rows of
// up and of down, and bytes beyond those that every token needs, count for the first token if all share their reading.
enum Count { DEAD, UP_ROWS, DOWN_ROWS, ROUTED, SPARED, BYTES, COUNTS };

// Where a kernel copies its values at a site, so that a test can follow its masks and roundings. A kernel that is
// compiled for its arguments drops a null one.
struct Trace {
    float* values;  // (tokens, stride) or null
    INT stride;

    INLINE void record(int token, int i, float value) const {
        if (values) values[token * stride + i] = value;
    }
};

// What the host asks of one forward pass. `begin` copies it to the device, so that a graph can be replayed for any
// sequence.
struct Request {
    i64 top_k;
    i64 vocabulary;
    double temperature;
    double top_p;
};

// One of these for each token follows the request.
struct Token {
    i64 id;
    i64 position;
    char* const* pages;  // (pages,) its sequence's page table
    float* state;        // its sequence's recurrent state, or null
    i64 long_rope;       // 1 if its text takes LongRoPE's long factors
    double draw;
};

// Whether this token is an attention sink, which no site sparsifies. `sink` is the pass's tokens, or null if the model
// sparsifies position 0 too.
INLINE bool is_sink(const Token* sink, int token) { return sink && sink[token].position == 0; }
