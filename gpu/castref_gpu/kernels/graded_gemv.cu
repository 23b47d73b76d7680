// The product with `qkv`, `attention_out` or a gate. A block has some rows and some strips, and rotates within strips.
#include "jobs.cuh"

struct GradedGemv {
    Summing sums;
    Jobs jobs;
    BlockInput block;
    const float* x;  // (T, x_stride), or null for the block's input after its norm
    INT x_stride;
    INT block_rows;  // at most two for each thread
    INT block_strips;
    INT column_blocks;  // which share the same rows
    INT dense;
    u64* counts;  // (T, COUNTS)
};

INLINE void prefetch_vectors(const GradedGemv& p) {
    prefetch_rows(p.sums.matrix, p.block), prefetch_vector(p.sums.thresholds, p.sums.matrix.rows);
    if (!p.x) prefetch_vector(p.block.gain, p.block.size);
}

INLINE void work(const GradedGemv& p, const Stage& stage) {
    constexpr int ROUNDS = 2;
    stage.await_launch();
    const Graded& matrix = p.sums.matrix;
    Job job(p.jobs, stage);
    if (job.expert < 0) return;
    int row_block = job.block / p.column_blocks, first_strip = job.block % p.column_blocks * p.block_strips;
    int start = row_block * p.block_rows, count = min(p.block_rows, matrix.rows - start);
    float4* memory = stage.memory + QUEUE_BYTES / 16;
    Lists lists(memory + Probed::BYTES / 16, p.block_rows);
    Reading reading(matrix, job.expert, first_strip, p.block_strips, lists, stage.memory);
    float *row = (float*)lists.end(), *inputs = row + spread(p.block_strips * PLANE_STRIP_COLUMNS);
    int columns = reading.pieces * PIECE_COLUMNS;

    auto place = [&](int k) { return int(threadIdx.x) + k * THREADS; };
    Entry entries[ROUNDS];
    float gains[ROUNDS];
#pragma unroll
    for (int k = 0; k < ROUNDS; k++) {
        if (place(k) < count) entries[k] = Entry(p.sums, job, start + place(k), start + place(k));
        gains[k] = entries[k].mine && !p.x && p.block.gain ? p.block.gain[start + place(k)] : 1;
    }
    clear(lists.counts, inputs);
    Probed probed(p.block, job.token, {matrix.probe, nullptr}, nullptr, p.block.size, memory, stage,
                  [&](int column, const Quad& values) {
                      if (!p.x && column >= start && column < start + count) *(Quad*)(inputs + column - start) = values;
                  });
    float norm = 0, scale = 0;
    if (place(0) - LANE < count) norm = probed.norm(), scale = probed.scale(0);
    Floats<1> values[ROUNDS];
    stage.receive(
        values, [&](int k) { return p.x && entries[k].mine; },
        [&](int k) { return p.x + job.token * p.x_stride + start + place(k); });
#pragma unroll
    for (int k = 0; k < ROUNDS; k++) {
        if (k * THREADS >= p.block_rows || place(k) - LANE >= count) break;
        float value = values[k].of[0];
        if (!p.x && entries[k].mine) value = __fmul_rn(__fmul_rn(inputs[place(k)], norm), gains[k]);
        entries[k].choose(p.sums, job, value, probed.whole, scale, lists, first_strip == 0, stage);
    }
    sync_workers();

#pragma unroll
    for (int k = 0; k < ROUNDS; k++) entries[k].note(p.sums, job, reading, p.dense);
    sum_planes(reading, (int*)row);
    sync_workers();
    hadamard<true>(row, columns, min(matrix.rotation.part(), PLANE_STRIP_COLUMNS));
    send_sums(p.sums.partial(job, row_block) + first_strip * PLANE_STRIP_COLUMNS, columns, matrix, lists, stage,
              [&](int column) { return *(const Quad*)(row + spread(column)); });
    if (threadIdx.x == THREADS - 1 && first_strip == 0) {
        tally_planes(matrix, lists, count, p.dense);
        tallies::add(0, SPARED, u32(count - lists.rows()) * matrix.columns);
    }
}

#if !PERSISTENT
KERNEL(THREADS, 1) gemv(GradedGemv p) {
    KNOWN_FIELDS
    run_and_tally(p);
}
#endif
