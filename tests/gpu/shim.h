// Runs CUDA kernels on the CPU: blocks one after another, and a block's threads as coroutines that switch at
// barriers and shuffles. Dynamic shared memory starts as NaN and is followed by a guard, and every other block runs
// its threads backwards, so that a missing barrier or a short allocation shows. An asynchronous copy spoils its target
// at once, and lands only when it is waited for. On x86, subnormal floats count as zero, as CuPy compiles them.
// In a launch that starts early, each block gets as far as it can before `await_previous` lets any thread pass.
// The persistent kernel's blocks each have a thread of the host. They take turns, and each runs until it must wait for
// another, so that they lie as far apart as they can.
#include <math.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <utility>
#ifdef BLOCKS_TOGETHER  // these take longer to compile than most kernels
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>
#endif
#ifdef __SSE__
#include <xmmintrin.h>
#endif

#ifdef BLOCKS_TOGETHER
#define OF_BLOCK static thread_local
#else
#define OF_BLOCK static
#endif

#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __shared__ OF_BLOCK
#define __builtin_assume(fact) ((fact) ? void() : shim::fail("a wrong assumption"))

struct alignas(16) float4 {
    float x, y, z, w;
};
struct float2 {
    float x, y;
};
struct alignas(16) uint4 {
    unsigned x, y, z, w;
};
struct Index {
    unsigned x;
};
OF_BLOCK Index threadIdx, blockIdx;
static Index blockDim, gridDim;
alignas(128) OF_BLOCK float4 shared_memory[1 << 14];

namespace shim {
struct Barrier {
    unsigned expected, arrived, round;
};
OF_BLOCK jmp_buf scheduler, threads[1024];  // swapcontext would make a system call at every switch
OF_BLOCK char stacks[1024][1 << 15];
OF_BLOCK bool started[1024], done[1024], polling;
OF_BLOCK Barrier block, warps[32];
OF_BLOCK unsigned long long mailbox[2][1024], progress;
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

// Tells the host that a block starts early, or that its wait is over. Null if the launch does not start early.
enum Moment { STARTED, AWAITED, ENDED_UNAWAITED };
static void (*report)(Moment);
static bool early, awaited;

static void await_previous() {
    if (early) awaited = true, progress++;
    while (early) pause();
}

static void sync_first(unsigned threads) {
    OF_BLOCK Barrier first;
    first.expected = threads, wait(first);
}

// Stand-ins for stage.cuh.
constexpr unsigned MOST_POLLS = 100000;
static void let_others_run() { polling = true, pause(); }
template <class T> static void load_fresh(T& values, const float* place) {
    if (size_t(place) % alignof(T)) fail("a misaligned load");
    memcpy(&values, place, sizeof values);
}
template <class T> static void store_fresh(float* place, const T& values) {
    if (size_t(place) % alignof(T)) fail("a misaligned store");
    memcpy(place, &values, sizeof values);
}

// Stand-ins for ring.cuh.
struct Release {
    unsigned threads, arrived, laps;

    void start(unsigned warps) { threads = 32 * warps, arrived = laps = 0; }
    void arrive() {
        if (progress++, ++arrived == threads) arrived = 0, laps++;
    }
    bool is_open(unsigned lap) { return laps % 2 != lap; }
    void await(unsigned lap) {
        while (laps % 2 == lap) pause();
    }
};

OF_BLOCK unsigned copies_under_way;
static unsigned long long bytes_copied;
static void finish_copies() {}

struct Arrival {
    struct {
        char* target;
        const char* source;
        unsigned size;
    } copies[256];
    unsigned warps, count, closers, laps;
    int unannounced;  // bytes

