// Turns the router's logits into the experts' weights, one token a block, and lists the experts that it takes.
#include "common.cuh"

struct Route {
    float* scores;  // (T, stride)
    i64 stride;
    INT count;
    INT active;
    INT normalise;
    INT softmax;
    INT units;    // of an expert
    int* chosen;  // (T, active) in order, and -1 after the last
    u64* counts;  // (T, COUNTS)
};

KERNEL(256, 4) route(Route p) {
    // The compiler reads the logits up to four at a time, past their end, so the weights keep their distance.
    float *logits = (float*)shared_memory, *weights = logits + p.count + 4, *scores = p.scores + blockIdx.x * p.stride;
    release_next();
    await_previous();
    float top = MINUS_INFINITY, total = 0, broken = 0;
    FOR_THREADS(i, p.count) logits[i] = scores[i], top = fmaxf(top, scores[i]), broken += scores[i] != scores[i];
    top = block_reduce(top, Max()), broken = block_reduce(broken, Sum());
    FOR_THREADS(i, p.count) {
        int place = 0;
        for (int j = 0; j < p.count; j++) place += logits[j] > logits[i] || (logits[j] == logits[i] && j < i);
        float score = p.softmax ? expf(logits[i] - top) : activate(RS_PLUS, logits[i], 0);
        weights[i] = place < p.active ? score : 0;
        total += p.normalise ? weights[i] : score;
    }
    total = block_reduce(total, Sum());
    FOR_THREADS(i, p.count) scores[i] = broken ? __uint_as_float(0x7FC00000u) : weights[i] / (p.softmax ? total : 1);
    __syncthreads();
    if (threadIdx.x) return;
    int taken = 0, *chosen = p.chosen + blockIdx.x * p.active;
    for (int i = 0; i < p.count && taken < p.active; i++)
        if (scores[i] != 0) chosen[taken++] = i;
    atomicAdd(p.counts + blockIdx.x * COUNTS + ROUTED, u64(taken) * p.units);
    for (; taken < p.active; taken++) chosen[taken] = -1;
}
