// Turns the router's logits into the experts' weights, one token a block, and lists the experts that it takes.
#include "common.cuh"

struct Route {
    float* scores;  // (T, stride)
    i64 stride;
    INT count;
    INT active;
    INT shared;  // the last so many experts, which are always taken
    INT normalise;
    INT softmax;
    const float* scales;  // (count,) on the weights, or null
    INT units;            // of an expert
    int* chosen;          // (T, active) in order, and -1 after the last
    u64* counts;          // (T, COUNTS)
};

KERNEL(256, 4) route(Route p) {
    // The compiler reads the logits up to four at a time, past their end, so the weights keep their distance.
    float *logits = (float*)shared_memory, *weights = logits + p.count + 4, *scores = p.scores + blockIdx.x * p.stride;
    release_next();
    await_previous();
    int routed = p.count - p.shared;
    float top = MINUS_INFINITY, total = 0, broken = 0;
    FOR_THREADS(i, p.count) {
        logits[i] = scores[i], broken += scores[i] != scores[i];
        if (i < routed) top = fmaxf(top, scores[i]);
    }
    top = block_reduce(top, Max()), broken = block_reduce(broken, Sum());
    FOR_THREADS(i, routed) {
        int place = 0;
        for (int j = 0; j < routed; j++) place += logits[j] > logits[i] || (logits[j] == logits[i] && j < i);
        float score = p.softmax ? expf(logits[i] - top) : activate(RS_PLUS, logits[i], 0);
        weights[i] = place < p.active - p.shared ? score : 0;
        total += p.normalise ? weights[i] : score;
    }
    total = block_reduce(total, Sum());
    FOR_THREADS(i, p.count) {
        float weight = i < routed ? weights[i] / (p.softmax ? total : 1) : logistic(logits[i]);
        scores[i] = weights[i] = broken ? __uint_as_float(0x7FC00000u) : weight * (p.scales ? p.scales[i] : 1);
    }
    __syncthreads();
    if (WARP) return;
    int taken = 0, *chosen = p.chosen + blockIdx.x * p.active;
    for (int first = 0; first < p.count; first += 32) {
        bool takes = first + LANE < p.count && weights[first + LANE] != 0;
        u32 votes = __ballot_sync(ALL_LANES, takes);
        if (int place = taken + __popc(votes & ((1u << LANE) - 1)); takes && place < p.active)
            chosen[place] = first + LANE;
        taken = min(taken + __popc(votes), p.active);
    }
    if (LANE == 0) atomicAdd(p.counts + blockIdx.x * COUNTS + ROUTED, u64(taken) * p.units);
    for (int place = taken + LANE; place < p.active; place += 32) chosen[place] = -1;
}