    void start(unsigned fetchers) { warps = fetchers, count = closers = laps = unannounced = 0; }
    int copy(bool wanted, char* target, const char* source, unsigned size) {
        if (wanted) {
            if ((size_t(target) | size_t(source) | size) % 16 || !size) fail("a misaligned copy");
            memset(target, 0xFF, size);
            copies[count++] = {target, source, size}, unannounced += size, copies_under_way++, bytes_copied += size;
        }
        const unsigned long long* sizes = exchange(wanted ? size : 0);
        unsigned bytes = 0;
        for (int lane = 0; lane < 32; lane++) bytes += sizes[lane];
        return bytes;
    }
    void close(unsigned bytes) {
        if (threadIdx.x % 32 == 0) closers++, unannounced -= bytes, progress++;
        if (closers > warps) fail("a slot filled again before it was read");
    }
    void await(unsigned lap) {
        for (; laps % 2 == lap; pause()) {
            if (closers < warps) continue;
            if (unannounced) fail("copies of other sizes than were announced");
            for (unsigned i = 0; i < count; i++) memcpy(copies[i].target, copies[i].source, copies[i].size);
            copies_under_way -= count, count = closers = 0, laps++, progress++;
            return;
        }
    }
};

// Stand-ins for planes.cuh. A thread's copies land when it waits for their group.
struct Copies {
    struct {
        char* target;
        const void* source;
        unsigned group;
    } pending[64];
    unsigned started, landed, groups;
};
OF_BLOCK Copies own_copies[1024];

static void start_copy(bool wanted, char* place, unsigned flip, int offset, const uint4* first, unsigned index) {
    if (!wanted) return;
    const uint4* source = first + index;
    char* target = (char*)(size_t(place) ^ flip) + offset;
    Copies& own = own_copies[threadIdx.x];
    if ((size_t(target) | size_t(source)) % 16) fail("a misaligned copy");
    memset(target, 0xFF, 16);
    own.pending[own.started++ % 64] = {target, source, own.groups}, copies_under_way++, bytes_copied += 16;
}
static void close_copies() { own_copies[threadIdx.x].groups++; }
template <int LEFT> static void await_copies() {
    Copies& own = own_copies[threadIdx.x];
    for (; own.landed != own.started && own.groups - own.pending[own.landed % 64].group > LEFT; own.landed++)
        memcpy(own.pending[own.landed % 64].target, own.pending[own.landed % 64].source, 16), copies_under_way--;
}

// prmt, in which the top bit of a selector asks for the byte's sign.
static unsigned pick_bytes(unsigned low, unsigned high, unsigned selectors) {
    unsigned long long bytes = (unsigned long long)high << 32 | low;
    unsigned result = 0;
    for (int i = 0; i < 4; i++) {
        unsigned byte = bytes >> 8 * (selectors >> 4 * i & 7) & 255;
        result |= (selectors >> 4 * i & 8 ? byte / 128 * 255 : byte) << 8 * i;
    }
    return result;
}

// mma.m16n8k32 for signed bytes.
static void multiply_bytes(int* sums, const unsigned* a, unsigned b0, unsigned b1) {
    OF_BLOCK signed char operands[2][32][24][32];  // for each warp: the rows of a, and then the columns of b
    Barrier& warp = warps[threadIdx.x / 32];
    auto rows = operands[warp.round % 2][threadIdx.x / 32];
    const unsigned g = threadIdx.x % 32 / 4, q = threadIdx.x % 4, own[3][2] = {{a[0], a[2]}, {a[1], a[3]}, {b0, b1}};
    for (int i = 0; i < 6; i++) memcpy(rows[i / 2 * 8 + g] + i % 2 * 16 + 4 * q, &own[i / 2][i % 2], 4);
    wait(warp);
    for (int i = 0; i < 4; i++)
        for (int k = 0; k < 32; k++) sums[i] += rows[i / 2 * 8 + g][k] * rows[16 + 2 * q + i % 2][k];
}

// The value of a float's bits, for the instructions that do take subnormals.
static double exactly(unsigned bits) {
    float value;
    memcpy(&value, &bits, 4);
    return bits & 0x7F800000 ? value : (bits & 0x7FFFFF) * (bits >> 31 ? -0x1p-149 : 0x1p-149);
}

// mma.m16n8k16 for bf16. Of each row of a and column of b, lane 4 g + q holds the pairs q and q + 4.
static void multiply(float* sums, const unsigned* upper, const unsigned* lower, const unsigned* b) {
    OF_BLOCK double operands[2][1024][3][4];
    Barrier& warp = warps[threadIdx.x / 32];
    auto lanes = operands[warp.round % 2] + threadIdx.x / 32 * 32;
    const unsigned *own[3] = {upper, lower, b}, lane = threadIdx.x % 32;
    for (int i = 0; i < 12; i++) lanes[lane][i / 4][i % 4] = exactly(own[i / 4][i / 2 % 2] >> i % 2 * 16 << 16);
    wait(warp);
    for (int i = 0; i < 4; i++) {
        double sum = sums[i];
        for (int k = 0; k < 16; k++)
            sum += lanes[lane / 4 * 4 + k / 4][i / 2][k % 4] * lanes[(lane % 4 * 2 + i % 2) * 4 + k / 4][2][k % 4];
        sums[i] = sum;
    }
}

static void load_matrices(unsigned* pairs, const unsigned short* row, bool transposed) {
    if (size_t(row) % 16) fail("a misaligned matrix");
    auto rows = (const unsigned short* const*)exchange(row);
    unsigned g = threadIdx.x % 32 / 4, q = threadIdx.x % 4 * 2;
    for (int m = 0; m < 4; m++, rows += 8)
        pairs[m] = transposed ? rows[q][g] | rows[q + 1][g] << 16 : rows[g][q] | rows[g][q + 1] << 16;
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

// wait_for_others() is called when the block can go no further without another's results.
template <class Wait> static void run_block(unsigned index, unsigned shared, Wait wait_for_others) {
#ifdef __SSE__
    struct Flushing {
        unsigned before = _mm_getcsr();
        Flushing() { _mm_setcsr(before | 0x8040); }  // FTZ and DAZ
        ~Flushing() { _mm_setcsr(before); }
    } flushing;
#endif
    unsigned count = blockDim.x;
    memset(shared_memory, 0xFF, shared + 1024);
    blockIdx.x = index, block = {count, 0, 0};
    for (unsigned t = 0; t < count; t++) warps[t / 32] = {32, 0, 0}, done[t] = false;
    early = report, awaited = false;
    if (early) report(STARTED);
    while (block.expected) {
        unsigned long long before = progress;
        polling = false;
        for (unsigned i = 0; i < count; i++) {
            threadIdx.x = index % 2 ? count - 1 - i : i;
            if (!done[threadIdx.x]) resume(threadIdx.x);
        }
        if (progress != before) continue;
        if (polling) wait_for_others();
        else if (early && awaited) early = false, report(AWAITED);
        else fail("threads wait at different barriers");
    }
    if (early) report(ENDED_UNAWAITED);
    if (copies_under_way) fail("a copy that nothing waited for");
    for (unsigned i = 0; i < 1024; i++)
        if (((unsigned char*)shared_memory)[shared + i] != 0xFF) fail("a write past the shared memory");
}

#ifdef BLOCKS_TOGETHER
static void run(unsigned shared) {
    std::mutex mutex;
    std::condition_variable changed;
    std::vector<bool> ended(gridDim.x);
    unsigned turn = 0, seed = 1;
    auto pass_on = [&] {  // to any block that has not ended, so that some fall far behind
        turn = rand_r(&seed) % gridDim.x;
        for (unsigned tries = 0; tries < gridDim.x && ended[turn]; tries++) turn = (turn + 1) % gridDim.x;
        changed.notify_all();
    };
    std::vector<std::thread> hosts;
    for (unsigned index = 0; index < gridDim.x; index++)
        hosts.emplace_back([&, index] {
            std::unique_lock<std::mutex> lock(mutex);
            auto await_turn = [&] { changed.wait(lock, [&] { return turn == index; }); };
            await_turn();
            run_block(index, shared, [&] { pass_on(), await_turn(); });
            ended[index] = true, pass_on();
        });
    for (std::thread& host : hosts) host.join();
}
#else
static void run(unsigned shared) {
    for (unsigned index = 0; index < gridDim.x; index++)
        run_block(index, shared, [] { fail("a wait for another block"); });
}
#endif

template <class Arguments> static int launch(void (*kernel)(Arguments), void* given, unsigned size, unsigned* shape) {
    static void (*typed)(Arguments);
    typed = kernel, body = [](void* p) { typed(*(Arguments*)p); };
    arguments = given, gridDim.x = shape[0], blockDim.x = shape[1], bytes_copied = 0;
    if (size == sizeof(Arguments)) run(shape[2]);
    return sizeof(Arguments);
}
}  // namespace shim

#define VISIBLE extern "C" __attribute__((visibility("default")))
#define EXPORT(name)                                                                                       \
    VISIBLE int launch_##name(void* given, unsigned size, unsigned* shape, void (*report)(shim::Moment)) { \
        return shim::report = report, shim::launch(name, given, size, shape);                              \
    }

