// Adds up a product's partial sums, ends their rotation, and adds the outlier rows. It adds up a token's experts too.
#include "jobs.cuh"

struct GradedFinish {
    PartSums sums;
    Graded matrix;
    Jobs jobs;
    const float* outlier_entries;  // as in `Summing`
    const float* bias;             // (columns,) or null
    const float* residual;         // like `out`, or null
    float* out;                    // (T, out_stride)
    INT out_stride;
};

INLINE void prefetch_vectors(const GradedFinish& p) {
    prefetch_vector(p.matrix.column_scales, p.matrix.columns), prefetch_vector(p.bias, p.matrix.columns);
    prefetch_vector(p.matrix.outliers, p.matrix.outlier_count * p.matrix.columns);
}

INLINE void work(const GradedFinish& p, const Stage& stage) {
    stage.await_launch();
    const Graded& matrix = p.matrix;
    int token = stage.block % p.jobs.tokens, block = stage.block / p.jobs.tokens;
    int column = p.sums.column(block * p.sums.block_results + threadIdx.x), place = token * p.out_stride + column;
    bool mine = threadIdx.x < p.sums.results(block) && column < matrix.columns;
    auto has_residual = [&](int) { return mine && p.residual; };
    auto residual_at = [&](int) { return p.residual + place; };
    Floats<1> residual[1];
    stage.ask(residual, has_residual, residual_at);
    float total = mine && p.bias ? p.bias[column] : 0, outliers[MOST_OUTLIERS], *entries = (float*)stage.memory;
#pragma unroll
    for (int k = 0; k < MOST_OUTLIERS; k++)
        outliers[k] = mine && k < matrix.outlier_count ? to_float(matrix.outliers[k * matrix.columns + column]) : 0;
#pragma unroll 1
    for (int own = 0; own < p.jobs.active; own++) {
        int job = token * p.jobs.active + own, expert = p.jobs.expert(job);
        if (expert < 0) continue;
        float scale = mine ? matrix.column_scales[expert * matrix.rotation.size + column] : 0;
        if (own) sync_workers();
        if (int k = THREADS - 1 - threadIdx.x; k < matrix.outlier_count) {  // the last warp has least to gather
            bool is_experts = !p.jobs.chosen || matrix.outlier_rows[k] / matrix.rows == expert;
            entries[k] = stage.receive(is_experts, p.outlier_entries + job * MOST_OUTLIERS + k);
        }
        total = fmaf(p.sums.finish(job, block, stage.memory + MOST_OUTLIERS / 4, stage), scale, total);
#pragma unroll
        for (int k = 0; k < MOST_OUTLIERS; k++)
            if (k < matrix.outlier_count) total = fmaf(entries[k], outliers[k], total);
    }
    stage.settle(residual, has_residual, residual_at);
    if (mine) stage.send(p.out + place, __fadd_rn(total, residual[0].of[0]));
}

#if !PERSISTENT
KERNEL(THREADS, 1) finish(GradedFinish p) {
    KNOWN_FIELDS
    work(p, begin_alone(p));
}
#endif
