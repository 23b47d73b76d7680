// Chooses the next token in one block for each row of logits, as castref_engine.sampling does, and reports it to the
// host.
#include "select.cuh"

struct Sample {
    const Request* request;
    const float* logits;  // (T, stride)
    float* weights;       // (T, stride) scratch
    i64 stride;
    const Token* tokens;  // (T,)
    const u64* counts;    // (T, COUNTS)
    i64* reply;           // (T, COUNTS + 1) pinned: the counts, and then the token, or -1 if its logits are not finite
};

struct Itself {
    INLINE float operator()(float weight) const { return weight; }
};

INLINE int draw_token(const Sample& p, const Request& r, int count, float largest) {
    u32 floor = 0 < r.top_k && r.top_k < count ? floor_of_best(p.logits, count, r.top_k) : 0;
    float temperature = r.temperature < 1e-30 ? 1e-30 : r.temperature;
    double total = 0;
    FOR_THREADS(i, count)
        total += p.weights[i] = ordered(p.logits[i]) >= floor ? expf((p.logits[i] - largest) / temperature) : 0;
    total = block_reduce(total, Sum());
    floor = r.top_p < 1 ? highest_floor(p.weights, count, r.top_p * total, Itself()) : 0;

    // Each thread adds up a run of ids, and then looks for the draw in it.
    double* of_thread = (double*)shared_memory;
    int run = (count - 1) / blockDim.x + 1, start = threadIdx.x * run, stop = min(start + run, count);
    double own = 0, before = 0;
    for (int i = start; i < stop; i++) own += ordered(p.weights[i]) >= floor ? p.weights[i] : 0;
    of_thread[threadIdx.x] = own;
    double target = p.tokens[blockIdx.x].draw * block_reduce(own, Sum());
    for (int thread = 0; thread < threadIdx.x; thread++) before += of_thread[thread];
    int chosen = -1;
    for (int i = start; i < stop && before <= target; i++)
        if (p.weights[i] > 0 && ordered(p.weights[i]) >= floor) chosen = i, before += p.weights[i];
    return block_reduce(chosen, Max());
}

KERNEL(1024, 1) sample(Sample p) {
    await_previous();
    Request r = *p.request;
    p.logits += blockIdx.x * p.stride, p.weights += blockIdx.x * p.stride;
    int count = r.vocabulary;
    u64 best = 0;
#pragma unroll 8
    FOR_THREADS(i, count) best = Max()(best, u64(ordered(p.logits[i])) << 32 | ~u32(i));
    int token = ~u32(block_reduce(best, Max()));
    float largest = p.logits[token];
    if (largest - largest != 0) token = -1;
    else if (r.temperature > 0) token = draw_token(p, r, count, largest);
    i64* reply = p.reply + blockIdx.x * (COUNTS + 1);
    if (threadIdx.x <= COUNTS) reply[LANE] = LANE < COUNTS ? i64(p.counts[blockIdx.x * COUNTS + LANE]) : token;
}
