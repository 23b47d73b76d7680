// The start of a run: fetches the request from the host's pinned memory, and embeds one token a block.
#include "formats.cuh"

struct Begin {
    const Request* host_request;  // followed by the token ids
    Request* request;
    u64* counts;
    Matrix embedding;
    float* residual;  // (T, columns)
    const float* rates;
    float* rotations;  // (T, head_dim)
    i64 head_dim;
};

KERNEL(512, 1) begin(Begin p) {
    __shared__ i64 asked[2];  // each read of the host's memory crosses the bus, so few threads make one
    release_next();
    await_previous();
    if (threadIdx.x < 2) asked[threadIdx.x] = ((const i64*)p.host_request)[threadIdx.x ? sizeof(Request) / 8 + blockIdx.x : 0];
    if (blockIdx.x == 0 && WARP == 1) {
        if (LANE < sizeof(Request) / 8) ((i64*)p.request)[LANE] = ((const i64*)p.host_request)[LANE];
        if (LANE < 3) p.counts[LANE] = 0;
    }
    __syncthreads();
    FOR_THREADS(word, p.embedding.columns / PER_WORD) {
        Packet<1> packet;
        packet.load(p.embedding.row(asked[1]), p.embedding.columns, word);
#pragma unroll
        for (int j = 0; j < PER_WORD; j++)
            p.residual[blockIdx.x * p.embedding.columns + word * PER_WORD + j] = packet.level(j) * packet.scale();
    }
    FOR_THREADS(i, p.head_dim / 2) {
        double angle = float(asked[0] + blockIdx.x) * p.rates[i];  // rounded to float, as in training
        float* rotation = p.rotations + blockIdx.x * p.head_dim;
        rotation[i] = cos(angle), rotation[p.head_dim / 2 + i] = sin(angle);
    }
}
