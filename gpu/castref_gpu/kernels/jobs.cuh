// What the stages of a graded decode step share. They work on jobs: a token, or in a mixture a token and an expert that
// it takes. Each job has blocks of its own, which read only its planes, so no batch changes its bits.
#pragma once
#include "batch.cuh"
#include "planes.cuh"

constexpr int MOST_OUTLIERS = 8;  // as `OUTLIER_ROWS` of the format

struct Jobs {
    const int* chosen;     // (tokens, active) as `route` lists them; null if the layer is no mixture
    const float* weights;  // (tokens, stride) of the experts
    INT stride;
    INT active;
    INT tokens;

    INLINE int expert(int job) const { return chosen ? chosen[job] : 0; }  // -1 where a token takes too few
};

// All jobs' blocks for the same rows are neighbours, so that they meet in the L2 cache.
struct Job {
    int index, block, token, expert;

    INLINE Job(const Jobs& jobs, const Stage& stage)
        : index(stage.block % (jobs.tokens * jobs.active)),
          block(stage.block / (jobs.tokens * jobs.active)),
          token(index / jobs.active),
          expert(jobs.expert(index)) {}
};

// The input-major half of a product: what its rows' entries pass through, and where their sums go.
struct Summing {
    Graded matrix;
    const float* thresholds;  // of the entries' site, or null
    float* partials;          // (jobs, count, matrix.rotation.size)
    INT count;
    float* outlier_entries;  // (jobs, MOST_OUTLIERS): those that read their rows in bf16, and otherwise zero
    Trace trace;
    Trace depth_trace;
    Trace raising_trace;

    INLINE float* partial(const Job& job, int index) const {
        return partials + (i64(job.index) * count + index) * matrix.rotation.size;
    }
};

// A thread's row of such a product.
struct Entry {
    bool mine = false;
    int row = 0, input = 0, depth = 0;  // in its expert, and at its site
    GradedRow graded;
    float threshold = 0;

    INLINE Entry() {}
    INLINE Entry(const Summing& p, const Job& job, int row, int input)
        : mine(true),
          row(row),
          input(input),
          graded(p.matrix, job.expert * p.matrix.rows + row),
          threshold(p.thresholds ? p.thresholds[input] : 0) {}

    // A whole warp calls this. Of the blocks that share a row, one `reports` it.
    INLINE void choose(const Summing& p, const Job& job, float value, bool whole, float scale, const Lists& lists,
                       bool reports, const Stage& stage) {
        value = mine ? sparsified(value, whole ? 0 : threshold) : 0;
        depth = mine ? graded.depth(value, scale) : 0;
        float factor = depth ? __fmul_rn(value, graded.scale(depth)) : 0;
        lists.add(p.matrix.planes, depth, row, __float_as_uint(factor));
        if (!(mine && reports)) return;
        if (graded.outlier)
            stage.send(p.outlier_entries + job.index * MOST_OUTLIERS + graded.outlier - 1, depth == DEPTHS ? value : 0);
        p.trace.record(job.token, input, value);
        p.depth_trace.record(job.token, job.expert * p.matrix.rows + row, depth);
    }

    // After a barrier.
    INLINE void note(const Summing& p, const Job& job, const Reading& reading, bool dense) const {
        if (mine && p.raising_trace.values)
            p.raising_trace.record(job.token, job.expert * p.matrix.rows + row, reading.lists.raising());
        if (mine && dense) reading.read_the_rest(row, depth);
    }
};

// Sends a spread row's values(column), four at a time, with the factors' scale undone and the rotation's applied.
template <class Values>
INLINE void send_sums(float* partial, int columns, const Graded& matrix, const Lists& lists, const Stage& stage,
                      Values values) {
#pragma unroll 1
    FOR_THREADS(quad, columns / 4) {
        Quad sums = values(4 * quad);
#pragma unroll
        for (int k = 0; k < 4; k++) sums.of[k] *= __fmul_rn(lists.lowering(), matrix.rotation.gain());
        stage.send(partial + 4 * quad, sums);
    }
}

// One thread calls this, for a block with so many rows.
INLINE void tally_planes(const Graded& matrix, const Lists& lists, int rows, bool dense) {
    tallies::add(0, PLANES, u32(lists.planes()) * matrix.columns);
    tallies::add(0, BYTES, u32(dense ? DEPTHS * rows : lists.planes()) * (matrix.rotation.size / 4));
}

// A warp of each block shares the work of bringing a vector into L2. It may be null.
template <class T> INLINE void prefetch_vector(const T* vector, int count) {
    int lines = vector ? (count * int(sizeof(T)) + 127) / 128 : 0;
#pragma unroll 1
    for (int line = blockIdx.x + gridDim.x * LANE; line < lines; line += 32 * gridDim.x)
        prefetch_line((const char*)vector + 128 * line);
}

INLINE void prefetch_rows(const Graded& matrix, const BlockInput& x) {
    prefetch_vector(matrix.by_row, matrix.rows), prefetch_vector(matrix.outlier_of_row, matrix.rows);
    prefetch_vector(matrix.probe, 4 + x.size);
}

// A stage as a launch of its own. It may start early, and its vectors can then come from memory while it waits.
template <class Arguments> INLINE Stage begin_alone(const Arguments& p) {
    release_next();
    if (WARP == WORKING_WARPS - 1) prefetch_vectors(p);
    return Stage{int(blockIdx.x), shared_memory};
}

// Likewise one that tallies.
template <class Arguments> INLINE void run_and_tally(const Arguments& p) {
    Stage stage = begin_alone(p);
    tallies::clear(), work(p, stage);
    tallies::hand_in(p.counts + stage.block % (p.jobs.tokens * p.jobs.active) / p.jobs.active * COUNTS);
}
