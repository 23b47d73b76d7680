// Runs CUDA kernels on the CPU: blocks one after another, and a block's threads as coroutines that switch at
// barriers and shuffles. Dynamic shared memory starts as NaN and is followed by a guard, and every other block runs
// its threads backwards, so that a missing barrier or a short allocation shows.
#include <math.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

struct alignas(16) float4 {
    float x, y, z, w;
};
struct float2 {
    float x, y;
};
struct alignas(16) uint4 {
    unsigned x, y, z, w;
};
struct alignas(8) uint2 {
    unsigned x, y;
};
static struct {
    unsigned x;
} threadIdx, blockIdx, blockDim, gridDim;
static float4 shared_memory[1 << 14];

namespace shim {
struct Barrier {
    unsigned expected, arrived, round;
};
static jmp_buf scheduler, threads[1024];  // swapcontext would make a system call at every switch
static char stacks[1024][1 << 15];
static bool started[1024], done[1024];
static Barrier block, warps[32];
static unsigned long long mailbox[2][1024], progress;
static void (*body)(void*);
static void* arguments;

static void fail(const char* why) { fprintf(stderr, "CUDA shim: %s\n", why), abort(); }

static void open_if_full(Barrier& barrier) {
    if (barrier.arrived == barrier.expected) barrier.arrived = 0, barrier.round++, progress++;
}

static void pause() {
    if (!_setjmp(threads[threadIdx.x])) _longjmp(scheduler, 1);
}

static void wait(Barrier& barrier) {
    unsigned round = barrier.round;
    barrier.arrived++, open_if_full(barrier);
    while (barrier.round == round) pause();
}

// Every lane's value. Two mailboxes take turns, since a lane can be one exchange ahead of its warp.
template <class T> static const unsigned long long* exchange(T value) {
    Barrier& warp = warps[threadIdx.x / 32];
    unsigned long long* box = mailbox[warp.round % 2];
    box[threadIdx.x] = 0, memcpy(box + threadIdx.x, &value, sizeof value);
    wait(warp);
    return box + threadIdx.x / 32 * 32;
}

static void serve() {
    for (;; pause()) {
        body(arguments);
        done[threadIdx.x] = true, progress++, block.expected--, open_if_full(block);
    }
}

static void resume(unsigned t) {
    if (_setjmp(scheduler)) return;
    if (started[t]) _longjmp(threads[t], 1);
    static ucontext_t first;
    started[t] = true, getcontext(&first);
    first.uc_stack.ss_sp = stacks[t], first.uc_stack.ss_size = sizeof stacks[t];
    makecontext(&first, serve, 0), setcontext(&first);
}

static void run(void (*kernel)(void*), void* given, unsigned blocks, unsigned count, unsigned shared) {
    body = kernel, arguments = given, gridDim.x = blocks, blockDim.x = count;
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
        memset(shared_memory, 0xFF, shared + 1024);
        block = {count, 0, 0};
        for (unsigned t = 0; t < count; t++) warps[t / 32] = {32, 0, 0}, done[t] = false;
        while (block.expected) {
            unsigned long long before = progress;
            for (unsigned i = 0; i < count; i++) {
                threadIdx.x = blockIdx.x % 2 ? count - 1 - i : i;
                if (!done[threadIdx.x]) resume(threadIdx.x);
            }
            if (progress == before) fail("threads wait at different barriers");
        }
        for (unsigned i = 0; i < 1024; i++)
            if (((unsigned char*)shared_memory)[shared + i] != 0xFF) fail("a write past the shared memory");
    }
}

template <class Arguments> static int launch(void (*kernel)(Arguments), void* given, unsigned size, unsigned* shape) {
    static void (*typed)(Arguments);
    typed = kernel;
    if (size == sizeof(Arguments)) run([](void* p) { typed(*(Arguments*)p); }, given, shape[0], shape[1], shape[2]);
    return sizeof(Arguments);
}
}  // namespace shim

#define EXPORT(name)                                                            \
    extern "C" int launch_##name(void* given, unsigned size, unsigned* shape) { \
        return shim::launch(name, given, size, shape);                          \
    }

static void __syncthreads() { shim::wait(shim::block); }
static void __threadfence() {}

template <class T> static T __shfl_xor_sync(unsigned, T value, int distance) {
    memcpy(&value, shim::exchange(value) + (threadIdx.x % 32 ^ distance), sizeof value);
    return value;
}

static unsigned __reduce_add_sync(unsigned, unsigned value) {
    const unsigned long long* values = shim::exchange(value);
    unsigned sum = 0;
    for (int lane = 0; lane < 32; lane++) sum += values[lane];
    return sum;
}

static unsigned __ballot_sync(unsigned, bool vote) {
    const unsigned long long* votes = shim::exchange(vote);
    unsigned bits = 0;
    for (int lane = 0; lane < 32; lane++) bits |= unsigned(votes[lane]) << lane;
    return bits;
}

static void load_aligned(void* target, const void* source, size_t size) {
    if (size_t(source) % size) shim::fail("a misaligned load");
    memcpy(target, source, size);
}
template <class T> static T __ldcs(const T* place) { return *place; }
template <class T> static T __ldcg(const T* place) { return *place; }
template <class T> static T min(T a, T b) { return b < a ? b : a; }
template <class T> static T max(T a, T b) { return a < b ? b : a; }
template <class T> static T atomicAdd(T* place, T value) { return (*place += value) - value; }
static unsigned atomicInc(unsigned* place, unsigned last) {
    unsigned before = *place;
    return *place = before >= last ? 0 : before + 1, before;
}
static float __fdividef(float a, float b) { return a / b; }
static float rsqrtf(float value) { return 1 / sqrtf(value); }
#define __expf expf
static int __popc(unsigned bits) { return __builtin_popcount(bits); }
static float __uint_as_float(unsigned bits) {
    float value;
    return memcpy(&value, &bits, 4), value;
}
static unsigned __float_as_uint(float value) {
    unsigned bits;
    return memcpy(&bits, &value, 4), bits;
}
