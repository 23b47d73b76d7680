// The start of a forward pass: fetches the request from the host's pinned memory, and embeds one token a block.
#include "formats.cuh"

// As `Tables` of castref_engine.rope.
struct Ropes {
    const float* rates;   // (2, pairs): for a short text, and for a long one
    const double* gains;  // (pairs,)
    const i64* columns;   // (2, pairs): of each pair's cosine, and of its sine
    INT pairs;
    float* rotations;  // (T, 2 * pairs)
};

struct Begin {
    const Request* host_request;  // followed by the tokens
    Request* request;
    Token* tokens;  // (T,)
    u64* counts;    // (T, COUNTS)
    Matrix embedding;
    double scale;              // of the embedding
    const float* by_position;  // (context, columns) learned positions, or null
    float* residual;           // (T, columns)
    float* output;             // (T, columns) to be cleared, or null
    Ropes ropes;
};

KERNEL(512, 1) begin(Begin p) {
    constexpr int WORDS = sizeof(Request) / 8, OWN_WORDS = sizeof(Token) / 8;
    __shared__ i64 asked[OWN_WORDS];  // each read of the host's memory crosses the bus, so few threads make one
    release_next();
    await_previous();
    if (threadIdx.x < WORDS + OWN_WORDS) {
        int own = LANE - WORDS;
        i64 word = ((const i64*)p.host_request)[LANE + (own < 0 ? 0 : OWN_WORDS * blockIdx.x)];
        if (own >= 0) asked[own] = ((i64*)(p.tokens + blockIdx.x))[own] = word;
        else if (blockIdx.x == 0) ((i64*)p.request)[LANE] = word;
        if (LANE < COUNTS) p.counts[blockIdx.x * COUNTS + LANE] = 0;
    }
    __syncthreads();
    const Token& token = *(const Token*)asked;
    i64 position = token.position;
    int columns = p.embedding.columns, pairs = p.ropes.pairs;
    FOR_THREADS(word, columns / PER_WORD) {
        Packet<1> packet;
        packet.load(p.embedding.row(token.id), word);
#pragma unroll
        for (int j = 0; j < PER_WORD; j++) {
            int column = word * PER_WORD + j;
            float added = p.by_position ? p.by_position[position * columns + column] : 0;
            p.residual[blockIdx.x * columns + column] = packet.level(j) * packet.scale() * float(p.scale) + added;
            if (p.output) p.output[blockIdx.x * columns + column] = 0;
        }
    }
    float* rotations = p.ropes.rotations + blockIdx.x * 2 * pairs;
    FOR_THREADS(i, pairs) {
        // The angle is rounded to float, as in training.
        double angle = float(position) * p.ropes.rates[token.long_rope * pairs + i], gain = p.ropes.gains[i];
        i64 of_cosine = p.ropes.columns[i], of_sine = p.ropes.columns[pairs + i];
        rotations[of_cosine] = gain * cos(angle), rotations[of_sine] = gain * sin(angle);
    }
}
