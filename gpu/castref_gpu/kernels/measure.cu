// For benchmarks and tests: a plain read of memory, the device's clock, and the trace of an input.
#include "common.cuh"

struct Read {
    const uint4* data;  // (count,)
    i64 count;
    u32* out;  // (1,)
};

KERNEL(512, 4) read_memory(Read p) {
    await_previous();
    u32 seen = 0;
#pragma unroll 4
    FOR_GRID(i, p.count) {
        uint4 v = __ldcs(p.data + i);
        seen |= v.x | v.y | v.z | v.w;
    }
    if (seen == ~0u) *p.out = seen;  // so that the compiler cannot drop the loads
}

struct Stamp {
    u64* nanoseconds;  // (1,)
};

KERNEL(32, 1) stamp(Stamp p) {
    release_next();
    await_previous();
    if (threadIdx.x == 0) *p.nanoseconds = clock_now();
}

struct Idle {
    i64 nanoseconds;
};

KERNEL(32, 1) idle(Idle p) {
    for (u64 start = clock_now(); clock_now() - start < p.nanoseconds;) {
    }
}

struct TraceInput {
    const float* x;     // (T, trace.stride)
    const float* gain;  // (size,) or null
    INT size;
    Trace trace;
};

// One token a block. It gives what `Staged` of dots.cuh rounds: the input without its tag bit, times the gain.
KERNEL(512, 2) trace_input(TraceInput p) {
    await_previous();
    FOR_THREADS(i, p.size) {
        float value = __uint_as_float(__float_as_uint(p.x[blockIdx.x * p.trace.stride + i]) & ~1u);
        p.trace.record(blockIdx.x, i, p.gain ? value * p.gain[i] : value);
    }
}
