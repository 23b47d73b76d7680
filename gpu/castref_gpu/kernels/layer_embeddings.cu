// Each layer's own embedding of a token: a row of a table, joined with a normed projection of the token's embedding.
#include "formats.cuh"

struct LayerEmbeddings {
    const Token* asked;  // (T,)
    Matrix table;
    float* values;      // (T, table.columns): the projections, which become the embeddings
    const float* gain;  // (size,)
    double eps;
    INT layers;
    INT size;  // of one layer's
};

// A block takes one layer of one token.
KERNEL(512, 2) join(LayerEmbeddings p) {
    release_next();
    await_previous();
    int token = blockIdx.x / p.layers, start = blockIdx.x % p.layers * p.size;
    const char* row = p.table.row(p.asked[token].id);
    float *values = p.values + i64(token) * p.table.columns + start, squares = 0;
    FOR_THREADS(i, p.size) squares = fmaf(values[i], values[i], squares);
    float scale = 1 / sqrtf(block_reduce(squares, Sum()) / p.size + float(p.eps));
    FOR_THREADS(i, p.size) {
        Packet<1> packet;
        packet.load(row, (start + i) / PER_WORD);
        float stored = packet.level(u32(start + i) % PER_WORD) * packet.scale() * sqrtf(p.size);
        values[i] = fmaf(values[i] * scale, p.gain[i], stored) * 0.70710678f;
    }
}
