// Products of two vectors, entry by entry, one of which passes an activation. The result replaces `values`.
#include "common.cuh"

struct Gating {
    float* values;  // (tokens, stride)
    INT stride;
    const float* others;  // (tokens, other_stride)
    INT other_stride;
    INT tokens;
    INT size;
};

template <class Product> INLINE void gate(const Gating& p, Product product) {
    release_next();
    await_previous();
    int index = blockIdx.x * blockDim.x + threadIdx.x, token = index / p.size, i = index % p.size;
    if (token >= p.tokens) return;
    float& value = p.values[token * p.stride + i];
    value = product(value, p.others[token * p.other_stride + i]);
}

KERNEL(512, 2) gate_heads(Gating p) {
    gate(p, [](float attended, float gate) { return attended * logistic(gate); });
}

KERNEL(512, 2) gate_embedding(Gating p) {
    gate(p, [](float gate, float embedding) { return activate(GELU_TANH, gate, 0) * embedding; });
}