// By the copies of the last launch.
VISIBLE int bytes_copied() { return shim::bytes_copied; }

static void __trap() { shim::fail("a value that never comes"); }
static void __syncthreads() { shim::wait(shim::block); }
static void __syncwarp() { shim::wait(shim::warps[threadIdx.x / 32]); }
static void __threadfence() {}
static bool __isShared(const void* place) { return size_t((char*)place - (char*)shared_memory) < sizeof shared_memory; }

static int __syncthreads_count(bool vote) {
    OF_BLOCK bool votes[2][1024];
    bool* own = votes[shim::block.round % 2];
    own[threadIdx.x] = vote, __syncthreads();
    int count = 0;
    for (unsigned t = 0; t < blockDim.x; t++) count += own[t];
    return count;
}

template <class T> static T __shfl_xor_sync(unsigned, T value, int distance) {
    memcpy(&value, shim::exchange(value) + (threadIdx.x % 32 ^ distance), sizeof value);
    return value;
}

template <class T> static T __shfl_sync(unsigned, T value, int lane) {
    memcpy(&value, shim::exchange(value) + lane, sizeof value);
    return value;
}

static int __reduce_add_sync(unsigned, int value) {
    const unsigned long long* values = shim::exchange(value);
    int sum = 0;
    for (int lane = 0; lane < 32; lane++) sum += values[lane];
    return sum;
}

static unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
    return shim::pick_bytes(low, high, selectors & 0x7777);
}

static int __reduce_max_sync(unsigned, int value) {
    const unsigned long long* values = shim::exchange(value);
    for (int lane = 0; lane < 32; lane++) value = int(values[lane]) > value ? values[lane] : value;
    return value;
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
template <class T> static T min(T a, T b) { return b < a ? b : a; }
template <class T> static T max(T a, T b) { return a < b ? b : a; }
template <class T> static T atomicAdd(T* place, T value) { return (*place += value) - value; }
static void atomicMax(int* place, int value) { *place = max(*place, value); }
static unsigned atomicExch(unsigned* place, unsigned value) { return std::exchange(*place, value); }
static unsigned atomicInc(unsigned* place, unsigned last) {
    unsigned before = *place;
    return *place = before >= last ? 0 : before + 1, before;
}
static float __fdividef(float a, float b) { return a / b; }
static float __fmul_rn(float a, float b) { return a * b; }
static float __fadd_rn(float a, float b) { return a + b; }
static float rsqrtf(float value) { return 1 / sqrtf(value); }
static float cospif(float value) { return cos(M_PI * value); }
static int __float2int_rn(float value) { return value == value ? lrintf(value) : 0; }
#define __expf expf
#define __logf logf
static int __popc(unsigned bits) { return __builtin_popcount(bits); }
static float __uint_as_float(unsigned bits) {
    float value;
    return memcpy(&value, &bits, 4), value;
}
static unsigned __float_as_uint(float value) {
    unsigned bits;
    return memcpy(&bits, &value, 4), bits;
}
