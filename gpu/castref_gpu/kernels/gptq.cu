// GPTQ's choice of scales and its sequential part, as castref.train.ops defines them.
#include "common.cuh"

// A format with groups of 32 weights.
struct Levels {
    i64 zero;
    const float* extremes;  // (tries,) the levels to try for a group's largest weight
    i64 tries;

    INLINE float nearest(float value, float scale) const {
        return scale == 0 ? 0 : fminf(fmaxf(rintf(value / scale), -float(zero)), float(zero - 1));
    }

    // A warp holds a group. Of the bf16 scales that put its peak at an extreme, the one with the least squared error.
    INLINE float best_scale(float value, float importance) const {
        float largest = warp_reduce(fabsf(value), Max());
        int first = -warp_reduce(fabsf(value) == largest ? -LANE : -32, Max());
        float peak = warp_reduce(LANE == first ? value : 0.0f, Sum()), best = 0, least = 0;
        for (int i = 0; i < tries; i++) {
            bf16 stored;
            store(&stored, peak / -extremes[i]);
            float scale = to_float(stored), error = nearest(value, scale) * scale - value;
            float cost = warp_reduce(error * (error * importance), Sum());
            if (i == 0 || cost < least) least = cost, best = scale;
        }
        return best;
    }
};

// A warp takes a group.
struct ChooseScales {
    Levels levels;
    const float* values;      // (count, 32)
    const float* importance;  // (row_groups, 32)
    i64 count;
    INT row_groups;
    float* scales;  // (count,)
};

KERNEL(256, 4) choose_scales(ChooseScales p) {
    FOR_WARPS(group, p.count) {
        float importance = p.importance[group % p.row_groups * 32 + LANE];
        float scale = p.levels.best_scale(p.values[i64(group) * 32 + LANE], importance);
        if (LANE == 0) p.scales[group] = scale;
    }
}

// A thread takes an output through the turns from `start` to `stop`, and reads no other thread's errors. If the matrix
// is input-major, the outputs are whole groups, and a warp chooses its group's scale at each turn.
struct QuantiseInputs {
    Levels levels;
    const i64* order;       // (inputs,)
    const float* feedback;  // (inputs, inputs)
    const float* targets;   // (inputs, outputs)
    float* errors;          // (inputs, outputs)
    unsigned char* codes;   // (inputs, outputs)
    float* scales;          // (inputs, outputs / 32) if input-major, or else (groups of inputs, outputs)
    i64 input_major;
    i64 inputs;
    i64 outputs;
    INT start;
    INT stop;
};

KERNEL(64, 1) quantise_inputs(QuantiseInputs p) {
    i64 output = i64(blockIdx.x) * blockDim.x + threadIdx.x;
    if (output >= p.outputs) return;
    float* errors = p.errors + output;
    for (int turn = p.start; turn < p.stop; turn++) {
        const float* shares = p.feedback + turn * p.inputs;
        i64 row = p.order[turn];
        float target = p.targets[turn * p.outputs + output], passed = 0;
#pragma unroll 8
        for (int earlier = p.start; earlier < turn; earlier++) passed += shares[earlier] * errors[earlier * p.outputs];
        float value = target + passed;
        float scale = p.input_major ? p.levels.best_scale(value, 1) : p.scales[row / 32 * p.outputs + output];
        if (p.input_major && LANE == 0) p.scales[(row * p.outputs + output) / 32] = scale;
        float level = p.levels.nearest(value, scale);
        errors[turn * p.outputs] -= level * scale;
        p.codes[row * p.outputs + output] = int(level) + p.levels.zero;
    }
}
