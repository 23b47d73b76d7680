// The scores of a graded model's low-bit head, whose rows have one plane each. A block has some rows and one token.
#include "planes.cuh"

struct PlaneHead {
    Graded matrix;  // with null `by_row` and `probe`
    BlockInput x;
    INT tokens;
    INT block_rows;           // at most two for each thread
    const float* row_scales;  // (rows,) times the unit of depth 1
    const float* bias;        // (rows,)
    float* scores;            // (T, stride)
    i64 stride;
};

KERNEL(THREADS, 1) score(PlaneHead p) {
    release_next();
    const Graded& matrix = p.matrix;
    int token = blockIdx.x % p.tokens, start = blockIdx.x / p.tokens * p.block_rows;
    int count = min(p.block_rows, matrix.rows - start);
    float4* memory = shared_memory + QUEUE_BYTES / 16;
    Lists lists(memory + Probed::BYTES / 16, p.block_rows);
    float *row = (float*)lists.end(), *dots = row + spread(matrix.strips() * PLANE_STRIP_COLUMNS);
    float4* digits = (float4*)(dots + matrix.strips() * lists.room);
    float* table = (float*)(digits + matrix.strips() * PLANE_STRIP_COLUMNS / 4);
    clear(lists.counts, row);
    sync_workers();
    if (threadIdx.x == 0) lists.counts[0] = count;
    FOR_THREADS(i, count) lists.put(matrix.planes, 1, i, start + i, i + 1);
    float scales[2], biases[2];
#pragma unroll
    for (int k = 0, i = threadIdx.x; k < 2; k++, i += THREADS)
        if (i < count) scales[k] = p.row_scales[start + i], biases[k] = p.bias[start + i];
    fill_hartley(table, matrix.rotation.odd);
    sync_workers();
    Reading reading(matrix, 0, 0, matrix.strips(), lists, shared_memory);
    Queue queue(reading);
    await_previous();

    Probed probed(p.x, token, {nullptr, nullptr}, matrix.column_scales, matrix.rotation.size, memory, Stage{},
                  [&](int column, const Quad& values) { put_spread(row, column, values); });
    Digits(matrix, probed, row, table, digits, token, 0, Trace{});
    float unit = Digits::unit(probed);
    sync_workers();
    dot_planes(queue, (const uint4*)digits, dots);
    sync_workers();
#pragma unroll
    for (int k = 0, i = threadIdx.x; k < 2; k++, i += THREADS)
        if (i < count)
            p.scores[token * p.stride + start + i] = fmaf(total_dot(reading, dots, i) * unit, scales[k], biases[k]);
}
