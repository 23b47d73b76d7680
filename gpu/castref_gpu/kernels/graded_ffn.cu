// A graded FFN after its gate's product. A block's units are a run of the gate's results. Their activations choose the
// depths of their rows of `up`, and their products those of `down`, whose sum the block rotates whole.
#include "jobs.cuh"

struct GradedUnits {
    PartSums gates;
    const float* gate_scales;  // (experts, gates.columns), or null for LoPA, whose U has made the gates
    Graded up;                 // null planes in a two-matrix layer
    Summing down;
    Jobs jobs;
    BlockInput block;
    INT activation;
    INT up_activation;
    INT dense;
    u64* counts;                        // (T, COUNTS)
    const float* threshold;             // (d_ff,). All that follow may be null.
    const float* gate_bias;             // (d_ff,)
    const float* up_bias;               // (d_ff,)
    const float* input_threshold;       // (d_model,) site X, for LoPA's G x
    const float* activation_threshold;  // (d_ff,) site G
    Trace activation_trace;
    Trace depth_trace;
    Trace rotated_trace;
};

INLINE void prefetch_vectors(const GradedUnits& p) {
    const float* by_unit[] = {p.threshold,       p.gate_bias,  p.up_bias, p.activation_threshold,
                              p.down.thresholds, p.gate_scales};
#pragma unroll
    for (const float* vector : by_unit) prefetch_vector(vector, p.down.matrix.rows);
    prefetch_rows(p.down.matrix, p.block);
    if (p.up.planes.data) prefetch_rows(p.up, p.block), prefetch_vector(p.up.column_scales, p.up.columns);
}

// LoPA's G x gives unit i entry i modulo D of the input.
INLINE float bypass(const GradedUnits& p, int token, int unit, float norm, bool whole, const Stage& stage) {
    int column = unit % p.block.size;
    float value = __fmul_rn(stage.receive(true, p.block.values + token * p.block.stride + column), norm);
    value = __fmul_rn(value, p.block.gain ? p.block.gain[column] : 1);
    return sparsified(value, whole || !p.input_threshold ? 0 : p.input_threshold[column]);
}

INLINE void work(const GradedUnits& p, const Stage& stage) {
    stage.await_launch();
    const Graded& down = p.down.matrix;
    const Rotation& rotation = down.rotation;
    Job job(p.jobs, stage);
    if (job.expert < 0) return;
    bool gated = p.up.planes.data;
    // The input is rotated where the queue will be, and the sums of `down` take the place of its digits.
    float* input = (float*)stage.memory;
    float4* memory = stage.memory + max(QUEUE_BYTES, 4 * spread(rotation.size)) / 16;
    Lists up_lists(memory + Probed::BYTES / 16, p.gates.block_results), down_lists(up_lists.end(), up_lists.room);
    float *row = (float*)down_lists.end(), *dots = row + spread(down.strips() * PLANE_STRIP_COLUMNS);
    float4* digits = down_lists.end();
    float* table = dots + down.strips() * up_lists.room;
    float4* for_gates = (float4*)table + (rotation.odd + 3) / 4;

    int place = threadIdx.x, own = p.gates.column(job.block * p.gates.block_results + place);
    int unit = job.expert * down.rows + own, results = p.gates.results(job.block);
    bool mine = place < results && own < down.rows, has_units = place - LANE < results;
    auto read = [&](const float* vector, int i) { return mine && vector ? vector[i] : 0; };
    float threshold = read(p.threshold, unit), gate_bias = read(p.gate_bias, unit), up_bias = read(p.up_bias, unit);
    float at_gate = read(p.activation_threshold, unit),
          gate_scale = read(p.gate_scales, job.expert * p.gates.columns + own);
    float weight = p.jobs.chosen ? p.jobs.weights[job.token * p.jobs.stride + job.expert] : 1;
    GradedRow up_row = mine && gated ? GradedRow(p.up, unit) : GradedRow();
    Entry entry = mine ? Entry(p.down, job, own, unit) : Entry();

    // The input came a stage ago, so this is done while the last gates are on their way.
    clear(up_lists.counts, row), fill_hartley(table, rotation.odd);
    Probed probed(p.block, job.token, {down.probe, gated ? p.up.probe : nullptr},
                  gated ? p.up.column_scales + job.expert * rotation.size : nullptr, rotation.size, memory, stage,
                  [&](int column, const Quad& values) { put_spread(input, column, values); });
    if (gated) Digits(p.up, probed, input, table, digits, job.token, job.expert * rotation.size, p.rotated_trace);
    float dot_unit = 0, up_scale = 0, down_scale = 0;
    if (has_units) down_scale = probed.scale(0);
    if (has_units && gated) dot_unit = Digits::unit(probed), up_scale = probed.scale(1);
    bool whole = probed.whole;

    float value = p.gates.finish(job.index, job.block, for_gates, stage);
    if (p.gate_scales) value = fmaf(value, gate_scale, gate_bias);
    else if (mine)
        value = __fadd_rn(__fadd_rn(value, bypass(p, job.token, own, probed.norm(), whole, stage)), gate_bias);
    value = mine ? sparsified(activate(p.activation, value, threshold), whole ? 0 : at_gate) : 0;
    int depth = gated && mine ? up_row.depth(value, up_scale) : value != 0;
    if (mine) p.activation_trace.record(job.token, unit, value);
    if (gated) {
        if (has_units) up_lists.add(p.up.planes, depth, own, place + 1);
        sync_workers();
        Reading reading(p.up, job.expert, 0, down.strips(), up_lists, stage.memory);
        if (mine && p.dense) reading.read_the_rest(own, depth);
        Queue queue(reading);
        dot_planes(queue, (const uint4*)digits, dots);
        sync_workers();
        if (mine) p.depth_trace.record(job.token, unit, depth);
        float up = depth ? fmaf(__fmul_rn(total_dot(reading, dots, place), dot_unit), up_row.scale(depth), up_bias) : 0;
        value = depth ? __fmul_rn(__fmul_rn(value, weight), activate(p.up_activation, up, 0)) : 0;
    }
    clear(row, dots);
    if (has_units) entry.choose(p.down, job, value, whole, down_scale, down_lists, true, stage);
    sync_workers();

    Reading reading(down, job.expert, 0, down.strips(), down_lists, stage.memory);
    entry.note(p.down, job, reading, p.dense);
    sum_planes(reading, (int*)row);
    sync_workers();
    hadamard<true>(row, rotation.size, rotation.part());
    send_sums(p.down.partial(job, job.block), rotation.size, down, down_lists, stage,
              [&](int column) { return rotation.across<4>(row, table, column); });

    if (has_units) {
        tallies::add_each(0, DEAD, mine && !depth, 1);
        tallies::add_each(0, SPARED, depth && !entry.depth, down.columns);
        if (p.dense) tallies::add_each(0, BYTES, mine, (1 + gated) * DEPTHS * (rotation.size / 4));
    }
    if (threadIdx.x == THREADS - 1)
        tally_planes(down, up_lists, 0, p.dense), tally_planes(down, down_lists, 0, p.dense);
}

#if !PERSISTENT
KERNEL(THREADS, 1) feed_forward(GradedUnits p) {
    KNOWN_FIELDS
    run_and_tally(p);
}
#endif
