// The start of a run: fetches the request from the host's pinned memory, and embeds one token a block.
#include "formats.cuh"

struct Begin {
    const Request* host_request;  // followed by each token's id and draw
    Request* request;
    i64* draws;                   // (T,) the bits of doubles
    u64* counts;                  // (COUNTS,)
    Matrix embedding;
    double scale;                 // of the embedding
    const float* by_position;     // (context, columns) learned positions, or null
    float* residual;              // (T, columns)
    float* output;                // (T, columns) to be cleared, or null
    const float* rates;           // (2, kinds, head_dim / 2): for a short text, and for a long one
    const double* gains;          // (kinds, head_dim / 2)
    float* rotations;             // (kinds, chunk, head_dim)
    INT kinds;
    INT chunk;
    INT head_dim;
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
    i64 position = request.position + (request.spread ? 0 : blockIdx.x);
    int columns = p.embedding.columns, pairs = p.head_dim / 2;
    FOR_THREADS(word, columns / PER_WORD) {
        Packet<1> packet;
        packet.load(p.embedding.row(asked[WORDS]), columns, word);
#pragma unroll
        for (int j = 0; j < PER_WORD; j++) {
            int column = word * PER_WORD + j;
            float added = p.by_position ? p.by_position[position * columns + column] : 0;
            p.residual[blockIdx.x * columns + column] = packet.level(j) * packet.scale() * float(p.scale) + added;
            if (p.output) p.output[blockIdx.x * columns + column] = 0;
        }
    }
    FOR_THREADS(i, p.kinds * pairs) {
        // The angle is rounded to float, as in training.
        double angle = float(position) * p.rates[request.long_rope * p.kinds * pairs + i];
        float* rotation = p.rotations + (i / pairs * p.chunk + blockIdx.x) * p.head_dim + i % pairs;
        rotation[0] = p.gains[i] * cos(angle), rotation[pairs] = p.gains[i] * sin(angle);
    }
}
