// The start of a run: fetches the request from the host's pinned memory, and embeds one token a block.
#include "formats.cuh"

struct Begin {
    const Request* host_request;  // followed by each token's id and draw
    Request* request;
    i64* draws;                   // (T,) the bits of doubles
    u64* counts;                  // (COUNTS,)
    Matrix embedding;
    float* residual;              // (T, columns)
    const float* rates;           // (head_dim / 2,)
    float* rotations;             // (T, head_dim)
    i64 head_dim;
    double gain;                  // of the rotations
};

KERNEL(512, 1) begin(Begin p) {
    constexpr int WORDS = sizeof(Request) / 8;
    __shared__ i64 asked[WORDS + 2];  // each read of the host's memory crosses the bus, so few threads make one
    release_next();
    await_previous();
    if (threadIdx.x < WORDS + 2) {
        i64 word = asked[LANE] = ((const i64*)p.host_request)[LANE + (LANE < WORDS ? 0 : 2 * blockIdx.x)];
        if (LANE == WORDS + 1) p.draws[blockIdx.x] = word;
        if (blockIdx.x == 0 && LANE < WORDS) ((i64*)p.request)[LANE] = word;
        if (blockIdx.x == 0 && LANE < COUNTS) p.counts[LANE] = 0;
    }
    __syncthreads();
    const Request& request = *(const Request*)asked;
    FOR_THREADS(word, p.embedding.columns / PER_WORD) {
        Packet<1> packet;
        packet.load(p.embedding.row(asked[WORDS]), p.embedding.columns, word);
#pragma unroll
        for (int j = 0; j < PER_WORD; j++)
            p.residual[blockIdx.x * p.embedding.columns + word * PER_WORD + j] = packet.level(j) * packet.scale();
    }
    FOR_THREADS(i, p.head_dim / 2) {
        double angle = float(request.position + (request.spread ? 0 : blockIdx.x)) *
                       p.rates[i];  // rounded to float, as in training
        float* rotation = p.rotations + blockIdx.x * p.head_dim;
        rotation[i] = p.gain * cos(angle), rotation[p.head_dim / 2 + i] = p.gain * sin(angle);
    }
}
